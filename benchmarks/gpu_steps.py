"""Where a model step's time goes, with no server: `gpu_steps.py CHECKPOINT VLLM_ARGS BATCH...`.

It loads the engine, waits for a line or the end of standard input, and prints one line of JSON
for each batch size: the step's wall time, host time by phase, and GPU time by kind of kernel.
"""

import gc
import json
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from antiphon_engine.audio.framing import TOKEN_SAMPLES
from antiphon_engine.host.messages import HostKind
from antiphon_engine.voxtral.decode.environment import prepare
from antiphon_engine.voxtral.messages import VoxtralKind, VoxtralOptions

AGE_STEPS, TIMED_STEPS, PROFILED_STEPS = 40, 40, 10
KINDS = {
    "attention": ("flash", "attn", "attention", "reduce_segments", "reshape_and_cache"),
    "matmul": ("gemm", "gemv", "nvjet", "cutlass", "splitk"),
}


def kind_of(kernel):
    name = kernel.lower()
    return next((kind for kind, marks in KINDS.items() if any(m in name for m in marks)), "other")


def run(decoder, steps):
    for _ in range(steps):
        decoder.step()
        decoder.report(0)


@contextmanager
def phase_seconds(decoder):
    """What is left of a step is the wait for the GPU. CPU time would count it, as CUDA spins."""
    scheduler, executor = decoder.engine.scheduler, decoder.engine.model_executor
    phases = {
        "schedule": [(scheduler, "schedule")],
        "launch": [(executor, "execute_model"), (executor, "sample_tokens")],
        "collect": [(scheduler, "update_from_output"), (decoder, "report")],
    }
    spent_s = Counter()

    def timed(phase, method):
        def call(*args, **kwargs):
            started = time.perf_counter()
            result = method(*args, **kwargs)
            spent_s[phase] += time.perf_counter() - started
            return result

        return call

    with ExitStack() as patches:
        for phase, methods in phases.items():
            for owner, name in methods:
                wrapper = timed(phase, getattr(owner, name))
                patches.enter_context(mock.patch.object(owner, name, wrapper))
        yield spent_s


def measure(decoder, batch):
    from torch.autograd import DeviceType
    from torch.profiler import profile

    for stream_id in range(batch):
        decoder.apply(VoxtralKind.AUDIO, stream_id, bytes(2 * TOKEN_SAMPLES * 120))
    run(decoder, AGE_STEPS)
    with phase_seconds(decoder) as host_s:
        started = time.perf_counter()
        run(decoder, TIMED_STEPS)
        step_ms = (time.perf_counter() - started) / TIMED_STEPS * 1000
    with profile() as trace:
        run(decoder, PROFILED_STEPS)
    for stream_id in range(batch):
        decoder.apply(HostKind.CLOSE, stream_id)
    while decoder.busy:
        decoder.step()

    kernels = [e for e in trace.key_averages() if e.device_type == DeviceType.CUDA]
    gpu_ms = Counter()
    for kernel in sorted(kernels, key=lambda kernel: -kernel.device_time_total):
        kernel_ms = kernel.device_time_total / PROFILED_STEPS / 1000
        gpu_ms[kind_of(kernel.key)] += kernel_ms
        calls = kernel.count / PROFILED_STEPS
        print(f"{batch} {kernel_ms:.3f} ms {calls:.0f}x {kernel.key[:110]}", file=sys.stderr)
    return {
        "batch": batch,
        "step_ms": round(step_ms, 2),
        "host_ms": {phase: round(s / TIMED_STEPS * 1000, 2) for phase, s in host_s.items()},
        "kernels": sum(kernel.count for kernel in kernels) // PROFILED_STEPS,
        "gpu_ms": {kind: round(ms, 2) for kind, ms in gpu_ms.items()},
    }


def main(folder, vllm_args, *batches):
    results, sys.stdout = sys.stdout, sys.stderr
    prepare()
    from antiphon_engine.voxtral.decode.boot import boot

    sizes = [int(batch) for batch in batches]
    decoder = boot(VoxtralOptions(folder, 1024, max(sizes), json.loads(vllm_args)), Path(folder))
    gc.freeze()  # As the host does.
    print("ready", file=results, flush=True)
    sys.stdin.readline()
    for batch in sizes:
        print(json.dumps(measure(decoder, batch)), file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
