"""What vLLM needs before it is imported, and plain words for the ways it fails to start."""

import os
import traceback

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral import TESTED_VLLM_VERSIONS

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # vLLM opens sockets to itself even on one GPU. They stay on loopback.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Decoding is greedy and dense, so these would only add compilation to the start.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
_MEMORY_SIGNS = ("out of memory", "free memory on device", "available memory")
_NO_GPU_SIGNS = ("infer device type", "no cuda gpus", "nvidia driver", "libcuda")


def prepare() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


def require_tested_vllm() -> None:
    try:
        from vllm import __version__ as version
    except ImportError as error:
        raise StartupError(
            f"vLLM cannot be imported ({_first_line(error)}). Install antiphon[gpu], or point "
            "--vllm-url at a running vLLM."
        ) from error
    if version.partition("+")[0] not in TESTED_VLLM_VERSIONS:
        raise StartupError(
            f"Antiphon's decode path is tested with vLLM {' and '.join(TESTED_VLLM_VERSIONS)}, "
            f"not {version}. Install that version, or run `vllm serve` and use --vllm-url."
        )


def require_device() -> None:
    """Open the card before the weights are downloaded, which is when an old driver shows."""
    from vllm.platforms import current_platform

    if current_platform.is_unspecified():
        raise StartupError("vLLM found no GPU. Check nvidia-smi, or use --engine local.")
    if current_platform.is_cuda():
        import torch

        torch.cuda.init()


def explain(error: Exception) -> str:
    """One line with the cause and the remedy. vLLM raises plain `ValueError`s for most faults."""
    cause, text = _first_line(error), str(error).lower()
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, OSError) and any(file.endswith("/synchronize.py") for file in files):
        return (
            f"vLLM cannot make a lock in /dev/shm ({cause}). Free a few kilobytes there and make "
            "it writable; in Docker, raise --shm-size."
        )
    if "kv cache is needed" in text:
        return (
            f"Too little GPU memory for one turn ({cause}). Lower --max-model-len, or set a larger "
            "kv_cache_memory_bytes in --vllm-args."
        )
    if any(sign in text for sign in _MEMORY_SIGNS):
        return (
            f"Too little GPU memory for Voxtral ({cause}). Stop other programs on the GPU, lower "
            "--max-sessions, or set a smaller kv_cache_memory_bytes in --vllm-args."
        )
    if any(sign in text for sign in _NO_GPU_SIGNS):
        return f"vLLM found no usable GPU ({cause}). Check nvidia-smi, or use --engine local."
    return (
        f"vLLM failed to start ({type(error).__name__}: {cause}). Check --vllm-args, and see "
        "its log with --log-level debug."
    )


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0][:240].rstrip(".")
