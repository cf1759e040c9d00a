"""Reads a model as its publisher ships it, without torch."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]

_STORED_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Weights:
    """Reads tensors as float32. The safetensors package cannot give bfloat16 without torch."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._tensors: dict[str, NDArray[Any]] = {}
        for path in paths:
            content = np.asarray(np.memmap(path, mode="r"))
            data_start = 8 + int.from_bytes(content[:8].tobytes(), "little")
            index = json.loads(content[8:data_start].tobytes())
            index.pop("__metadata__", None)
            for name, entry in index.items():
                start, end = (data_start + offset for offset in entry["data_offsets"])
                if end > len(content):
                    raise ValueError(f"{path} is cut short")
                stored = content[start:end].view(_STORED_TYPES[entry["dtype"]])
                self._tensors[name] = stored.reshape(entry["shape"])

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Floats:
        stored = self._tensors[name]
        if stored.dtype == np.uint16:
            # A bfloat16 is the upper half of a float32.
            stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32)

    def linear(self, *layers: str) -> tuple[Floats, Floats | None]:
        """The matrix and the bias. Several layers that share an input become one."""
        matrices = [self[f"{layer}.weight"] for layer in layers]
        biases = [
            self[f"{layer}.bias"] if f"{layer}.bias" in self else np.zeros(len(rows), np.float32)
            for layer, rows in zip(layers, matrices, strict=True)
        ]
        bias = np.concatenate(biases)
        return np.concatenate(matrices), bias if bias.any() else None
