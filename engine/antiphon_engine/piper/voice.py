"""The local voices: the Piper models that the operator listed, all loaded at the start."""

import os
import re
from collections.abc import AsyncGenerator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from antiphon_engine.audio.pcm import Pcm, resample
from antiphon_engine.contract.engine import ModelInfo, VoiceInfo
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.onnx_kit import store
from antiphon_engine.onnx_kit.cpu_priority import SPEAKING
from antiphon_engine.onnx_kit.threads import CancelToken, ModelThreads, detached, usable_cores
from antiphon_engine.piper.model import PiperModel

DEFAULT_MODEL = "en_US-ljspeech-medium"
_REPO = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(\w+)")


class PiperVoice:
    restarts = 0
    strained = False

    def __init__(self, models: str | None, default_voice: str | None = None) -> None:
        """`models` holds names, files or folders, with commas between them."""
        self.info = ModelInfo(models or DEFAULT_MODEL, "voice")
        self.rate_hz = 0
        self._default_voice = default_voice
        self._model_of_voice: dict[str, PiperModel] = {}
        self._threads = ModelThreads("voice", max(2, usable_cores() // 4))
        # Background work has threads of its own, so a caller never queues behind it.
        self._background_threads = ModelThreads("voice", max(1, usable_cores() // 4))

    async def start(self) -> None:
        files = await detached(lambda: _listed_files(self.info.name))
        models = await self._threads.run(lambda _: [PiperModel(*pair) for pair in files])
        known = self._model_of_voice = {model.name: model for model in models}
        for model in models:
            for speaker in model.speakers:
                known.setdefault(speaker, model)
        default = self._default_voice or models[0].name
        if default not in known:
            raise StartupError(
                f"--tts-voice {default!r} is not among the voices of --tts-model. Choose one of "
                f"{', '.join(list(known)[:10])}, or add it there."
            )
        names = sorted(known, key=lambda name: name != default)
        voices = tuple(VoiceInfo(name, known[name].locale) for name in names)
        self.info = ModelInfo(self.info.name, "voice", voices=voices)
        self.rate_hz = max(model.rate_hz for model in models)

    async def aclose(self) -> None:
        await self._background_threads.aclose()
        await self._threads.aclose()

    async def speak(
        self, text: str, voice: str, speed: float, priority: Priority = LIVE
    ) -> AsyncGenerator[Pcm]:
        name = voice if voice in self._model_of_voice else self.info.voices[0].name
        model, is_background = self._model_of_voice[name], priority.is_background
        threads = self._background_threads if is_background else self._threads

        def say(phoneme_ids: list[int], unwanted: CancelToken) -> Pcm:
            with nullcontext() if is_background else SPEAKING.taken():
                run = unwanted.run_options
                samples = model.synthesise(phoneme_ids, name, speed, run, is_background)
            return resample(samples, model.rate_hz, self.rate_hz)

        for sentence in await threads.run(lambda _: model.sentences(text), priority):
            yield await threads.run(partial(say, sentence), priority)


def _listed_files(listed: str) -> list[tuple[Path, Path]]:
    # os.path, since a long list is too long for a file name, which makes `Path.exists` raise.
    entries = [listed] if os.path.exists(os.path.expanduser(listed)) else listed.split(",")
    files = list(dict.fromkeys(pair for entry in entries for pair in _files(entry.strip())))
    names = [model.stem for model, _ in files]
    for name in names:
        if names.count(name) > 1:
            raise StartupError(f"--tts-model has two voices called {name}. Rename one's files.")
    return files


def _files(entry: str) -> list[tuple[Path, Path]]:
    """Each model with its settings."""
    path = Path(entry).expanduser()
    found = sorted(path.glob("*.onnx")) if entry and path.is_dir() else [path] * path.is_file()
    files = [(model, model.with_name(f"{model.name}.json")) for model in found]
    for _, config in files:
        if not config.is_file():
            raise StartupError(f"{config} is missing. Put the voice's settings beside its model.")
    if files:
        return files
    if name := _VOICE_NAME.fullmatch(entry):
        locale, language, speaker, quality = name.groups()
        remote = f"{language}/{locale}/{speaker}/{quality}/{entry}.onnx"
        return [(store.hub_file(_REPO, remote), store.hub_file(_REPO, f"{remote}.json"))]
    raise StartupError(
        f"{entry!r} is not a Piper voice. Give --tts-model names such as {DEFAULT_MODEL}, "
        ".onnx files or a folder of them, or pass --tts-url."
    )
