"""The checks of `antiphon doctor`. Where it is cheap, each does what a real start would do."""

import asyncio
import contextlib
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import EngineInfo
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.supervisor import ModelHosts
from antiphon_server.setup import registry
from antiphon_server.setup.config import Config
from antiphon_server.setup.gpu import describe_flush, emptiest_gpu
from antiphon_server.setup.sizing import with_voice

SHARED_MEMORY = Path("/dev/shm")
# vLLM keeps only a lock there.
_MIN_SHARED_MEMORY_MIB = 1
# Voxtral's weights take 8.3 GiB, and vLLM needs room for its graphs and some KV cache.
_MIN_FREE_GPU_MIB = 10 * 1024
_MIN_DRIVER = 580
_WEIGHTS = "consolidated.safetensors"


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "wrong", "FAULT"]
    subject: str
    text: str


def examine(config: Config) -> Iterator[Finding]:
    config = with_voice(config)
    models = registry.choose_models(config)
    yield from _check_gpu(config, needed=registry.runs_vllm(config))
    # A whole engine starts its own parts.
    for model in [models["models"]] if "models" in models else models.values():
        if model.runs_vllm:
            yield from _check_vllm()
            yield _check_shared_memory()
            yield attempt(model.part, lambda: _check_voxtral_files(config.model))
        else:
            yield attempt(model.part, partial(_start_and_stop, model, config))


def attempt(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding("ok", subject, check())
    except StartupError as error:
        return Finding("FAULT", subject, str(error))
    except ImportError as error:
        return Finding("FAULT", subject, f"A library is broken ({error}). Install Antiphon again.")


def _start_and_stop(model: registry.Model, config: Config) -> str:
    async def run(detector: VoiceDetector) -> str:
        part = model.build(config, registry.Shared(detector, ModelHosts()))
        if part is None:
            raise StartupError(
                "Its library is not installed. Install Antiphon with its dependencies, name a "
                "back end with --llm-url or --tts-url, or pass --transcribe-only."
            )
        try:
            await part.start()
            loaded = part.info.models if isinstance(part.info, EngineInfo) else [part.info]
            return f"{', '.join(info.name for info in loaded)}: ready"
        finally:
            await part.aclose()

    with contextlib.closing(VoiceDetector()) as detector:
        return asyncio.run(run(detector))


def _check_gpu(config: Config, *, needed: bool) -> Iterator[Finding]:
    try:
        gpu = emptiest_gpu()
    except LookupError as cause:
        if needed:
            remedy = "Install NVIDIA's driver, give a container --gpus all, or use --engine local."
            yield Finding("FAULT", "GPU", f"None was found ({cause}). {remedy}")
        else:
            yield Finding("note", "GPU", f"none is needed, and none was found ({cause})")
        return
    found = f"{gpu.name}, with {gpu.free_mib / 1024:.1f} of {gpu.total_mib / 1024:.1f} GiB free"
    if needed and gpu.free_mib < _MIN_FREE_GPU_MIB:
        remedy = "Stop other programs on the GPU, or use --engine local."
        needs = f"Voxtral needs at least {_MIN_FREE_GPU_MIB // 1024} GiB."
        yield Finding("FAULT", "GPU", f"{found}. {needs} {remedy}")
    else:
        yield Finding("ok", "GPU", found)
    major = gpu.driver.partition(".")[0]
    if needed and major.isdecimal() and int(major) < _MIN_DRIVER:
        needs = f"The built-in vLLM uses CUDA 13, which needs {_MIN_DRIVER} or later."
        remedy = "Upgrade the host's driver, or use --engine local."
        yield Finding("FAULT", "driver", f"NVIDIA {gpu.driver} is too old. {needs} {remedy}")
    else:
        yield Finding("ok", "driver", f"NVIDIA {gpu.driver}")
    if needed:
        yield Finding("note", "flush", describe_flush(gpu, config.delay_ms))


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
    free_mib = shutil.disk_usage(SHARED_MEMORY).free >> 20 if SHARED_MEMORY.is_dir() else 0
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
