"""The one place where models are chosen. Heavy libraries load with the model that needs them."""

import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

from antiphon_engine.audio.framing import VOXTRAL_DEFAULT_FRAMING
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade import Cascade, Reader
from antiphon_engine.contract.engine import Engine
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.contract.parts import LanguageModel, Recogniser, Voice
from antiphon_engine.host.supervisor import ModelHosts
from antiphon_engine.text.reading.pronunciations import NO_PRONUNCIATIONS, read_pronunciations
from antiphon_server.setup.config import Config
from antiphon_server.setup.gpu import emptiest_gpu

log = logging.getLogger(__name__)

# A whole clause sounds better, and is worth this wait. The local model never writes one so soon.
_HURRY_AFTER_S = 0.08

Part = Literal["models", "listening model", "language model", "voice"]
"""`models` is a whole engine. The others make up a cascade."""


class Shared(NamedTuple):
    """What a process's models have in common."""

    detector: VoiceDetector
    hosts: ModelHosts


class Model(NamedTuple):
    """A row of `MODELS`: one way to fill a part."""

    part: Part
    engines: tuple[str, ...]
    build: Callable[[Config, Shared], Any]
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
    if find_spec("vllm") is None:
        return "local", "vLLM is not installed; with an NVIDIA GPU, the `gpu` extra adds Voxtral"
    try:
        emptiest_gpu()
    except LookupError as cause:
        return "local", f"no NVIDIA GPU was found ({cause})"
    return "voxtral", "there is a GPU and vLLM"


def choose_models(config: Config) -> dict[Part, Model]:
    engine, _ = choose_engine(config)
    unwanted = ("language model", "voice") if config.transcribe_only else ()
    chosen: dict[Part, Model] = {}
    for model in MODELS:
        if engine in model.engines and model.part not in unwanted and model.chosen_if(config):
            chosen.setdefault(model.part, model)
    return chosen


def runs_vllm(config: Config) -> bool:
    return any(model.runs_vllm for model in choose_models(config).values())


def build_engine(config: Config, shared: Shared) -> Engine:
    name, reason = choose_engine(config)
    log.info("Engine: %s, because %s", name, reason)
    return _build("models", config, shared) or Cascade(
        name,
        _build("listening model", config, shared),
        _build("language model", config, shared),
        _build("voice", config, shared),
        shared.detector,
        reader=_reader(config),
        hurry_after_s=_HURRY_AFTER_S if config.llm_url else 0,
    )


def _build(part: Part, config: Config, shared: Shared) -> Any:
    model = choose_models(config).get(part)
    return model.build(config, shared) if model else None


def _reader(config: Config) -> Reader:
    path = config.pronunciations
    return Reader(
        as_written=config.tts_text == "written",
        locales=config.tts_language,
        default_voice=config.tts_voice,
        pronunciations=read_pronunciations(path) if path else NO_PRONUNCIATIONS,
    )


def _simulator(config: Config, shared: Shared) -> Engine:
    from antiphon_engine.sim import build_simulator

    return build_simulator(
        max_model_len=config.max_model_len,
        llm_max_model_len=config.llm_max_model_len,
        options=config.sim_options,
        detector=shared.detector,
        language_model=_build("language model", config, shared),
        voice=_build("voice", config, shared),
        transcribe_only=config.transcribe_only,
        reader=_reader(config),
    )


def _minicpm(config: Config, shared: Shared) -> Engine:
    from antiphon_engine.minicpm import MiniCpmEngine

    if config.omni_url is None:
        raise StartupError("The minicpm engine needs a vLLM-Omni server. Name it with --omni-url.")
    if config.pronunciations:
        raise StartupError("MiniCPM-o makes its own speech, so leave out --pronunciations.")
    whisper = _whisper(Config(model=config.transcriber_model), shared)
    return MiniCpmEngine(
        url=config.omni_url,
        model=config.model,
        max_model_len=config.max_model_len,
        max_sessions=config.max_sessions,
        transcriber=Cascade("local", whisper, None, None, shared.detector),
    )


