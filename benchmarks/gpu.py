"""The GPU figures of docs/performance.md, from models of full size with random weights.

    python -m benchmarks.gpu PART... --out DIR

Run it where Antiphon and vLLM are installed. All the parts' servers start together and are then
loaded one at a time, so the card must hold them all. `whole_card` leaves no room for another.
Each figure is added to DIR/results.jsonl as it comes.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor

from antiphon_server.setup.gpu import emptiest_gpu
from antiphon_server.setup.memory_plan import plan_with_chat
from antiphon_server.tools.cli.common import SPEECH_FOLDER
from benchmarks import gpu_chat_model
from benchmarks.gpu_load import Loader
from benchmarks.gpu_rig import Rig, random_weights

SMALL_CARD_MIB = 24 * 1024
# A level this small has only about a hundred replies, so its p95 varies from run to run.
DESKTOP_RUNS = 3
STOCK_GRAPH_SIZES = [1, 2, 4, 8, 16, 24, 32, 48, 64]


def start_talking(rig, args, name, voxtral, chat_config, card_mib=None):
    """A chat server, and then Antiphon, which does not start without it. They get compose's split
    for a card of that size. With none, Antiphon sizes itself from what the chat server leaves."""
    plan = plan_with_chat(
        card_mib or (SMALL_CARD_MIB if rig.tiny else emptiest_gpu().memory.total_mib)
    )
    engine_args = random_weights(
        plan.chat_cache_mib,
        max_model_len=8192,
        max_num_seqs=plan.chat_replies,
        max_num_batched_tokens=2048,
        scheduling_policy="priority",
        no_async_scheduling=True,
    )
    model = gpu_chat_model.write(rig.out / name, gpu_chat_model.TINY if rig.tiny else chat_config)
    chat = rig.vllm(f"{name}-chat", model, engine_args | args.chat_args).wait()
    vllm_args = random_weights(plan.voxtral_cache_mib) if card_mib else {"load_format": "dummy"}
    flags = ["--llm-url", f"{chat.url}/v1", "--tts-model", args.tts_model]
    env = {"BENCH_CARD_MIB": str(card_mib or "")}
    server = rig.antiphon(name, rig.checkpoint(voxtral), vllm_args | args.vllm_args, flags, env)
    return Loader(rig, args, server.wait(), chat)


def whole_card(rig, args):
    """Conversations, the agent load and listening streams, on a server with no tuning flags."""
    loader = start_talking(rig, args, "whole_card", "full", gpu_chat_model.QWEN3_4B)
    yield
    loader.warm_up("conversations")
    loader.find_capacity("conversations", args.calls)
    loader.find_capacity("agent", args.agent_calls)
    loader.find_capacity("streams", args.streams)


def desktop(rig, args):
    """Compose's split for 24 GB, with models that cost an H200 what the real ones cost a 4090."""
    loader = start_talking(rig, args, "desktop", "desktop", gpu_chat_model.DESKTOP, SMALL_CARD_MIB)
    yield
    loader.warm_up("conversations")
    loader.find_capacity("conversations", args.desktop_calls, DESKTOP_RUNS)


def memory(rig, args):
    """The same split and the first of those loads, with models of the real size."""
    loader = start_talking(rig, args, "memory", "full", gpu_chat_model.QWEN3_4B, SMALL_CARD_MIB)
    yield
    loader.find_capacity("conversations", args.desktop_calls[:1])


def stock(rig, args):
    """Listening streams on vLLM's own server, at its best: full graphs, and no hashing of audio."""
    engine_args = random_weights(
        6144,
        dtype="bfloat16",
        max_model_len=2048,
        max_num_seqs=64,
        max_num_batched_tokens=2048,
        compilation_config={"cudagraph_capture_sizes": STOCK_GRAPH_SIZES},
    )
    server = rig.stock("stock", rig.checkpoint("full"), engine_args | args.vllm_args)
    loader = Loader(rig, args, server.wait())
    yield
    loader.warm_up("streams")
    loader.find_capacity("streams", args.stock_streams)


# Each part is a generator, which yields once its servers are ready, and then measures.
PARTS = {part.__name__: part for part in (whole_card, desktop, memory, stock)}


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="+", choices=PARTS)
    add("--out", required=True)
    add("--audio", default=SPEECH_FOLDER / "greeting.flac", help="speech that streams loop")
    add("--sentences", nargs="+", default=[], help="for conversations, files of one sentence each")
    add("--seconds", type=float, default=24, help="of a level (an agent level is 15/8 as long)")
    add("--calls", type=int, nargs="*", default=[400, 480, 320, 256])
    add("--agent-calls", type=int, nargs="*", default=[320, 400, 256])
    add("--desktop-calls", type=int, nargs="+", default=[48, 40, 32, 16])
    add("--streams", type=int, nargs="*", default=[800, 640])
    add("--stock-streams", type=int, nargs="*", default=[12, 16, 24, 8, 4, 1])
    add("--tts-model", default="kokoro", help="or kokoro:FOLDER, on a machine that is offline")
    add("--vllm-args", type=json.loads, default={}, help="more arguments for Voxtral's engine")
    add("--chat-args", type=json.loads, default={}, help="more arguments for the chat engine")
    add("--tiny", action="store_true", help="tiny models, to try the benchmark on a CPU")
    return parser.parse_args()


def main():
    args = parse_args()
    with Rig(args.out, tiny=args.tiny) as rig, ThreadPoolExecutor() as pool:

        def advance(name, part):
            """A part that fails is recorded, and the others go on."""
            try:
                next(part, None)
            except Exception as error:
                rig.record(part=name, error=str(error)[-3000:] or repr(error))

        parts = [PARTS[name](rig, args) for name in args.parts]
        list(pool.map(advance, args.parts, parts))
        list(map(advance, args.parts, parts))


if __name__ == "__main__":
    main()
