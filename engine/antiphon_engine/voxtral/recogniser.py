"""What a recogniser is on every back end: a model, its context, and whether it is up."""

import asyncio

from antiphon_engine.audio import framing
from antiphon_engine.contract.engine import ModelInfo
from antiphon_engine.voxtral import DEFAULT_MAX_MODEL_LEN


class VoxtralRecogniser:
    def __init__(self, model: str, max_model_len: int | None) -> None:
        self._model = model
        self._max_model_len = max_model_len or DEFAULT_MAX_MODEL_LEN
        self._healthy = asyncio.Event()
        self.restarts = 0

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self._model, "listening", self._max_model_len)

    @property
    def max_segment_samples(self) -> int:
        return framing.max_segment_samples(self._max_model_len)

    @property
    def healthy(self) -> bool:
        return self._healthy.is_set()

    async def wait_healthy(self) -> None:
        await self._healthy.wait()