def _whisper(config: Config, shared: Shared) -> Recogniser:
    from antiphon_engine.whisper.recogniser import LONGEST_SEGMENT_SAMPLES, WhisperRecogniser

    # `--max-model-len` counts Voxtral's tokens, and means the same length of speech here.
    longest = VOXTRAL_DEFAULT_FRAMING.model_len_for(LONGEST_SEGMENT_SAMPLES)
    model_len = min(config.max_model_len or longest, longest)
    samples = VOXTRAL_DEFAULT_FRAMING.max_segment_samples(model_len)
    return WhisperRecogniser(config.model, shared.detector, samples, model_len)


def _served_voxtral(config: Config, _: Shared) -> Recogniser:
    from antiphon_engine.voxtral.served import ServedVoxtral

    assert config.vllm_url
    return ServedVoxtral(
        url=config.vllm_url,
        model=config.model,
        max_model_len=config.max_model_len,
        api_key=config.vllm_api_key,
        delay_ms=config.delay_ms,
    )


def _built_in_voxtral(config: Config, shared: Shared) -> Recogniser:
    from antiphon_engine.voxtral import DEFAULT_MAX_MODEL_LEN, DEFAULT_MODEL
    from antiphon_engine.voxtral.built_in import BuiltInVoxtral
    from antiphon_engine.voxtral.messages import VoxtralOptions

    options = VoxtralOptions(
        model=config.model or DEFAULT_MODEL,
        max_model_len=config.max_model_len or DEFAULT_MAX_MODEL_LEN,
        max_sessions=config.max_sessions,
        vllm_args=config.vllm_args,
        delay_ms=config.delay_ms,
    )
    return BuiltInVoxtral(options, shared.hosts)


def _remote_chat(config: Config, _: Shared) -> LanguageModel:
    from antiphon_engine.remote.chat import RemoteChat

    assert config.llm_url
    return RemoteChat(
        url=config.llm_url,
        model=config.llm_model,
        max_model_len=config.llm_max_model_len,
        api_key=config.llm_api_key,
        extra_body=config.llm_extra_body,
    )


def _local_chat(config: Config, _: Shared) -> LanguageModel:
    from antiphon_engine.smollm.chat import LocalChat

    return LocalChat(model=config.llm_model, max_model_len=config.llm_max_model_len)


def _remote_voice(config: Config, _: Shared) -> Voice:
    from antiphon_engine.remote.speech import RemoteSpeech

    assert config.tts_url
    return RemoteSpeech(
        url=config.tts_url,
        model=config.tts_model,
        api_key=config.tts_api_key,
        default_voice=config.tts_voice,
    )


def wants_kokoro(config: Config) -> bool:
    """Whether the voice is our own Kokoro. With --tts-url, the name is that server's model."""
    return not config.tts_url and (config.tts_model or "").partition(":")[0].lower() == "kokoro"


def _kokoro(config: Config, shared: Shared) -> Voice:
    from antiphon_engine.kokoro.voice import KokoroVoice

    return KokoroVoice(
        model=(config.tts_model or "").partition(":")[2],
        default_voice=config.tts_voice,
        runtime=config.tts_runtime,
        hosts=shared.hosts,
    )


def _piper(config: Config, _: Shared) -> Voice:
    from antiphon_engine.piper.voice import PiperVoice

    return PiperVoice(models=config.tts_model, default_voice=config.tts_voice)


_CASCADES = ("local", "voxtral")
# Each part of an engine gets the first row that fits.
MODELS = (
    Model("models", ("sim",), _simulator),
    Model("models", ("minicpm",), _minicpm),
    Model("listening model", ("local",), _whisper),
    Model("listening model", ("voxtral",), _served_voxtral, lambda c: c.vllm_url),
    Model("listening model", ("voxtral",), _built_in_voxtral, runs_vllm=True),
    Model("language model", (*_CASCADES, "sim"), _remote_chat, lambda c: c.llm_url),
    Model("language model", _CASCADES, _local_chat),
    Model("voice", (*_CASCADES, "sim"), _remote_voice, lambda c: c.tts_url),
    Model("voice", (*_CASCADES, "sim"), _kokoro, wants_kokoro),
    Model("voice", _CASCADES, _piper),
)
