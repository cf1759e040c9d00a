"""On PYTHONPATH, gives Voxtral's host process a stand-in for vLLM, so that everything round the
model runs as it does on a GPU. Each token is a checksum of the audio that it hears.

`--vllm-args` takes `step_ms`, `step_ms_per_stream`, `slots`, `sessions` and `kv_usage`.
"""

import os
import sys
import time
import zlib
from types import SimpleNamespace

PIECES = [f" w{number}".encode() for number in range(4096)]


class Request:
    def __init__(self, request_id, prompt, audio):
        self.request_id, self.all_token_ids, self.audio = request_id, list(prompt), audio


class PacedEngine:
    batch_queue = None
    preemptions = 0

    def __init__(self, max_model_len, step_ms=0, step_ms_per_stream=0, kv_usage=0):
        self.scheduler = self
        self.max_model_len, self.kv_usage = max_model_len, kv_usage
        self._step_ms, self._step_ms_per_stream = step_ms, step_ms_per_stream
        self._runnable = set()

    def open_silence(self, prompt, framing):
        pass

    def open(self, request_id, prompt, audio):
        request = Request(request_id, prompt, audio)
        self.gate(request)
        return request

    def close(self, request):
        self._runnable.discard(request)

    def gate(self, request):
        if len(request.all_token_ids) <= request.audio.ready_tokens:
            self._runnable.add(request)
        else:
            self._runnable.discard(request)

    def rewind(self, request, position):
        del request.all_token_ids[
            max(position + 1, framing.VOXTRAL_DEFAULT_FRAMING.prompt_tokens) :
        ]

    def sound_tokens(self, request):
        return len(request.all_token_ids)

    def has_requests(self):
        return bool(self._runnable)

    def step_fn(self):
        batch = list(self._runnable)
        time.sleep((self._step_ms + self._step_ms_per_stream * len(batch)) / 1000)
        for request in batch:
            heard = request.audio.window(len(request.all_token_ids) - 1)
            request.all_token_ids.append(zlib.crc32(heard) % len(PIECES))
            self.gate(request)
        return {0: SimpleNamespace(outputs=batch)}, True


def boot(settings, folder):
    options = dict(settings.vllm_args)
    sessions = settings.max_sessions or options.pop("sessions", 512)
    slots = options.pop("slots", 2 * sessions)
    engine = PacedEngine(settings.max_model_len, **options)
    capacity = dict.fromkeys(("max_conversations", "max_streams", "kv_streams"), sessions)
    capacity |= {"slots": slots, "delay_ms": 480}
    return Decoder(
        engine,
        Vocabulary([0] * framing.VOXTRAL_DEFAULT_FRAMING.prompt_tokens, PIECES, -1),
        capacity,
    )


if cores := os.getenv("PACED_CORES"):
    os.sched_getaffinity = lambda _: set(range(int(cores)))
if "antiphon_engine.voxtral.decode" in sys.orig_argv:
    from antiphon_engine.audio import framing
    from antiphon_engine.voxtral import TESTED_VLLM_VERSIONS, decode
    from antiphon_engine.voxtral.decode.decoder import Decoder, Vocabulary

    decode.checkpoint = SimpleNamespace(locate=lambda *_, **__: None)
    sys.modules["vllm"] = SimpleNamespace(__version__=TESTED_VLLM_VERSIONS[0])
    sys.modules["antiphon_engine.voxtral.decode.boot"] = SimpleNamespace(boot=boot)
