"""How long a flush takes, with no server: `python -m benchmarks.gpu_flush --out DIR [--desktop]`.

Some streams all flush at once, after the same sentence. They do so in single steps, with every
guess wrong, and with the real model's rhythm.
"""

import argparse
import gc
import io
import json
import math
import statistics
import time
from pathlib import Path

from antiphon_engine.audio.files import read_audio
from antiphon_engine.host.messages import HostKind
from antiphon_engine.voxtral.decode.environment import prepare
from antiphon_engine.voxtral.messages import VoxtralKind, VoxtralOptions
from antiphon_server.tools.bench.conversation_caller import as_sentence
from antiphon_server.tools.cli.common import SPEECH_FOLDER
from benchmarks.gpu_rhythm import Rhythm
from benchmarks.gpu_rig import Rig, random_weights

REPEATS = 5


class NoPads:
    """A `PassRunner` round another, which makes every guess wrong."""

    def __init__(self, runner, pad):
        self.start, self._runner, self._pad = runner.start, runner, pad

    def outputs(self):
        tokens = self._runner.outputs()
        return tokens and [token + (token == self._pad) for token in tokens]


def run(decoder, news=None):
    """Until there is nothing to do, waiting as the host does. Returns the passes."""
    passes = 0
    while (wait_s := decoder.wait_s(time.monotonic())) < math.inf:
        time.sleep(max(0, wait_s))
        passes += decoder.step(time.monotonic()) is not None
        messages = decoder.report(time.monotonic())
        if news is not None:
            news += messages
    return passes


def time_flush(decoder, streams, speech, span_tokens):
    for stream_id in range(streams):
        decoder.apply(VoxtralKind.AUDIO, stream_id, speech)
    run(decoder)
    usual_tokens, decoder.scheduler.span_tokens = decoder.scheduler.span_tokens, span_tokens
    began_s = time.perf_counter()
    for stream_id in range(streams):
        decoder.apply(VoxtralKind.END, stream_id)
    passes = run(decoder)
    took_ms = 1000 * (time.perf_counter() - began_s)
    decoder.scheduler.span_tokens = usual_tokens
    for stream_id in range(streams):
        decoder.apply(HostKind.CLOSE, stream_id)
    return took_ms, passes


def measure(decoder, streams, speech):
    model, span_tokens = decoder.runner, decoder.scheduler.span_tokens
    rhythm = Rhythm(model, decoder.vocabulary, io.StringIO())
    ways = {
        "single_steps": (model, 1),
        "all_wrong": (NoPads(model, decoder.vocabulary.pad_token), span_tokens),
        "rhythm": (rhythm, span_tokens),
    }
    figures = {}
    for name, (decoder.runner, tokens) in ways.items():
        runs = [time_flush(decoder, streams, speech, tokens) for _ in range(REPEATS)]
        took_ms, passes = map(statistics.median, zip(*runs, strict=True))
        figures[name] = {"ms": round(took_ms, 1), "passes": passes}
    decoder.runner = model
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True)
    parser.add_argument("--desktop", action="store_true", help="emulate an RTX 4090 on an H200")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try it on a CPU")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 48])
    parser.add_argument("--vllm-args", type=json.loads, default={})
    args = parser.parse_args()
    prepare()
    from antiphon_engine.voxtral.decode.boot import boot

    speech = as_sentence(read_audio(SPEECH_FOLDER / "story.flac"))
    with Rig(args.out, tiny=args.tiny) as rig:
        folder = rig.checkpoint("desktop" if args.desktop else "full")
        vllm_args = random_weights(256 if args.tiny else 6144) | args.vllm_args
        decoder = boot(
            VoxtralOptions(str(folder), 1024, max(args.streams), vllm_args), Path(folder)
        )
        gc.freeze()  # As the host does.
        for streams in args.streams:
            figures = measure(decoder, streams, speech)
            rig.record(part="flush", desktop=args.desktop, streams=streams, **figures)


if __name__ == "__main__":
    main()
