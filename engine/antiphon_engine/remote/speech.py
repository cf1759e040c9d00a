"""A voice behind an OpenAI-compatible speech API."""

import asyncio
import io
import logging
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from antiphon_engine.audio.files import AudioFileError, read_audio
from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.contract.engine import ModelInfo
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.remote.http import Answer, AnswerLost, Api, HttpRefusal
from antiphon_engine.remote.wav_stream import WAV_MAGIC, WavStream

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "tts-1"
DEFAULT_VOICE = "alloy"
REFUSED_VOICE_S = 60.0
"""How long the default stands in for a voice, before the server is asked for that one again."""
_FILE_MAGIC = (b"RF64", b"OggS", b"fLaC", b"ID3\x03", b"ID3\x04")
_MAX_CLAUSE_S = 300
_MAX_FILE_BYTES = 64 << 20
_MAX_REFUSED_VOICES = 64
_BAD_REQUEST = (400, 404, 422)
_ABOUT_FORMAT = re.compile(r"response_format|\bpcm\b|\bwav\b", re.IGNORECASE)


class RemoteSpeech:
    rate_hz = 24_000

    restarts = 0
    strained = False

    def __init__(
        self,
        url: str,
        model: str | None,
        api_key: str | None,
        default_voice: str | None = None,
    ) -> None:
        self._api = Api("tts", url, api_key)
        self._model = model or ""
        self._default_voice = default_voice or DEFAULT_VOICE
        self._refused_until_s: dict[str, float] = {}
        # On many servers `pcm` is at the model's own rate, and only a WAV header says which.
        self._format = "wav"

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self._model, "voice", provider="openai")

    async def start(self) -> None:
        await self._api.open()
        listed = await self._api.models()
        self._model = self._model or (listed[0]["id"] if len(listed) == 1 else DEFAULT_MODEL)

    async def aclose(self) -> None:
        await self._api.aclose()

    async def speak(
        self, text: str, voice: str, speed: float, priority: Priority = LIVE
    ) -> AsyncGenerator[Pcm]:
        if not any(character.isalnum() for character in text):
            return
        is_refused = self._refused_until_s.get(voice, 0) > asyncio.get_running_loop().time()
        name = self._default_voice if is_refused else voice
        audio_format = self._format
        refusal = ""
        has_spoken = False
        while True:
            body = {"model": self._model, "input": text, "voice": name, "speed": speed}
            body["response_format"] = audio_format
            try:
                async with aclosing(
                    self._api.stream("audio/speech", body, self._read, priority)
                ) as chunks:
                    async for samples in chunks:
                        if not has_spoken:
                            has_spoken = True
                            self._note_what_worked(audio_format, voice, refusal)
                        yield samples
                return
            except (HttpRefusal, AnswerLost) as error:
                if has_spoken or not _may_be_about_request(error):
                    raise
                reason = error.reason if isinstance(error, HttpRefusal) else ""
                if audio_format == "wav" and _ABOUT_FORMAT.search(reason):
                    audio_format = "pcm"
                elif name != self._default_voice:
                    name, refusal = self._default_voice, error.message
                    audio_format = self._format
                else:
                    error.detail += f" (If it has no voice {name!r}, name one with --tts-voice.)"
                    raise

    def _note_what_worked(self, audio_format: str, voice: str, refusal: str) -> None:
        if audio_format != "wav":
            self._format = audio_format
        if not refusal:
            return
        refused = self._refused_until_s
        if refused.pop(voice, None) is None:
            message = "--tts-url refused the voice %.40r, so %s speaks: %s"
            logger.warning(message, voice, self._default_voice, refusal)
        refused[voice] = asyncio.get_running_loop().time() + REFUSED_VOICE_S
        if len(refused) > _MAX_REFUSED_VOICES:
            del refused[next(iter(refused))]

    async def _read(self, answer: Answer) -> AsyncGenerator[Pcm]:
        if answer.content_type.startswith(("text/", "application/json")):
            raise HttpRefusal("tts", 200, await answer.read_json())
        total_samples = 0
        try:
            async with aclosing(self._decode(answer)) as chunks:
                async for samples in chunks:
                    total_samples += len(samples)
                    if total_samples > _MAX_CLAUSE_S * self.rate_hz:
                        raise self._api.fault(f"sent more than {_MAX_CLAUSE_S} s for one clause")
                    if len(samples):
                        yield samples
                        answer.note_output()
        except AudioFileError as error:
            raise self._api.fault("sent unusable audio", detail=str(error)) from error
        if not total_samples:
            raise self._api.lost("sent no audio")

    async def _decode(self, answer: Answer) -> AsyncGenerator[Pcm]:
        """The samples in a speech server's answer.

        The content decides, because some servers send one format whatever they are asked for.
        """
        data = b""
        while len(data) < len(WAV_MAGIC) and (chunk := await answer.read()):
            data += chunk
        if data and (data.startswith(_FILE_MAGIC) or answer.content_type.startswith("audio/mpeg")):
            file = io.BytesIO(data + await answer.read_rest(_MAX_FILE_BYTES))
            yield await asyncio.to_thread(
                read_audio, file, rate_hz=self.rate_hz, max_duration_s=_MAX_CLAUSE_S
            )
            return
        stated = re.search(r"rate=(\d+)", answer.content_type)
        raw_hz = int(stated[1]) if stated else self.rate_hz
        stream = WavStream(self.rate_hz, None if data.startswith(WAV_MAGIC) else raw_hz)
        while data:
            yield stream.push(data)
            data = await answer.read()
        yield stream.flush()


def _may_be_about_request(error: HttpRefusal | AnswerLost) -> bool:
    """Whether a failure may be a refusal of what was asked for.

    Some servers refuse a voice only once their answer has begun, by breaking it off.
    """
    if isinstance(error, HttpRefusal):
        return error.status in (200, *_BAD_REQUEST)
    return error.code != "tts_unavailable"
