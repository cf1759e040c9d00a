"""Runs a converted network on onnxruntime."""

from pathlib import Path
from typing import Any

import onnxruntime

from antiphon_engine.onnx_kit.threads import Abandoned, CancelToken, background_threads

_ONLY_FATAL_LOGS = 4


class Network:
    """An ONNX model, loaded in onnxruntime.

    Thread-safe, and every call blocks. Calls that run at once share its threads.
    """

    def __init__(self, path: Path, threads: int, niceness: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _ONLY_FATAL_LOGS
        # Shapes differ from call to call, so a plan for each would only pile up.
        options.enable_mem_pattern = False
        # Threads that spin make a step twice as slow as soon as other work wants a core.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without VNNI, the usual 8-bit product overflows. This picks one that is exact there too.
        options.add_session_config_entry("session.x64quantprecision", "1")
        self._background = background_threads(niceness) if niceness else None
        self.session = self._call(
            onnxruntime.InferenceSession, path, options, ["CPUExecutionProvider"]
        )

    def run(self, outputs: list[str], inputs: dict[str, Any], unwanted: CancelToken) -> list[Any]:
        try:
            return list(self._call(self.session.run, outputs, inputs, unwanted.run_options))
        except Exception as error:
            raise Abandoned if unwanted.is_set() else error from None

    def _call(self, work: Any, *arguments: Any) -> Any:
        if self._background:
            return self._background.submit(work, *arguments).result()
        return work(*arguments)
