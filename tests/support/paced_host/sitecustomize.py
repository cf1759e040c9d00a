"""On PYTHONPATH, gives Voxtral's host process a stand-in for the model, so that everything round
it runs as it does on a GPU. Each token is a checksum of the audio that it hears.

`--vllm-args` takes `step_ms`, `step_ms_per_stream`, `slots`, `sessions` and `blocks`.
"""

import os
import sys
import time
import zlib
from types import SimpleNamespace

PIECES = [f" w{number}".encode() for number in range(4096)]
PAD = len(PIECES)


class PacedRunner:
    def __init__(self, step_ms=0, step_ms_per_stream=0):
        self._step_ms, self._step_ms_per_stream = step_ms, step_ms_per_stream

    def start(self, planned):
        took_ms = self._step_ms + self._step_ms_per_stream * len(planned.decode)
        self._done_s = time.monotonic() + took_ms / 1000
        self._tokens = [
            zlib.crc32(stream.audio.window(position)) % len(PIECES)
            for stream, start, rows in planned.decode
            for position in range(start, start + rows)
        ]

    def outputs(self):
        return self._tokens if time.monotonic() >= self._done_s else None


def boot(settings, folder):
    options, length = dict(settings.vllm_args), settings.max_model_len
    sessions = settings.max_sessions or options.pop("sessions", 512)
    slots = options.pop("slots", 2 * sessions)
    # A stream takes one block, and the leading silence and block 0 one each.
    pool = BlockPool([CacheGroup(length, length)], options.pop("blocks", 9999), slots + 1, length)
    prompt = [PAD] * VOXTRAL_DEFAULT_FRAMING.prompt_tokens
    capacity = dict.fromkeys(("max_conversations", "max_streams", "kv_streams"), sessions)
    return Decoder(
        Scheduler(pool, prompt, VOXTRAL_DEFAULT_FRAMING, slots + CHEAP_ROWS),
        PacedRunner(**options),
        Vocabulary(prompt, [*PIECES, b""], -1, PAD),
        capacity | {"slots": slots, "delay_ms": 480},
    )


if cores := os.getenv("PACED_CORES"):
    os.sched_getaffinity = lambda _: set(range(int(cores)))
if "antiphon_engine.voxtral.decode" in sys.orig_argv:
    from antiphon_engine.audio.framing import VOXTRAL_DEFAULT_FRAMING
    from antiphon_engine.voxtral import TESTED_VLLM_VERSIONS, decode
    from antiphon_engine.voxtral.decode import environment
    from antiphon_engine.voxtral.decode.blocks import BlockPool, CacheGroup
    from antiphon_engine.voxtral.decode.decoder import Decoder, Vocabulary
    from antiphon_engine.voxtral.decode.scheduler import CHEAP_ROWS, Scheduler

    environment.require_device = lambda: None
    decode.checkpoint = SimpleNamespace(locate=lambda *_, **__: None)
    sys.modules["vllm"] = SimpleNamespace(__version__=TESTED_VLLM_VERSIONS[0])
    sys.modules["antiphon_engine.voxtral.decode.boot"] = SimpleNamespace(boot=boot)
