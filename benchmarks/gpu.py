"""The GPU figures of docs/performance.md, at full model size with random weights.

    python benchmarks/gpu.py PART... --out DIR

Run it where Antiphon and vLLM are installed. All the servers start together and are then loaded
one at a time, so the card must hold them all: docs/performance.md has sets of parts that fit in
141 GB. Each figure is added to DIR/results.jsonl as it comes.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import gpu_conversations
import gpu_equality
from gpu_rig import ROOT, VLLM_ENV, Rig, checkout_env, given_flags, narrow_down, random_weights

from antiphon_server.tools.cli.common import SPEECH_FOLDER


def baseline(rig, args, ours):
    stock = rig.baseline(rig.checkpoint("full"), args.stock_kv_gib)
    yield
    stock.wait()
    yield
    narrow_down(args.stock_streams, lambda streams: rig.load(stock, streams, args.seconds))


def capacity(rig, args, ours):
    yield from (None, None)
    narrow_down(args.streams, lambda streams: rig.load(ours, streams, args.seconds))
    narrow_down(
        args.vad_streams, lambda streams: rig.load(ours, streams, args.seconds, server_vad=True)
    )


def overload(rig, args, ours):
    yield from (None, None)
    # The server has room for levels that it cannot hold. Silent sessions take that room up.
    most = int(ours.metric("antiphon_max_sessions"))
    places = min(most, args.overload_places)
    with ours.silent_sessions(most - places):
        rig.load(ours, places * 3 // 2, args.seconds, places=places)
    rig.record(server=ours.name, refusals=ours.metric("antiphon_refusals_total"))


def graphs(rig, args, ours):
    vllm_args = random_weights(9, compilation_config={"cudagraph_mode": "PIECEWISE"})
    vllm_args |= args.vllm_args
    flags = given_flags(max_sessions=64, workers=args.workers)
    piecewise = rig.antiphon("piecewise", rig.checkpoint("full"), vllm_args, *flags)
    yield
    piecewise.wait()
    yield
    for streams in (1, 4, 64):
        rig.load(piecewise, streams, args.seconds)


def long_stream(rig, args, ours):
    flags = ("--max-model-len", 8192, "--max-sessions", 4)
    vllm_args = random_weights(2) | args.vllm_args
    unbroken = rig.antiphon("unbroken", rig.checkpoint("full"), vllm_args, *flags)
    yield
    unbroken.wait()
    yield
    rig.long_stream(unbroken, 600)


def steps(rig, args, ours):
    command = [sys.executable, ROOT / "benchmarks/gpu_steps.py", rig.checkpoint("full")]
    command += [json.dumps(random_weights(20) | args.vllm_args), "1", "16", "64", "128"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | VLLM_ENV}
    with (
        (rig.out / "steps.log").open("w") as kernels,
        subprocess.Popen(command, stderr=kernels, text=True, **pipes) as profiler,
    ):
        yield
        next(line for line in profiler.stdout if line == "ready\n")
        yield
        for line in profiler.communicate("\n", timeout=60)[0].splitlines():
            if line.startswith("{"):
                rig.record(part="steps", **json.loads(line))


def equality(rig, args, ours):
    with ThreadPoolExecutor() as pool:
        comparing = pool.submit(asyncio.run, gpu_equality.compare_all(rig))
        yield
        comparing.result()
    yield


def compose(rig, args, ours):
    """The two engines of docker/compose.yaml with a 24 GB card's split, both at work at once."""
    command = ["vllm.entrypoints.cli.main", "serve", args.chat_model, "--load-format=dummy"]
    command += ["--host=127.0.0.1", "--max-model-len=8192", "--max-num-seqs=16"]
    command += ["--max-num-batched-tokens=2048", "--kv-cache-memory-bytes=1342177280"]
    command += ["--gpu-memory-utilization=0.1"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    chat = rig.start("compose-chat", command, None)
    listener = rig.antiphon("compose", rig.checkpoint("full"), random_weights(2.25))
    yield
    chat.wait()
    places = int(listener.wait().metric("antiphon_max_sessions"))
    load, figures = rig.begin_load(listener, places, 10)
    body = {"messages": [{"role": "user", "content": "Hello " * 500}], "max_tokens": 64}
    request = urllib.request.Request(
        f"{chat.url}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    replies = 0
    while load.poll() is None:
        replies += bool(json.loads(chat.get(request))["usage"]["completion_tokens"])
    row = figures()
    memory = {f"{server.name}_mib": server.gpu_mib() for server in (chat, listener)}
    rig.record(server="compose", replies=replies, **row, **memory)
    chat.stop()
    listener.stop()
    yield


# Each part is a generator with three phases: start its servers, wait for them, measure.
PARTS = {
    part.__name__: part
    for part in (baseline, capacity, graphs, long_stream, overload, steps, equality, compose)
} | {"conversations": gpu_conversations.conversations}


def parse_args(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--audio", default=SPEECH_FOLDER / "greeting.flac", help="speech to loop")
    parser.add_argument("--out", required=True)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 640, 800, 704, 576, 512])
    parser.add_argument("--vad-streams", type=int, nargs="*", default=[512, 640, 432, 384])
    parser.add_argument("--stock-streams", type=int, nargs="*", default=[1, 8, 12, 16, 4, 6])
    parser.add_argument("--workers", type=int, help="default: the server's own choice")
    parser.add_argument("--places", type=int, help="--max-sessions; likewise")
    parser.add_argument("--overload-places", type=int, default=352)
    parser.add_argument("--kv-gib", type=float, default=104)
    parser.add_argument("--stock-kv-gib", type=float, default=12)
    parser.add_argument("--vllm-args", type=json.loads, default={})
    parser.add_argument("--checkout", default=ROOT, help="of another commit, to serve from")
    parser.add_argument(
        "--chat-model", help="a folder with a chat model's config. `compose` needs it"
    )
    gpu_conversations.add_arguments(parser)
    return parser.parse_args(argv)


def advance(rig, running):
    """One phase of every part. A part that fails is recorded, and the others go on."""
    for name, part in list(running.items()):
        try:
            next(part, None)
        except Exception as error:
            rig.record(part=name, error=str(error)[-1500:] or repr(error))
            del running[name]


def main():
    args = parse_args()
    with Rig(args.out, args.audio) as rig:
        vllm_args = random_weights(args.kv_gib) | args.vllm_args
        flags = given_flags(workers=args.workers, max_sessions=args.places)
        env = checkout_env(args.checkout)
        ours = None
        if set(args.parts) != {"conversations"}:
            ours = rig.antiphon("antiphon", rig.checkpoint("full"), vllm_args, *flags, env=env)
        running = {name: PARTS[name](rig, args, ours) for name in args.parts}
        advance(rig, running)
        if ours:
            ours.wait()
        advance(rig, running)
        rig.warm()
        advance(rig, running)


if __name__ == "__main__":
    main()
