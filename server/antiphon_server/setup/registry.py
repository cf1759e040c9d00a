"""The one place where models are chosen. Heavy libraries load with the model that needs them."""

import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade import Cascade
from antiphon_engine.contract.engine import Engine
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.contract.parts import LanguageModel, Recogniser, Voice
from antiphon_server.setup.config import Config

log = logging.getLogger(__name__)

# Linux with NVIDIA's driver, and WSL.
GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg")

Part = Literal["models", "listening model", "language model", "voice"]
"""`models` is a whole engine. The others make up a cascade."""


class Model(NamedTuple):
    """A row of `MODELS`: one way to fill a part."""

    part: Part
    engines: tuple[str, ...]
    build: Callable[[Config, VoiceDetector], Any]
    chosen_if: Callable[[Config], object] = lambda _: True
    runs_vllm: bool = False


def choose_engine(config: Config) -> tuple[str, str]:
    """The engine's name, and why."""
    if config.engine != "auto":
        return config.engine, "it was asked for"
    if config.omni_url:
        return "minicpm", "--omni-url was given"
    if config.vllm_url:
        return "voxtral", "--vllm-url was given"
    if not any(Path(device).exists() for device in GPU_DEVICES):
        return "local", "no NVIDIA GPU was found"
    if find_spec("vllm") is None:
        return "local", "there is a GPU but no vLLM; install the `gpu` extra for Voxtral"
    return "voxtral", "there is a GPU and vLLM"


def choose_models(config: Config) -> dict[Part, Model]:
    engine, _ = choose_engine(config)
    unwanted = ("language model", "voice") if config.transcribe_only else ()
    chosen: dict[Part, Model] = {}
    for model in MODELS:
        if engine in model.engines and model.part not in unwanted and model.chosen_if(config):
            chosen.setdefault(model.part, model)
    return chosen


def build_engine(
    config: Config, detector: VoiceDetector, recogniser: Recogniser | None = None
) -> Engine:
    """`recogniser` is one that the caller has built, to share it between processes."""
    name, reason = choose_engine(config)
    log.info("Engine: %s, because %s", name, reason)
    return _build("models", config, detector) or Cascade(
        name,
        recogniser or _build("listening model", config, detector),
        _build("language model", config, detector),
        _build("voice", config, detector),
        detector,
    )


def _build(part: Part, config: Config, detector: VoiceDetector) -> Any:
    model = choose_models(config).get(part)
    return model.build(config, detector) if model else None


def _simulator(config: Config, detector: VoiceDetector) -> Engine:
    from antiphon_engine.sim import build_simulator

    return build_simulator(
        max_model_len=config.max_model_len,
        llm_max_model_len=config.llm_max_model_len,
        options=config.sim_options,
        detector=detector,
        language_model=_build("language model", config, detector),
        voice=_build("voice", config, detector),
        transcribe_only=config.transcribe_only,
    )


def _minicpm(config: Config, detector: VoiceDetector) -> Engine:
    from antiphon_engine.minicpm import MiniCpmEngine

    if config.omni_url is None:
        raise StartupError("The minicpm engine needs a vLLM-Omni server. Name it with --omni-url.")
    whisper = _whisper(Config(model=config.transcriber_model), detector)
    return MiniCpmEngine(
        url=config.omni_url,
        model=config.model,
        max_model_len=config.max_model_len,
        max_sessions=config.max_sessions,
        transcriber=Cascade("local", whisper, None, None, detector),
    )


def _whisper(config: Config, detector: VoiceDetector) -> Recogniser:
    from antiphon_engine.whisper.recogniser import WhisperRecogniser

    return WhisperRecogniser(
        model=config.model, max_model_len=config.max_model_len, detector=detector
    )


def build_voxtral(config: Config) -> Recogniser:
    if config.vllm_url:
        from antiphon_engine.voxtral.served import ServedVoxtral

        return ServedVoxtral(
            url=config.vllm_url,
            model=config.model,
            max_model_len=config.max_model_len,
            api_key=config.vllm_api_key,
        )
    from antiphon_engine.voxtral.embedded import EmbeddedVoxtral

    return EmbeddedVoxtral(
        model=config.model,
        max_model_len=config.max_model_len,
        max_sessions=config.max_sessions,
        vllm_args=config.vllm_args,
    )


def _remote_chat(config: Config, _: VoiceDetector) -> LanguageModel:
    from antiphon_engine.remote.chat import RemoteChat

    assert config.llm_url
    return RemoteChat(
        url=config.llm_url,
        model=config.llm_model,
        max_model_len=config.llm_max_model_len,
        api_key=config.llm_api_key,
    )


def _local_chat(config: Config, _: VoiceDetector) -> LanguageModel | None:
    if find_spec("ctranslate2") is None:
        log.warning("There will be no replies: install ctranslate2, or give --llm-url")
        return None
    from antiphon_engine.smollm.chat import LocalChat

    return LocalChat(model=config.llm_model, max_model_len=config.llm_max_model_len)


def _remote_voice(config: Config, _: VoiceDetector) -> Voice:
    from antiphon_engine.remote.speech import RemoteSpeech

    assert config.tts_url
    return RemoteSpeech(url=config.tts_url, model=config.tts_model, api_key=config.tts_api_key)


def _piper(config: Config, _: VoiceDetector) -> Voice | None:
    if find_spec("piper") is None:
        log.warning("There will be no spoken replies: install piper-tts, or give --tts-url")
        return None
    from antiphon_engine.piper.voice import PiperVoice

    return PiperVoice(model=config.tts_model)


_CASCADES = ("local", "voxtral")
# Each part of an engine gets the first row that fits.
MODELS = (
    Model("models", ("sim",), _simulator),
    Model("models", ("minicpm",), _minicpm),
    Model("listening model", ("local",), _whisper),
    Model("listening model", ("voxtral",), lambda c, _: build_voxtral(c), lambda c: c.vllm_url),
    Model("listening model", ("voxtral",), lambda c, _: build_voxtral(c), runs_vllm=True),
    Model("language model", (*_CASCADES, "sim"), _remote_chat, lambda c: c.llm_url),
    Model("language model", _CASCADES, _local_chat),
    Model("voice", (*_CASCADES, "sim"), _remote_voice, lambda c: c.tts_url),
    Model("voice", _CASCADES, _piper),
)
