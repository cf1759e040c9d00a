"""Made-up NVIDIA cards behind the real `pynvml` module."""

from types import SimpleNamespace
from typing import NamedTuple

import pynvml

from antiphon_server.setup import gpu


class Card(NamedTuple):
    name: str
    total_mib: int | None
    free_mib: int | None
    capability: tuple[int, int] = (8, 9)
    bus_bits: int = 384
    memory_mhz: int = 10_501


L4 = Card("NVIDIA L4", 23_034, 22_560, bus_bits=192, memory_mhz=6251)
RTX_4090 = Card("NVIDIA GeForce RTX 4090", 24_564, 24_200)
H200 = Card("NVIDIA H200", 143_771, 143_150, (9, 0), 6016, 3201)
T4 = Card("Tesla T4", 15_360, 15_000, (7, 5))


def plug_in(monkeypatch, *cards, driver="580.65.06"):
    """Card N has the UUID GPU-N. With no cards, there is no driver. A compiler is there."""

    def init():
        if not cards:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    def memory(index):
        if cards[index].total_mib is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(free=cards[index].free_mib << 20, total=cards[index].total_mib << 20)

    for name, function in {
        "Init": init,
        "SystemGetDriverVersion": lambda: driver,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetName": lambda index: cards[index].name,
        "DeviceGetUUID": lambda index: f"GPU-{index}",
        "DeviceGetCudaComputeCapability": lambda index: cards[index].capability,
        "DeviceGetMemoryInfo": memory,
        "DeviceGetMemoryBusWidth": lambda index: cards[index].bus_bits,
        "DeviceGetMaxClockInfo": lambda index, _: cards[index].memory_mhz,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    # Set first, so that whatever the server puts there is taken out again.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("CC", "/bin/sh")
    monkeypatch.setattr(gpu, "python_header", lambda: gpu.Path(__file__))
