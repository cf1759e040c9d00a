"""A voice behind an OpenAI-compatible speech API."""

import asyncio
import io
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from antiphon_engine.audio.files import AudioFileError, read_audio
from antiphon_engine.audio.pcm import Pcm, decode
from antiphon_engine.contract.engine import ModelInfo
from antiphon_engine.remote.http import DEFAULT_TIMEOUTS, Answer, Api, HttpRefusal, HttpTimeouts

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "tts-1"
FALLBACK_VOICE = "alloy"
_FILE_MAGIC = (b"RIFF", b"RF64", b"OggS", b"fLaC", b"ID3\x03", b"ID3\x04")
_MAX_CLAUSE_S = 300
_MAX_FILE_BYTES = 64 << 20
_MAX_REFUSED_VOICES = 64


class RemoteSpeech:
    rate_hz = 24_000
    """What the API means by `pcm`."""

    def __init__(
        self,
        url: str,
        model: str | None,
        api_key: str | None,
        timeouts: HttpTimeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        self._api = Api("tts", url, api_key, timeouts)
        self._model = model or ""
        self._refused_voices: set[str] = set()

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self._model, "voice")

    async def start(self) -> None:
        await self._api.open()
        listed = [entry["id"] for entry in await self._api.models()]
        self._model = self._model or (listed[0] if len(listed) == 1 else DEFAULT_MODEL)

    async def aclose(self) -> None:
        await self._api.aclose()

    async def speak(self, text: str, voice: str, speed: float) -> AsyncGenerator[Pcm]:
        if not any(character.isalnum() for character in text):
            return
        body = {"model": self._model, "input": text, "response_format": "pcm", "speed": speed}
        names = [FALLBACK_VOICE] if voice in self._refused_voices else [voice, FALLBACK_VOICE]
        for name in names:
            try:
                async with self._api.request(
                    "POST", "audio/speech", body | {"voice": name}
                ) as said:
                    if name != voice:
                        self._note_refused(voice)
                    async with aclosing(self._read(said)) as chunks:
                        async for samples in chunks:
                            yield samples
                return
            except HttpRefusal as refusal:
                if name == FALLBACK_VOICE or refusal.status not in (400, 404, 422):
                    raise

    def _note_refused(self, voice: str) -> None:
        known = self._refused_voices
        if voice not in known and len(known) < _MAX_REFUSED_VOICES:
            logger.warning("--tts-url has no voice %.40r, so %s speaks", voice, FALLBACK_VOICE)
            known.add(voice)

    async def _read(self, answer: Answer) -> AsyncGenerator[Pcm]:
        if answer.content_type.startswith(("text/", "application/json")):
            raise self._api.fault("sent text where audio was expected")
        data = b""
        while len(data) < len(_FILE_MAGIC[0]) and (chunk := await answer.read()) is not None:
            data += chunk
        if data.startswith(_FILE_MAGIC) or answer.content_type.startswith("audio/mpeg"):
            yield await self._decode_file(data + await answer.read_rest(_MAX_FILE_BYTES))
            return
        total_samples = 0
        while True:
            if samples := len(data) // 2:
                total_samples += samples
                if total_samples > _MAX_CLAUSE_S * self.rate_hz:
                    raise self._api.fault(f"sent more than {_MAX_CLAUSE_S} s for one clause")
                yield decode(data[: 2 * samples], "audio/pcm")
                answer.note_output()
            if (chunk := await answer.read()) is None:
                return
            data = data[2 * samples :] + chunk

    async def _decode_file(self, data: bytes) -> Pcm:
        """Some servers send a file at their own rate, whatever they are asked for."""
        try:
            return await asyncio.to_thread(
                read_audio, io.BytesIO(data), rate_hz=self.rate_hz, max_duration_s=_MAX_CLAUSE_S
            )
        except AudioFileError as error:
            raise self._api.fault(f"sent unusable audio ({str(error).rstrip('.')})") from error
