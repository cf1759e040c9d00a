"""What a recogniser is on every back end: a model, its context and delay, and whether it is up."""

import asyncio

from antiphon_engine.audio.framing import TOKEN_SAMPLES, VOXTRAL_DEFAULT_FRAMING, Framing
from antiphon_engine.contract.engine import Control, ModelInfo
from antiphon_engine.contract.errors import StartupError

_IGNORED = frozenset[Control]({"hints"})


class VoxtralRecogniser:
    provider: str | None = None

    def __init__(
        self, model: str, max_model_len: int, delay_ms: int | None, healthy: asyncio.Event
    ) -> None:
        self._model = model
        self._max_model_len = max_model_len
        self._framing = Framing.with_delay(delay_ms) if delay_ms else VOXTRAL_DEFAULT_FRAMING
        self._healthy = healthy
        require_room_for_speech(self._framing, max_model_len)

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(
            self._model, "listening", self._max_model_len, ignores=_IGNORED, provider=self.provider
        )

    @property
    def max_segment_samples(self) -> int:
        return self._framing.max_segment_samples(self._max_model_len)

    @property
    def text_lag_samples(self) -> int:
        return self._framing.delay_tokens * TOKEN_SAMPLES

    @property
    def healthy(self) -> bool:
        return self._healthy.is_set()

    async def wait_healthy(self) -> None:
        await self._healthy.wait()


def require_room_for_speech(framing: Framing, max_model_len: int) -> None:
    if max_model_len < framing.min_model_len:
        raise StartupError(
            f"A max_model_len of {max_model_len} leaves no room for speech with a delay of "
            f"{framing.delay_ms} ms. It must be at least {framing.min_model_len}."
        )
