"""Steps of the language model, and what it keeps of the tokens that it has read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from antiphon_engine.onnx_kit.network import Network
from antiphon_engine.onnx_kit.threads import threads_per_call
from antiphon_engine.onnx_kit.weights import Floats

# Room is added in steps, so that a short conversation takes little memory.
_SPARE_TOKENS = 128


@dataclass(slots=True)
class State:
    ids: list[int]
    keys_and_values: Floats
    """Shaped (2 * layers, 1, heads, room in tokens, head width)."""

    def prefix(self, tokens: int, room_tokens: int = 0) -> "State":
        """A copy of the start."""
        *outer, _, width = self.keys_and_values.shape
        copy = np.empty((*outer, max(tokens, room_tokens), width), np.float32)
        copy[..., :tokens, :] = self.keys_and_values[..., :tokens, :]
        return State(self.ids[:tokens], copy)


class Llama:
    """A Llama network, in onnxruntime. Thread-safe, and every call blocks."""

    def __init__(self, network: Path, settings: Any) -> None:
        self._session = Network(network, threads_per_call()).session
        shape = 2 * settings["layers"], 1, settings["kv_heads"], 0, settings["head_width"]
        self.empty = State([], np.zeros(shape, np.float32))

    def resumed(self, state: State, tokens: int, prompt_tokens: int) -> State:
        """A state of one's own that has read the first `tokens`, with room for a prompt."""
        return state.prefix(tokens, prompt_tokens + _SPARE_TOKENS)

    def read(self, state: State, ids: Sequence[int]) -> Floats:
        """Add to the state, and give the logits of the next token."""
        length = len(state.ids) + len(ids)
        if length > state.keys_and_values.shape[-2]:
            state.keys_and_values = self.resumed(state, len(state.ids), length).keys_and_values
        binding = self._session.io_binding()
        inputs = {"ids": np.array([ids], np.int64), "last": np.array([length - 1], np.int32)}
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("logits")
        for number, part in enumerate(state.keys_and_values):
            memory = "cpu", 0, np.float32, part.shape, part.ctypes.data
            binding.bind_input(f"past.{number}", *memory)
            binding.bind_output(f"present.{number}", *memory)
        self._session.run_with_iobinding(binding)
        state.ids += ids
        logits: Floats = binding.get_outputs()[0].numpy()[0].copy()
        return logits
