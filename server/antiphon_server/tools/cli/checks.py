"""The checks of `antiphon doctor`. Where it is cheap, each does what a real start would do."""

import asyncio
import contextlib
import shutil
import subprocess
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import Engine, EngineInfo
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.contract.parts import LanguageModel, Recogniser, Voice
from antiphon_server.hosting.server import listen
from antiphon_server.session.limits import MIB
from antiphon_server.setup import registry
from antiphon_server.setup.config import Config

SHARED_MEMORY = Path("/dev/shm")
# vLLM keeps only a lock there.
_MIN_SHARED_MEMORY_MIB = 1
# Voxtral's weights take 8.3 GiB, and vLLM needs room for its graphs and some KV cache.
_MIN_FREE_GPU_MIB = 10 * 1024
_GPU_QUERY = "--query-gpu=name,memory.free,memory.total"
_WEIGHTS = "consolidated.safetensors"

_Part = Recogniser | LanguageModel | Voice | Engine


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAULT"]
    subject: str
    text: str


def examine(config: Config) -> Iterator[Finding]:
    engine, reason = registry.choose_engine(config)
    runs_vllm = engine == "voxtral" and not config.vllm_url
    yield Finding("ok", "engine", f"{engine}, because {reason}")
    yield _attempt("port", lambda: _check_port(config))
    yield _check_gpu(needed=runs_vllm)
    if runs_vllm:
        yield from _check_vllm()
        yield _check_shared_memory()
        yield _attempt("listening model", lambda: _check_voxtral_files(config.model))
    with contextlib.closing(VoiceDetector()) as detector:
        if engine in ("sim", "minicpm"):
            yield _try_part("models", lambda: registry.build_engine(config, detector))
            return
        if engine == "local":
            model, limit = config.model, config.max_model_len
            yield _try_part(
                "listening model", lambda: registry.build_whisper(model, limit, detector)
            )
        elif config.vllm_url:
            yield _try_part("listening model", lambda: registry.build_voxtral(config))
    if not config.transcribe_only:
        yield _try_part("language model", lambda: registry.build_language_model(config))
        yield _try_part("voice", lambda: registry.build_voice(config))


def _attempt(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding("ok", subject, check())
    except StartupError as error:
        return Finding("FAULT", subject, str(error))
    except ImportError as error:
        return Finding("FAULT", subject, f"A library is broken ({error}). Install Antiphon again.")


def _try_part(subject: str, build: Callable[[], _Part | None]) -> Finding:
    async def start_and_stop() -> str:
        part = build()
        if part is None:
            raise StartupError(
                "Its library is not installed. Install Antiphon with its dependencies, name a "
                "back end with --llm-url or --tts-url, or pass --transcribe-only."
            )
        try:
            await part.start()
            models = part.info.models if isinstance(part.info, EngineInfo) else [part.info]
            return f"{', '.join(model.name for model in models)}: ready"
        finally:
            await part.aclose()

    return _attempt(subject, lambda: asyncio.run(start_and_stop()))


def _check_port(config: Config) -> str:
    with listen(config):
        return f"{config.host} port {config.port} is free"


def _check_gpu(*, needed: bool) -> Finding:
    try:
        name, free_mib, total_mib = _emptiest_gpu()
    except LookupError as cause:
        if not needed:
            return Finding("note", "GPU", f"none is needed, and none was found ({cause})")
        remedy = "Install NVIDIA's driver, give a container --gpus all, or use --engine local."
        return Finding("FAULT", "GPU", f"None was found ({cause}). {remedy}")
    found = f"{name}, with {free_mib / 1024:.1f} of {total_mib / 1024:.1f} GiB free"
    if needed and free_mib < _MIN_FREE_GPU_MIB:
        remedy = "Stop other programs on the GPU, or use --engine local."
        needs = f"Voxtral needs at least {_MIN_FREE_GPU_MIB // 1024} GiB."
        return Finding("FAULT", "GPU", f"{found}. {needs} {remedy}")
    return Finding("ok", "GPU", found)


def _emptiest_gpu() -> tuple[str, int, int]:
    command = ["nvidia-smi", _GPU_QUERY, "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    except OSError:
        raise LookupError("nvidia-smi is not installed") from None
    except subprocess.TimeoutExpired:
        raise LookupError("nvidia-smi hangs") from None
    try:
        rows = [line.rsplit(",", 2) for line in done.stdout.splitlines()]
        return max(((n, int(free), int(total)) for n, free, total in rows), key=lambda g: g[1])
    except ValueError:
        said = (done.stdout + done.stderr).strip().partition("\n")[0]
        raise LookupError(f"nvidia-smi says: {said or 'nothing'}") from None


def _check_vllm() -> Iterator[Finding]:
    from antiphon_engine.voxtral.check import check_vllm

    if find_spec("vllm") is None:
        remedy = "Install the `gpu` extra, or name a running vLLM with --vllm-url."
        yield Finding("FAULT", "vLLM", f"It is not installed. {remedy}")
    elif faults := check_vllm():
        yield from (Finding("FAULT", "vLLM", fault) for fault in faults)
    else:
        release = "this build"
        with contextlib.suppress(PackageNotFoundError):
            release = version("vllm")
        yield Finding("ok", "vLLM", f"{release} has every fix and hook that Antiphon needs")


def _check_shared_memory() -> Finding:
    free_mib = shutil.disk_usage(SHARED_MEMORY).free // MIB if SHARED_MEMORY.is_dir() else 0
    if free_mib >= _MIN_SHARED_MEMORY_MIB:
        return Finding("ok", "/dev/shm", f"{free_mib} MiB free")
    remedy = "Give a container --shm-size 1g, or clear what stopped programs have left there."
    text = f"Only {free_mib} MiB is free, of the {_MIN_SHARED_MEMORY_MIB} that vLLM should have."
    return Finding("FAULT", "/dev/shm", f"{text} {remedy}")


def _check_voxtral_files(model: str | None) -> str:
    from huggingface_hub import try_to_load_from_cache

    from antiphon_engine.voxtral import DEFAULT_MODEL
    from antiphon_engine.voxtral.decode.checkpoint import locate

    model = model or DEFAULT_MODEL
    locate(model, needs_weights=False)
    if Path(model).expanduser().is_dir() or try_to_load_from_cache(model, _WEIGHTS):
        return f"{locate(model, needs_weights=True)} is complete"
    return f"{model} can be reached; the first start downloads its weights"
