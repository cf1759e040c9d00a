"""The machine's NVIDIA card, and what its memory's speed means for Voxtral."""

import os
import subprocess
from typing import NamedTuple

from antiphon_engine.audio.framing import VOXTRAL_DEFAULT_FRAMING, Framing

_QUERY = "--query-gpu=name,memory.free,memory.total,driver_version"
_WEIGHTS_GB = 8.9
# NVIDIA's published figures, by the name that nvidia-smi gives. It cannot report them itself.
_BANDWIDTH_GB_PER_S = {
    "NVIDIA A10": 600,
    "NVIDIA A10G": 600,
    "NVIDIA A100-SXM4-40GB": 1555,
    "NVIDIA A100-SXM4-80GB": 2039,
    "NVIDIA H100 80GB HBM3": 3350,
    "NVIDIA H200": 4800,
    "NVIDIA L4": 300,
    "NVIDIA L40S": 864,
    "NVIDIA GeForce RTX 3090": 936,
    "NVIDIA GeForce RTX 4060 Ti": 288,
    "NVIDIA GeForce RTX 4080": 717,
    "NVIDIA GeForce RTX 4090": 1008,
    "NVIDIA GeForce RTX 5060 Ti": 448,
    "NVIDIA GeForce RTX 5070 Ti": 896,
    "NVIDIA GeForce RTX 5080": 960,
    "NVIDIA GeForce RTX 5090": 1792,
}


class Gpu(NamedTuple):
    name: str
    free_mib: int
    total_mib: int
    driver: str


def emptiest_gpu() -> Gpu:
    """Raises `LookupError`, with the reason, if there is none."""
    command = ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"]
    if visible := os.getenv("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={visible}")
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    except OSError:
        raise LookupError("nvidia-smi is not installed") from None
    except subprocess.TimeoutExpired:
        raise LookupError("nvidia-smi hangs") from None
    try:
        rows = [line.rsplit(", ", 3) for line in done.stdout.splitlines()]
        gpus = [Gpu(name, int(free), int(total), driver) for name, free, total, driver in rows]
        return max(gpus, key=lambda gpu: gpu.free_mib)
    except ValueError:
        said = (done.stdout + done.stderr).strip().partition("\n")[0]
        raise LookupError(f"nvidia-smi says: {said or 'nothing'}") from None


def describe_flush(gpu: Gpu, delay_ms: int | None) -> str:
    """The least that a caller waits for a final transcript: each step reads all of the weights."""
    steps = (Framing.with_delay(delay_ms) if delay_ms else VOXTRAL_DEFAULT_FRAMING).flush_tokens
    work = f"Each turn ends with {steps} steps that each read {_WEIGHTS_GB} GB"
    if (bandwidth := _BANDWIDTH_GB_PER_S.get(gpu.name)) is None:
        bandwidth, card = 300, "on a card with 300 GB/s (this one's is not known)"
    else:
        card = f"at this card's {bandwidth} GB/s"
    return (
        f"{work}, which takes at least {1000 * steps * _WEIGHTS_GB / bandwidth:.0f} ms {card}. "
        "That is calculated from memory bandwidth, not measured. A lower --delay-ms shortens it."
    )
