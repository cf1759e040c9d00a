"""Writes a network as an ONNX file. The usual exporters need torch."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, external_data_helper, helper, numpy_helper

from antiphon_engine.onnx_kit.weights import Floats

Value: TypeAlias = str | int | float | list[int] | NDArray[Any]
"""The name of a tensor in the graph, or a constant."""

_OPSETS = {"": 20, "com.microsoft": 1}
_IR_VERSION = 9
_PAGE_BYTES = 4096


@contextmanager
def writing(path: Path) -> Iterator["Graph"]:
    """Build a graph, and save it on leaving.

    Large tensors go to a file beside `path`, because an ONNX file holds at most 2 GB.
    """
    with path.with_suffix(".weights").open("wb") as weights:
        graph = Graph(weights)
        yield graph
    opsets = [helper.make_opsetid(*pair) for pair in _OPSETS.items()]
    model = helper.make_model(graph.proto, ir_version=_IR_VERSION, opset_imports=opsets)
    path.write_bytes(model.SerializeToString())


class Graph:
    def __init__(self, weights: BinaryIO) -> None:
        self.proto = GraphProto(name="network")
        self._weights = weights
        self._names = (f"_{number}" for number in itertools.count())

    def input(self, name: str, kind: str = "float32") -> str:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
        self.proto.input.append(helper.make_tensor_value_info(name, element, None))
        return name

    def output(self, name: str, value: str | None = None) -> None:
        if value:
            self.node("Identity", [value], [name])
        self.proto.output.append(helper.make_empty_tensor_value_info(name))

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> str:
        return self.node(kind, list(inputs), [next(self._names)], **attributes)[0]

    def split(self, rows: str, count: int, axis: int = -1) -> list[str]:
        names = list(itertools.islice(self._names, count))
        return self.node("Split", [rows], names, axis=axis, num_outputs=count)

    def node(
        self, kind: str, inputs: list[Value], outputs: list[str], **attributes: Any
    ) -> list[str]:
        domain, _, kind = kind.rpartition(":")
        names = [self._name(value) for value in inputs]
        self.proto.node.append(helper.make_node(kind, names, outputs, domain=domain, **attributes))
        return outputs

    def linear(self, rows: str, matrix: Floats, bias: Floats | None = None) -> str:
        """A linear layer.

        In 8 bits. Each row has its own scale, so that none depends on the rows beside it.
        """
        peak = self.op("ReduceMax", self.op("Abs", rows), [-1])
        peak = self.op("Max", peak, 1e-12)
        zero = np.array(128, np.uint8)
        levels = self.op("QuantizeLinear", self.op("Div", rows, peak), 1 / 127, zero)
        weights, steps = _quantised(matrix)
        terms = levels, weights.T, 1 / 127, steps, zero
        product = self.op("com.microsoft:MatMulIntegerToFloat", *terms)
        product = self.op("Mul", product, peak)
        return product if bias is None else self.op("Add", product, bias)

    def embedding(self, ids: str, table: Floats) -> str:
        levels, steps = _quantised(table)
        rows = self.op("Cast", self.op("Gather", levels, ids), to=TensorProto.FLOAT)
        return self.op("Mul", rows, self.op("Gather", steps[:, np.newaxis], ids))

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        tensor = numpy_helper.from_array(array, next(self._names))
        if array.nbytes >= _PAGE_BYTES:
            self._weights.write(bytes(-self._weights.tell() % _PAGE_BYTES))
            place = Path(self._weights.name).name, self._weights.tell()
            length = self._weights.write(tensor.raw_data)
            external_data_helper.set_external_data(tensor, *place, length)
            tensor.ClearField("raw_data")
        self.proto.initializer.append(tensor)
        return str(tensor.name)


def _quantised(matrix: Floats) -> tuple[NDArray[np.int8], Floats]:
    steps = np.maximum(np.abs(matrix).max(axis=1), 1e-12) / 127
    return np.rint(matrix / steps[:, np.newaxis]).astype(np.int8), steps
