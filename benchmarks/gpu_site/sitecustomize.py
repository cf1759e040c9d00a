"""On PYTHONPATH, changes the model processes of a server that benchmarks/gpu.py has started."""

import os
import sys

if "antiphon_engine.voxtral.decode" in sys.orig_argv:
    from antiphon_engine.voxtral.decode import decoder
    from benchmarks.gpu_rhythm import Rhythm

    class RhythmicDecoder(decoder.Decoder):
        def __init__(self, scheduler, runner, vocabulary, capacity):
            log = open(os.environ["BENCH_FLUSH_LOG"], "a")  # noqa: SIM115 (for the process's life)
            super().__init__(scheduler, Rhythm(runner, vocabulary, log), vocabulary, capacity)

    decoder.Decoder = RhythmicDecoder
elif "antiphon_engine.kokoro" in sys.orig_argv and (card_mib := os.getenv("BENCH_CARD_MIB")):
    from antiphon_engine.kokoro import gpu_memory

    lanes = gpu_memory.lanes_on(int(card_mib))
    gpu_memory.lanes_on = lambda _: lanes
