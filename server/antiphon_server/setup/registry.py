"""The one place where an engine is chosen. Heavy libraries load with the engine that needs them."""

import logging
from importlib.util import find_spec
from pathlib import Path

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade import Cascade
from antiphon_engine.contract.engine import Engine
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.contract.parts import LanguageModel, Recogniser, Voice
from antiphon_server.setup.config import Config

log = logging.getLogger(__name__)

# Linux with NVIDIA's driver, and WSL.
GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg")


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


def build_engine(
    config: Config, detector: VoiceDetector, recogniser: Recogniser | None = None
) -> Engine:
    """`recogniser` is one that the caller has built, to share it between processes."""
    name, reason = choose_engine(config)
    log.info("Engine: %s, because %s", name, reason)
    if name == "minicpm":
        return _minicpm(config, detector)
    if name == "sim":
        from antiphon_engine.sim import build_simulator

        return build_simulator(
            max_model_len=config.max_model_len,
            llm_max_model_len=config.llm_max_model_len,
            options=config.sim_options,
            detector=detector,
            language_model=build_language_model(config) if config.llm_url else None,
            voice=build_voice(config) if config.tts_url else None,
            transcribe_only=config.transcribe_only,
        )
    recogniser = recogniser or (
        build_voxtral(config)
        if name == "voxtral"
        else build_whisper(config.model, config.max_model_len, detector)
    )
    if config.transcribe_only:
        return Cascade(name, recogniser, None, None, detector)
    return Cascade(name, recogniser, build_language_model(config), build_voice(config), detector)


def _minicpm(config: Config, detector: VoiceDetector) -> Engine:
    from antiphon_engine.minicpm import MiniCpmEngine

    if config.omni_url is None:
        raise StartupError("The minicpm engine needs a vLLM-Omni server. Name it with --omni-url.")
    whisper = build_whisper(config.transcriber_model, None, detector)
    return MiniCpmEngine(
        url=config.omni_url,
        model=config.model,
        max_model_len=config.max_model_len,
        max_sessions=config.max_sessions,
        transcriber=Cascade("local", whisper, None, None, detector),
    )


def build_whisper(
    model: str | None, max_model_len: int | None, detector: VoiceDetector
) -> Recogniser:
    from antiphon_engine.whisper.recogniser import WhisperRecogniser

    return WhisperRecogniser(model=model, max_model_len=max_model_len, detector=detector)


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


def build_language_model(config: Config) -> LanguageModel | None:
    if config.llm_url:
        from antiphon_engine.remote.chat import RemoteChat

        return RemoteChat(
            url=config.llm_url,
            model=config.llm_model,
            max_model_len=config.llm_max_model_len,
            api_key=config.llm_api_key,
        )
    if find_spec("ctranslate2") is None:
        log.warning("There will be no replies: install ctranslate2, or give --llm-url")
        return None
    from antiphon_engine.smollm.chat import EmbeddedChat

    return EmbeddedChat(model=config.llm_model, max_model_len=config.llm_max_model_len)


def build_voice(config: Config) -> Voice | None:
    if config.tts_url:
        from antiphon_engine.remote.speech import RemoteSpeech

        return RemoteSpeech(url=config.tts_url, model=config.tts_model, api_key=config.tts_api_key)
    if find_spec("piper") is None:
        log.warning("There will be no spoken replies: install piper-tts, or give --tts-url")
        return None
    from antiphon_engine.piper.voice import PiperVoice

    return PiperVoice(model=config.tts_model)
