"""Kokoro's process."""

from importlib.util import find_spec
from pathlib import Path

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.process import HostedModel, capture_stderr, serve
from antiphon_engine.kokoro.files import Files
from antiphon_engine.kokoro.messages import KokoroOptions, Runtime
from antiphon_engine.kokoro.phrase import PhraseRunner
from antiphon_engine.kokoro.phrase_queue import PhraseQueue


def _load(options: KokoroOptions) -> HostedModel:
    files = Files.fetch(options["model"])
    capture_stderr()
    return PhraseQueue(files, _runner(files.network, options["runtime"]))


def _runner(network: Path, runtime: Runtime) -> PhraseRunner:
    if runtime == "torch" and not find_spec("torch"):
        raise StartupError("--tts-runtime torch needs torch. Install it, or antiphon[gpu].")
    if runtime != "onnxruntime" and find_spec("torch"):
        import torch

        from antiphon_engine.kokoro.network.runner import TorchRunner

        if runtime == "torch" or torch.cuda.is_available():
            return TorchRunner.for_this_machine(network)
    from antiphon_engine.kokoro.onnx_runner import OnnxRunner

    return OnnxRunner(network)


def _explain(error: Exception) -> str:
    cause = " ".join(str(error).split())[:200]
    if "out of memory" in cause:
        return (
            "Too little GPU memory for Kokoro. Stop other programs on the GPU, or speak on the "
            "CPU with --tts-runtime onnxruntime."
        )
    return (
        f"Kokoro failed to start ({type(error).__name__}: {cause}). Check that onnx/model.onnx "
        "is whole, and see its log with --log-level debug."
    )


if __name__ == "__main__":
    serve(_load, _explain)
