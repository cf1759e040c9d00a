"""The checks of `antiphon doctor`. Where it is cheap, each does what a real start would do."""

import asyncio
import contextlib
import shutil
from collections.abc import Callable, Generator, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from antiphon_engine.audio.framing import VOXTRAL_DEFAULT_FRAMING, Framing
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import EngineInfo
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.supervisor import ModelHosts
from antiphon_engine.text.reading.pronunciations import read_pronunciations
from antiphon_engine.voxtral import DEFAULT_MODEL, WEIGHTS_FILE, gpu_memory
from antiphon_server.setup import registry
from antiphon_server.setup.config import Config
from antiphon_server.setup.gpu import (
    card_fault,
    compiler_fault,
    driver_fault,
    emptiest_gpu,
    use_only,
)
from antiphon_server.setup.memory_plan import describe
from antiphon_server.setup.sizing import planned

SHARED_MEMORY = Path("/dev/shm")
# vLLM keeps only a lock there.
_MIN_SHARED_MEMORY_MIB = 1


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "wrong", "FAULT"]
    subject: str
    text: str


def examine(config: Config) -> Iterator[Finding]:
    config = yield from _check_gpu(config)
    models = registry.choose_models(config)
    if path := config.pronunciations:
        yield attempt("pronunciations", lambda: f"{len(read_pronunciations(path))} entries")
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
        try:
            await part.start()
            loaded = part.info.models if isinstance(part.info, EngineInfo) else [part.info]
            return f"{', '.join(info.name for info in loaded)}: ready"
        finally:
            await part.aclose()

    with contextlib.closing(VoiceDetector()) as detector:
        return asyncio.run(run(detector))


def _check_gpu(config: Config) -> Generator[Finding, None, Config]:
    """Report on the card. Returns the settings that a server would run with on this card."""
    is_needed = registry.runs_vllm(config)
    try:
        gpu = emptiest_gpu()
    except LookupError as cause:
        if is_needed:
            remedy = "Install NVIDIA's driver, give a container --gpus all, or use --engine local."
            yield Finding("FAULT", "GPU", f"None was found ({cause}). {remedy}")
        else:
            yield Finding("note", "GPU", f"none is needed, and none was found ({cause})")
        return config
    use_only(gpu)
    card = gpu.name
    if gpu.memory:
        free_gib, total_gib = (mib / 1024 for mib in gpu.memory)
        card += f", with {free_gib:.1f} of {total_gib:.1f} GiB free"
    yield _finding("GPU", card, card_fault(gpu) if is_needed else None)
    yield _finding("driver", f"NVIDIA {gpu.driver}", driver_fault(gpu) if is_needed else None)
    if not is_needed:
        return config
    yield _finding("compiler", "a C compiler and Python's headers are there", compiler_fault())
    if gpu.bandwidth_gb_per_s:
        yield Finding("note", "flush", _describe_flush(gpu.bandwidth_gb_per_s, config.delay_ms))
    if gpu.memory:
        try:
            config, plan = planned(config, gpu.memory)
            yield Finding("ok", "GPU memory", describe(plan))
        except StartupError as error:
            yield Finding("FAULT", "GPU memory", str(error))
    return config


def _finding(subject: str, text: str, fault: str | None) -> Finding:
    return Finding("FAULT", subject, fault) if fault else Finding("ok", subject, text)


def _describe_flush(bandwidth_gb_per_s: int, delay_ms: int | None) -> str:
    """What the card's memory bandwidth means for the wait for a final transcript."""
    steps = (Framing.with_delay(delay_ms) if delay_ms else VOXTRAL_DEFAULT_FRAMING).flush_tokens
    weights_gb = gpu_memory.DECODER_WEIGHTS_GB
    return (
        f"Each turn ends with up to {steps} steps, which take a pass for each token of text in "
        f"them. A pass reads {weights_gb:.1f} GB, which takes "
        f"at least {1000 * weights_gb / bandwidth_gb_per_s:.0f} ms at this card's "
        f"{bandwidth_gb_per_s} GB/s. That is calculated, not measured."
    )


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

    from antiphon_engine.voxtral.decode.checkpoint import locate

    model = model or DEFAULT_MODEL
    locate(model, needs_weights=False)
    if Path(model).expanduser().is_dir() or try_to_load_from_cache(model, WEIGHTS_FILE):
        return f"{locate(model, needs_weights=True)} is complete"
    return f"{model} can be reached; the first start downloads its weights"
