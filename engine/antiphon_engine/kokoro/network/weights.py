"""Reads the weights out of an ONNX file, which needs only four of its protobuf messages."""

import mmap
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

import numpy as np
import torch

_GRAPH_OF_MODEL = 7
_NODE_OF_GRAPH, _TENSOR_OF_GRAPH = 1, 5
_INPUT_OF_NODE, _NAME_OF_NODE = 1, 3
_DIM_OF_TENSOR, _TYPE_OF_TENSOR, _NAME_OF_TENSOR, _DATA_OF_TENSOR = 1, 2, 8, 9
_FLOAT_TYPES = {1: "<f4", 10: "<f2"}


class _Wire(IntEnum):
    NUMBER = 0
    BYTES = 2


class Weights:
    """The export lost many tensors' names, so they are found by the node that uses them."""

    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        """Of activations, and of the weights that multiply them."""
        with path.open("rb") as file:
            model = _Message(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        (graph,) = model.children(_GRAPH_OF_MODEL)
        self._tensors = {
            tensor.texts(_NAME_OF_TENSOR)[0]: tensor
            for tensor in graph.children(_TENSOR_OF_GRAPH)
            if tensor.numbers[_TYPE_OF_TENSOR][0] in _FLOAT_TYPES
        }
        self._inputs = {
            name: node.texts(_INPUT_OF_NODE)
            for node in graph.children(_NODE_OF_GRAPH)
            for name in node.texts(_NAME_OF_NODE)
        }

    def named(self, name: str) -> torch.Tensor:
        """In float32, on the device."""
        tensor = self._tensors[name]
        kind = _FLOAT_TYPES[tensor.numbers[_TYPE_OF_TENSOR][0]]
        values = np.frombuffer(tensor.blobs[_DATA_OF_TENSOR][0], kind)
        shaped = values.reshape(tensor.numbers[_DIM_OF_TENSOR])
        return torch.from_numpy(shaped.copy()).to(self.device).float()

    def of(self, node: str) -> list[torch.Tensor]:
        """The constants among a node's inputs, in order."""
        return [self.named(name) for name in self._inputs[node] if name in self._tensors]

    def has(self, node: str) -> bool:
        return node in self._inputs


class _Message:
    def __init__(self, data: memoryview) -> None:
        self.numbers: dict[int, list[int]] = defaultdict(list)
        self.blobs: dict[int, list[memoryview]] = defaultdict(list)
        at = 0
        while at < len(data):
            key, at = _number(data, at)
            field, wire = key >> 3, _Wire(key & 7)
            value, at = _number(data, at)
            if wire is _Wire.NUMBER:
                self.numbers[field].append(value)
            elif at + value > len(data):
                raise ValueError("The file is cut short")
            else:
                self.blobs[field].append(data[at : at + value])
                at += value

    def texts(self, field: int) -> list[str]:
        return [str(blob, "utf-8") for blob in self.blobs[field]]

    def children(self, field: int) -> Iterator["_Message"]:
        return map(_Message, self.blobs[field])


def _number(data: memoryview, at: int) -> tuple[int, int]:
    """A varint, and where the next item starts."""
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1
