"""Writes a network as an ONNX file. The usual exporters need torch."""

import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.local.weights import Floats

Value: TypeAlias = str | int | float | list[int] | NDArray[Any]
"""The name of a tensor in the graph, or a constant."""

_TYPE_CODES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7}
_OPSETS = {"": 20, "com.microsoft": 1}
_IR_VERSION = 9
_PAGE_BYTES = 4096


@contextmanager
def writing(path: Path) -> Iterator["Graph"]:
    """Large tensors go to a file beside `path`, because an ONNX file holds at most 2 GB."""
    with path.with_suffix(".weights").open("wb") as weights:
        graph = Graph(weights)
        yield graph
    opsets = [_message(name, version) for name, version in _OPSETS.items()]
    body = b"".join(graph.parts) + _field(2, path.stem)
    path.write_bytes(_field(1, _IR_VERSION) + _field(7, body) + _field(8, opsets))


class Graph:
    """The field numbers here are those of onnx.proto."""

    def __init__(self, weights: BinaryIO) -> None:
        self.parts: list[bytes] = []
        self._weights = weights
        self._names = (f"_{number}" for number in itertools.count())

    def input(self, name: str, kind: str = "float32") -> str:
        self.parts.append(_field(11, _message(name, _message(_message(_TYPE_CODES[kind])))))
        return name

    def output(self, name: str, value: str | None = None) -> None:
        if value:
            self.node("Identity", [value], [name])
        self.parts.append(_field(12, _message(name)))

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> str:
        return self.node(kind, list(inputs), [next(self._names)], **attributes)[0]

    def split(self, rows: str, count: int, axis: int = -1) -> list[str]:
        names = list(itertools.islice(self._names, count))
        return self.node("Split", [rows], names, axis=axis, num_outputs=count)

    def node(
        self, kind: str, inputs: list[Value], outputs: list[str], **attributes: Any
    ) -> list[str]:
        domain, _, kind = kind.rpartition(":")
        node = _message([self._name(value) for value in inputs], outputs, next(self._names), kind)
        node += _field(5, [_attribute(*pair) for pair in attributes.items()]) + _field(7, domain)
        self.parts.append(_field(1, node))
        return outputs

    def linear(self, rows: str, matrix: Floats, bias: Floats | None = None) -> str:
        """In 8 bits. Each row has its own scale, so that none depends on the rows beside it."""
        peak = self.op("ReduceMax", self.op("Abs", rows), [-1])
        peak = self.op("Max", peak, 1e-12)
        zero = np.array(128, np.uint8)
        levels = self.op("QuantizeLinear", self.op("Div", rows, peak), 1 / 127, zero)
        weights, steps = _quantised(matrix)
        product = self.op(
            "com.microsoft:MatMulIntegerToFloat", levels, weights.T, 1 / 127, steps, zero
        )
        product = self.op("Mul", product, peak)
        return product if bias is None else self.op("Add", product, bias)

    def embedding(self, ids: str, table: Floats) -> str:
        levels, steps = _quantised(table)
        rows = self.op("Cast", self.op("Gather", levels, ids), to=_TYPE_CODES["float32"])
        return self.op("Mul", rows, self.op("Gather", steps[:, np.newaxis], ids))

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        name = next(self._names)
        tensor = _message(list(array.shape), _TYPE_CODES[array.dtype.name]) + _field(8, name)
        if array.nbytes < _PAGE_BYTES:
            tensor += _field(9, array.tobytes())
        else:
            self._weights.write(bytes(-self._weights.tell() % _PAGE_BYTES))
            place = {"location": Path(self._weights.name).name, "offset": self._weights.tell()}
            place["length"] = self._weights.write(array.tobytes())
            tensor += _field(13, [_message(key, str(text)) for key, text in place.items()])
            tensor += _field(14, 1)
        self.parts.append(_field(5, tensor))
        return name


def _quantised(matrix: Floats) -> tuple[NDArray[np.int8], Floats]:
    steps = np.maximum(np.abs(matrix).max(axis=1), 1e-12) / 127
    return np.rint(matrix / steps[:, np.newaxis]).astype(np.int8), steps


def _attribute(name: str, value: float | int | list[int]) -> bytes:
    number, type_code = {float: (2, 1), int: (3, 2), list: (8, 7)}[type(value)]
    return _field(1, name) + _field(number, value) + _field(20, type_code)


def _message(*fields: Any) -> bytes:
    """A Protocol Buffers message whose fields are numbered from 1."""
    return b"".join(_field(number, value) for number, value in enumerate(fields, 1))


def _field(number: int, value: Any) -> bytes:
    if isinstance(value, list):
        return b"".join(_field(number, item) for item in value)
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value % 2**64)
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    content: bytes = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
