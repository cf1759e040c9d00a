"""Voxtral on a stock `vllm serve`, through its own /v1/realtime dialect."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import orjson
import pybase64
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from antiphon_engine import http_client
from antiphon_engine.audio.framing import TOKEN_MS, Framing
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_engine.contract.engine import Turn
from antiphon_engine.contract.errors import (
    BackendError,
    RecogniserRestarting,
    StartupError,
    for_log,
)
from antiphon_engine.contract.parts import Segment
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.contract.tracing import trace_headers
from antiphon_engine.voxtral import DEFAULT_MAX_MODEL_LEN
from antiphon_engine.voxtral.recogniser import VoxtralRecogniser, require_room_for_speech
from antiphon_engine.voxtral.segment import VoxtralSegment

logger = logging.getLogger(__name__)

CALL_TIMEOUT_S = 10.0
CLOSE_TIMEOUT_S = 1.0
HEALTHY_PROBE_S = 5.0
UNHEALTHY_PROBE_S = 0.5
# A busy server or a gateway can miss one probe, and a verdict of death interrupts every caller.
# All the probes together end before a turn's own stall deadline, so that it is replayed.
_PROBES_TO_DEATH = 3
_PROBE_TIMEOUT_S = 5.0
# vLLM copies all of its unread audio at every step, so appends stay short.
_APPEND_BYTES = 2 * LISTEN_RATE_HZ
_FAILED = "vLLM failed. The log has its reason."


class _SocketSegment(VoxtralSegment):
    def __init__(self, framing: Framing, max_model_len: int) -> None:
        super().__init__(framing, max_model_len)
        # Bounded by the segment's own limit. None is the end.
        self._unsent: asyncio.Queue[bytes | None] = asyncio.Queue()

    def _send_audio(self, pcm: bytes) -> None:
        for start in range(0, len(pcm), _APPEND_BYTES):
            self._unsent.put_nowait(pcm[start : start + _APPEND_BYTES])

    def expect_pause(self) -> None:
        """Does nothing, as it gives no drafts."""

    def pause(self, silent_samples: int = 0) -> None:
        """Does nothing. Stock vLLM cannot flush and then go on, so there are no drafts."""

    def _send_end(self) -> None:
        self._unsent.put_nowait(None)

    async def write(self, socket: ClientConnection, model: str) -> None:
        async def send(kind: str, **fields: object) -> None:
            await socket.send(orjson.dumps({"type": kind, **fields}), text=True)

        await send("session.update", model=model)
        await send("input_audio_buffer.commit")
        while pcm := await self._unsent.get():
            await send("input_audio_buffer.append", audio=pybase64.b64encode_as_string(pcm))
        await send("input_audio_buffer.commit", final=True)

    async def read(self, socket: ClientConnection) -> None:
        """There is one delta for each step, so counting them shows that no audio was dropped."""
        while not self.flushed:
            event = orjson.loads(await socket.recv())
            match event["type"]:
                case "transcription.delta":
                    self.take_step(event["delta"].replace("\ufffd", ""))
                case "transcription.done":
                    raise BackendError("engine_error", "vLLM stopped before the audio's end.")
                case "error":
                    raise BackendError("engine_error", _FAILED, str(event.get("error")))


class ServedVoxtral(VoxtralRecogniser):
    """A `Recogniser`. Each segment has its own socket, because a reused one can carry a stale
    commit into the next recognition."""

    provider = "vllm"
    # What stock vLLM carries in real time, whatever the GPU: its host code is the limit.
    max_streams = 8
    max_conversations = None
    kv_capacity_tokens = None
    gives_drafts = False
    reads_windows = reads_context = False
    strained = False
    # Its socket gives text and no tokens, so these cannot be seen.
    end_tokens = 0

    def __init__(
        self,
        url: str,
        model: str | None,
        max_model_len: int | None,
        api_key: str | None,
        delay_ms: int | None = None,
    ) -> None:
        super().__init__(
            model or "", max_model_len or DEFAULT_MAX_MODEL_LEN, delay_ms, asyncio.Event()
        )
        root = url.rstrip("/").removesuffix("/realtime").removesuffix("/v1")
        self._root = "http" + root.removeprefix("ws") if root.startswith("ws") else root
        self._asked_model = model
        self._asked_model_len = max_model_len
        self._api_key = api_key
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._segments: set[_SocketSegment] = set()
        self._lost = asyncio.Event()
        self._monitor: asyncio.Task[None] | None = None
        self._has_noted_delay = False
        self.restarts = 0

    async def start(self) -> None:
        await self._discover()
        try:
            await (await self._connect()).close()
        except (OSError, WebSocketException) as error:
            raise StartupError(
                f"The server at --vllm-url has no working /v1/realtime ({error}). "
                "Have it serve a Voxtral Realtime model."
            ) from error
        self._healthy.set()
        self._monitor = asyncio.create_task(self._watch())

    async def aclose(self) -> None:
        self._healthy.clear()
        if self._monitor:
            self._monitor.cancel()
            await asyncio.wait([self._monitor])

    @contextlib.asynccontextmanager
    async def open_segment(self, turn: Turn, priority: Priority = LIVE) -> AsyncIterator[Segment]:
        if not self.healthy:
            raise _restarting()
        segment = _SocketSegment(self._framing, self._max_model_len)
        self._segments.add(segment)
        carrier = asyncio.create_task(self._carry(segment))
        try:
            yield segment
        finally:
            self._segments.discard(segment)
            carrier.cancel()
            await asyncio.wait([carrier])

    async def _connect(self) -> ClientConnection:
        return await connect(
            "ws" + self._root.removeprefix("http") + "/v1/realtime",
            additional_headers={**self._headers, **trace_headers()},
            compression=None,
            proxy=None,
            open_timeout=CALL_TIMEOUT_S,
            close_timeout=CLOSE_TIMEOUT_S,
        )

    async def _carry(self, segment: _SocketSegment) -> None:
        try:
            socket = await self._connect()
            writer = asyncio.create_task(segment.write(socket, self._model))
            try:
                await segment.read(socket)
                # vLLM follows the last step with `done`, and logs an error if nobody is there.
                async with asyncio.timeout(CLOSE_TIMEOUT_S):
                    done = orjson.loads(await socket.recv())
                self._check_delay(done["usage"]["prompt_tokens"])
            finally:
                writer.cancel()
                await asyncio.gather(writer, socket.close(), return_exceptions=True)
        except (
            BackendError,
            OSError,
            WebSocketException,
            ValueError,
            KeyError,
            TypeError,
        ) as error:
            if not segment.flushed:
                segment.fail(await self._diagnose(error))

    def _check_delay(self, prompt_tokens: int) -> None:
        """Check that the server's delay is the one that is expected.

        vLLM publishes no delay, but its prompt has one token for each 80 ms of it.
        """
        excess_ms = (prompt_tokens - self._framing.prompt_tokens) * TOKEN_MS
        if excess_ms and not self._has_noted_delay:
            self._has_noted_delay = True
            logger.warning(
                "The server at --vllm-url has a delay of %(ms)d ms. Pass --delay-ms %(ms)d, or "
                "turns that fill the context may fail.",
                {"ms": self._framing.delay_ms + excess_ms},
            )

    async def _diagnose(self, error: Exception) -> BackendError:
        """Find out whether an error means that the engine has died.

        vLLM reports its engine's death like any other error. Its health tells them apart.
        """
        if await self._is_dead():
            self._mark_lost()
            return _restarting()
        if isinstance(error, BackendError):
            return BackendError(error.code, error.message, for_log(error.detail, self._api_key))
        if isinstance(error, (InvalidStatus, ValueError, KeyError, TypeError)):
            return BackendError(
                "engine_error", _FAILED, for_log(f"{type(error).__name__}: {error}", self._api_key)
            )
        return RecogniserRestarting("The connection to the speech recogniser dropped.")

    async def _is_dead(self) -> bool:
        for probe in range(_PROBES_TO_DEATH):
            await asyncio.sleep(UNHEALTHY_PROBE_S if probe else 0)
            if await self._answers_probe():
                return False
        return True

    async def _answers_probe(self) -> bool:
        try:
            page = await http_client.get(f"{self._root}/health", _PROBE_TIMEOUT_S, self._api_key)
        except OSError:
            return False
        # A gateway may pass only /v1, and then a 404 says nothing against the server.
        return page.status < 500

    async def _discover(self) -> None:
        try:
            page = await http_client.get(f"{self._root}/v1/models", CALL_TIMEOUT_S, self._api_key)
        except OSError as error:
            raise StartupError(
                f"Nothing answers at --vllm-url ({type(error).__name__}). Start `vllm serve` "
                "first, or check the address."
            ) from error
        if page.status != 200:
            flag = "--vllm-api-key" if page.status in (401, 403) else "--vllm-url"
            raise StartupError(f"vLLM answered {page.status} for /v1/models. Check {flag}.")
        try:
            cards = {card["id"]: card for card in orjson.loads(page.body)["data"]}
        except (ValueError, KeyError, TypeError) as error:
            raise StartupError("--vllm-url does not lead to vLLM. Check the address.") from error
        self._adopt(cards)

    def _adopt(self, cards: dict[str, Any]) -> None:
        model = self._asked_model or next(iter(cards), "")
        if model not in cards:
            served = ", ".join(cards) or "nothing"
            raise StartupError(f"vLLM serves {served}, not {model!r}. Check --model.")
        wanted = self._asked_model_len or DEFAULT_MAX_MODEL_LEN
        limit = min(wanted, cards[model].get("max_model_len") or wanted)
        require_room_for_speech(self._framing, limit)
        if self._asked_model_len and limit < wanted:
            logger.warning("vLLM enforces max_model_len %d, below --max-model-len.", limit)
        self._model, self._max_model_len = model, limit

    def _mark_lost(self) -> None:
        if self.healthy:
            logger.error("vLLM has stopped answering.")
            self._healthy.clear()
            self._lost.set()
            self.restarts += 1
            for segment in self._segments:
                segment.fail(_restarting())

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEALTHY_PROBE_S):
                    await self._lost.wait()
            if self.healthy and not await self._is_dead():
                continue
            self._mark_lost()
            while not await self._is_back():  # noqa: ASYNC110 (a remote server sends no event)
                await asyncio.sleep(UNHEALTHY_PROBE_S)
            logger.info("vLLM is back.")
            self._lost.clear()
            self._healthy.set()

    async def _is_back(self) -> bool:
        """Whether the server is healthy again. It may have come back with another limit."""
        with contextlib.suppress(StartupError):
            if await self._answers_probe():
                await self._discover()
                return True
        return False


def _restarting() -> RecogniserRestarting:
    return RecogniserRestarting("The speech recogniser has stopped answering.")
