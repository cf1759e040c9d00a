"""The entry point of compose's two GPU containers.

`python -m antiphon_server.setup.split_gpu COMMAND...` runs `vllm serve` or `antiphon` with its
part of the memory plan.
"""

import json
import os
import sys
from collections.abc import Mapping, Sequence

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral.gpu_memory import cache_mib_within
from antiphon_server.setup.flags import parse_config
from antiphon_server.setup.gpu import Gpu, card_fault, emptiest_gpu
from antiphon_server.setup.memory_plan import MemoryPlan, plan_for_server, plan_with_chat
from antiphon_server.setup.sizing import CACHE_ARG, NO_MEMORY_CHECK, SHARE_ARG, voxtral_weights_mib

CHAT_MODEL = "Qwen/Qwen3-4B-Instruct-2507-FP8"
# The plan has left a margin already, so only a card that is nearly full lowers the cache.
_SPARE_MIB = 256


def with_share(command: Sequence[str]) -> tuple[list[str], Mapping[str, str]]:
    """The command to run, and the variables to add for it. Raises `StartupError`."""
    try:
        gpu = emptiest_gpu()
    except LookupError as cause:
        raise StartupError(
            f"The container sees no GPU ({cause}). Check the NVIDIA Container Toolkit and GPU_ID."
        ) from None
    if fault := card_fault(gpu):
        raise StartupError(fault)
    plan = plan_with_chat(gpu.memory.total_mib if gpu.memory else 0)
    if command[0] != "vllm":
        return list(command), {"ANTIPHON_VLLM_ARGS": json.dumps(_voxtral_args(gpu, plan))}
    cache_bytes = _number("CHAT_KV_BYTES")
    is_planned = CHAT_MODEL in command and not cache_bytes
    if is_planned and gpu.memory and gpu.memory.total_mib < plan.total_mib:
        raise StartupError(
            f"The three models take {plan.total_mib / 1024:.1f} GiB, and the {gpu.name} has "
            f"{gpu.memory.total_mib / 1024:.1f}. Set a smaller CHAT_MODEL in docker/.env."
        )
    flags = [
        f"--gpu-memory-utilization={NO_MEMORY_CHECK}",
        f"--max-num-seqs={_number('CHAT_MAX_NUM_SEQS') or plan.chat_replies}",
        f"--kv-cache-memory-bytes={cache_bytes or plan.chat_cache_mib << 20}",
    ]
    return [*command, *flags], {}


def _voxtral_args(gpu: Gpu, plan: MemoryPlan) -> dict[str, object]:
    """The operator's engine arguments, with the plan's cache unless they limit the memory."""
    config = parse_config([])
    given, weights_mib = dict(config.vllm_args), voxtral_weights_mib(config)
    if given.get(CACHE_ARG) or given.get(SHARE_ARG):
        return given
    cache_mib = cache_mib_within(plan.voxtral_mib, weights_mib)
    if gpu.memory:
        # A larger chat model, or a desktop, has taken more than the plan allows for.
        left = plan_for_server(gpu.memory, weights_mib=weights_mib, spare_mib=_SPARE_MIB)
        cache_mib = min(cache_mib, left.voxtral_cache_mib)
    cache_bytes = _number("VOXTRAL_KV_BYTES") or cache_mib << 20
    return given | {CACHE_ARG: cache_bytes, SHARE_ARG: NO_MEMORY_CHECK}


def _number(variable: str) -> int | None:
    text = os.getenv(variable, "").strip()
    if text and not text.isdecimal():
        raise StartupError(f"{variable} must be a whole number, not {text!r}. Mend docker/.env.")
    return int(text) if text else None


if __name__ == "__main__":
    try:
        arguments, variables = with_share(sys.argv[1:])
    except StartupError as error:
        sys.exit(str(error))
    os.execvpe(arguments[0], arguments, {**os.environ, **variables})
