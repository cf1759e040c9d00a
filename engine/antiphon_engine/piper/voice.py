"""The local voice: Piper on onnxruntime."""

import json
import re
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import piper

from antiphon_engine.audio.pcm import NO_SAMPLES, Pcm, from_float
from antiphon_engine.contract.engine import ModelInfo
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.local import store
from antiphon_engine.local.threads import ModelThreads, detached, threads_per_call, usable_cores

DEFAULT_MODEL = "en_US-ljspeech-medium"
_REPO = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(\w+)")
# Markdown marks would be read out by name, and Piper takes [[...]] as raw phonemes.
_UNSPOKEN = re.compile(r"[*_`#~|\[\]\x00-\x1f\ud800-\udfff]")
# Time and memory grow with the square of a sentence's length.
_MAX_PHONEMES = 300
_PEAK = 0.85
_MAX_GAIN = 4.0


class PiperVoice:
    def __init__(self, model: str | None) -> None:
        self.info = ModelInfo(model or DEFAULT_MODEL, "voice")
        self._threads = ModelThreads("voice", max(2, usable_cores() // 4))

    @property
    def rate_hz(self) -> int:
        return self._voice.config.sample_rate

    async def start(self) -> None:
        model, config = await detached(lambda: _voice_files(self.info.name))
        await self._threads.run(lambda _: self._load(model, config))

    def _load(self, model: Path, config: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads_per_call()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # An arena would keep the memory of the longest sentence for ever.
        options.enable_cpu_mem_arena = False
        # A run that is stopped on purpose would be logged as an error.
        options.log_severity_level = 4
        with store.loading(config):
            settings = piper.PiperConfig.from_dict(json.loads(config.read_bytes()))
        with store.loading(model):
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            self._voice = piper.PiperVoice(session, settings)
            for sentence in self._sentences("Ready."):
                self._synthesise(sentence, "", 1.0, onnxruntime.RunOptions())

    async def aclose(self) -> None:
        await self._threads.aclose()

    async def speak(self, text: str, voice: str, speed: float) -> AsyncGenerator[Pcm]:
        run = onnxruntime.RunOptions()
        run.log_severity_level = 4
        try:
            for sentence in await self._threads.run(lambda _: self._sentences(text)):
                yield await self._say(sentence, voice, speed, run)
        finally:
            run.terminate = True

    async def _say(
        self, phoneme_ids: list[int], voice: str, speed: float, run: onnxruntime.RunOptions
    ) -> Pcm:
        return await self._threads.run(lambda _: self._synthesise(phoneme_ids, voice, speed, run))

    def _sentences(self, text: str) -> list[list[int]]:
        """The phoneme ids of each sentence. Text with nothing to say has none."""
        if not any(character.isalnum() for character in text):
            return []
        known = self._voice.config.phoneme_id_map
        return [
            self._voice.phonemes_to_ids(piece)
            for sentence in self._voice.phonemize(_UNSPOKEN.sub(" ", text))
            for piece in _bounded([phoneme for phoneme in sentence if phoneme in known])
        ]

    def _synthesise(
        self, phoneme_ids: list[int], voice: str, speed: float, run: onnxruntime.RunOptions
    ) -> Pcm:
        """Runs the model itself, because Piper's own call cannot be stopped."""
        config = self._voice.config
        scales = [config.noise_scale, config.length_scale / speed, config.noise_w_scale]
        inputs = {
            "input": np.array([phoneme_ids], np.int64),
            "input_lengths": np.array([len(phoneme_ids)], np.int64),
            "scales": np.array(scales, np.float32),
        }
        if config.num_speakers > 1:
            inputs["sid"] = np.array([config.speaker_id_map.get(voice, 0)], np.int64)
        wave = self._voice.session.run(None, inputs, run)[0].ravel()
        if not len(wave):
            return NO_SAMPLES
        return from_float(wave * (_PEAK / max(float(np.abs(wave).max()), _PEAK / _MAX_GAIN)))


def _bounded(phonemes: list[str]) -> Iterator[list[str]]:
    """Cut an overlong sentence between words."""
    while len(phonemes) > _MAX_PHONEMES:
        gaps = [index for index in range(1, _MAX_PHONEMES) if phonemes[index] == " "]
        cut = max(gaps, default=_MAX_PHONEMES)
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    if phonemes:
        yield phonemes


def _voice_files(model: str) -> tuple[Path, Path]:
    path = Path(model).expanduser()
    found = sorted(path.glob("*.onnx")) if path.is_dir() else [path] if path.is_file() else []
    if len(found) == 1:
        config = found[0].with_name(f"{found[0].name}.json")
        if not config.is_file():
            raise StartupError(f"{config} is missing. Put the voice's settings beside its model.")
        return found[0], config
    if name := _VOICE_NAME.fullmatch(model):
        locale, language, speaker, quality = name.groups()
        remote = f"{language}/{locale}/{speaker}/{quality}/{model}.onnx"
        return store.hub_file(_REPO, remote), store.hub_file(_REPO, f"{remote}.json")
    raise StartupError(
        f"{model!r} is not a Piper voice. Give --tts-model a name such as {DEFAULT_MODEL} or the "
        "path of one .onnx file, or pass --tts-url."
    )
