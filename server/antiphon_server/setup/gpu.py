"""The machine's NVIDIA card as NVML reports it, and what the built-in vLLM needs of the machine."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")

# Ampere, the first with bfloat16.
_MIN_CAPABILITY = (8, 0)
_MIN_DRIVER = 580


class GpuMemory(NamedTuple):
    free_mib: int
    total_mib: int


class Gpu(NamedTuple):
    name: str
    uuid: str
    driver: str
    capability: tuple[int, int]
    memory: GpuMemory | None
    """None for a card that shares the machine's memory, or one that is split by MIG."""
    bandwidth_gb_per_s: int | None


def emptiest_gpu() -> Gpu:
    """The visible card with most free memory, of those that can run Voxtral if any can.

    Raises `LookupError`, with the reason, if none is visible.
    """
    try:
        import pynvml
    except ImportError:
        raise LookupError("the `gpu` extra is not installed") from None
    try:
        pynvml.nvmlInit()
        gpus = [_describe(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        raise LookupError(f"NVIDIA's driver says: {error}") from None
    if not gpus:
        raise LookupError("NVIDIA's driver lists no card")
    if (visible := os.getenv("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = [gpu for name in visible.split(",") for gpu in _named(name.strip(), gpus)]
    if not gpus:
        raise LookupError(f"CUDA_VISIBLE_DEVICES={visible} names no card")
    usable = [gpu for gpu in gpus if not card_fault(gpu)]
    return max(usable or gpus, key=lambda gpu: gpu.memory.free_mib if gpu.memory else 0)


def use_only(gpu: Gpu) -> None:
    """Hide the other cards from the processes that this one starts, which take CUDA's first."""
    # A UUID, because CUDA and NVML number unlike cards differently.
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid


def _describe(nvml: Any, index: int) -> Gpu:
    card = nvml.nvmlDeviceGetHandleByIndex(index)

    def if_reported(read: Callable[[], _T]) -> _T | None:
        try:
            return read()
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
            return None

    memory = if_reported(lambda: nvml.nvmlDeviceGetMemoryInfo(card))
    bus_bits = if_reported(lambda: nvml.nvmlDeviceGetMemoryBusWidth(card))
    clock_mhz = if_reported(lambda: nvml.nvmlDeviceGetMaxClockInfo(card, nvml.NVML_CLOCK_MEM))
    return Gpu(
        name=nvml.nvmlDeviceGetName(card),
        uuid=nvml.nvmlDeviceGetUUID(card),
        driver=nvml.nvmlSystemGetDriverVersion(),
        capability=nvml.nvmlDeviceGetCudaComputeCapability(card),
        memory=GpuMemory(memory.free >> 20, memory.total >> 20) if memory else None,
        # The bus carries two transfers in each cycle.
        bandwidth_gb_per_s=2 * clock_mhz * bus_bits // 8000 if bus_bits and clock_mhz else None,
    )


def _named(name: str, gpus: list[Gpu]) -> list[Gpu]:
    """What one entry of CUDA_VISIBLE_DEVICES selects: by number, or by the start of a UUID."""
    if name.startswith("MIG-"):
        return [gpus[0]._replace(uuid=name, memory=None, bandwidth_gb_per_s=None)]
    if name.isdecimal():
        return gpus[int(name) : int(name) + 1]
    return [gpu for gpu in gpus if name and gpu.uuid.startswith(name)]


def card_fault(gpu: Gpu) -> str | None:
    if gpu.capability >= _MIN_CAPABILITY:
        return None
    return (
        f"The {gpu.name} has compute capability {gpu.capability[0]}.{gpu.capability[1]}, and "
        "Voxtral needs 8.0 (Ampere) or later for bfloat16. Use a newer card, or --engine local."
    )


def driver_fault(gpu: Gpu) -> str | None:
    if int(gpu.driver.partition(".")[0]) >= _MIN_DRIVER:
        return None
    return (
        f"NVIDIA {gpu.driver} is too old. The built-in vLLM uses CUDA 13, which needs "
        f"{_MIN_DRIVER} or later. Upgrade the host's driver, or use --engine local."
    )


def python_header() -> Path:
    # Debian's own scheme, posix_local, names a folder that has no headers.
    return Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")


def compiler_fault() -> str | None:
    """What is missing for Triton to compile, if anything.

    Triton builds a C module for Python when it first runs a kernel. This looks where it does.
    """
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        missing = f"a C compiler, and {' or '.join(compilers)} was not found"
    elif not (header := python_header()).is_file():
        missing = f"Python's headers, and {header} is missing"
    else:
        return None
    return (
        f"vLLM's GPU kernels need {missing}. On Debian or Ubuntu, run "
        f"`apt install gcc python{sysconfig.get_python_version()}-dev`; or use the Docker image."
    )
