"""Reads the weights out of Kokoro's ONNX file."""

from pathlib import Path

import onnx
import torch

_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


class Weights:
    """The export lost many tensors' names, so they are found by the node that uses them."""

    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        """Of activations, and of the weights that multiply them."""
        graph = onnx.load(path).graph
        self._tensors = {t.name: t for t in graph.initializer if t.data_type in _FLOAT_TYPES}
        self._inputs = {node.name: node.input for node in graph.node}

    def named(self, name: str) -> torch.Tensor:
        """In float32, on the device."""
        values = onnx.numpy_helper.to_array(self._tensors[name])
        return torch.from_numpy(values.copy()).to(self.device).float()

    def of(self, node: str) -> list[torch.Tensor]:
        """The constants among a node's inputs, in order."""
        return [self.named(name) for name in self._inputs[node] if name in self._tensors]

    def has(self, node: str) -> bool:
        return node in self._inputs
