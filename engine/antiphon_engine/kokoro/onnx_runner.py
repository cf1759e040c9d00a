"""Runs Kokoro on a CPU, with no need of torch."""

from pathlib import Path

import numpy as np
import onnxruntime

from antiphon_engine.kokoro.phrase import CPU_MAX_PHONEMES, CPU_STRAINED_S, Phrase, Wave
from antiphon_engine.onnx_kit.threads import usable_cores

_MAX_THREADS = 8


class OnnxRunner:
    """A `PhraseRunner` that is its own only `Lane`."""

    name = "onnxruntime on the CPU"
    max_phonemes = CPU_MAX_PHONEMES
    strained_s = CPU_STRAINED_S

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(1, min(_MAX_THREADS, usable_cores() // 2))
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # An arena would keep the memory of the longest phrase for ever.
        options.enable_cpu_mem_arena = False
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.lanes = [self]

    def start(self, phrase: Phrase) -> None:
        self._wave: Wave = self._session.run(None, inputs_of(phrase))[0][0]

    def wave(self) -> Wave:
        return self._wave


def inputs_of(phrase: Phrase) -> dict[str, object]:
    return {
        "input_ids": np.array([phrase.ids], np.int64),
        "style": phrase.style[None],
        "speed": np.array([phrase.speed], np.float32),
    }
