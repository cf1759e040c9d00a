"""The decode path's tokens against stock vLLM's on a GPU, with the tests' random weights.

python -m benchmarks.gpu_equality --out DIR
"""

import argparse
import asyncio
import os
from difflib import SequenceMatcher

import numpy as np

from antiphon_engine.audio.files import read_audio
from antiphon_engine.contract.engine import Turn
from antiphon_engine.contract.parts import Progress
from antiphon_engine.host.supervisor import ModelHosts
from antiphon_engine.voxtral.built_in import BuiltInVoxtral
from antiphon_engine.voxtral.messages import VoxtralOptions
from antiphon_engine.voxtral.served import ServedVoxtral
from benchmarks.gpu_rig import ROOT, VLLM_ENV, Rig

# Exact equality needs float32: in bfloat16 a near tie between two tokens falls either way.
PRECISIONS = {
    "float32": {"attention_backend": "TRITON_ATTN"},
    "bfloat16": {},
}
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}
MAX_MODEL_LEN = 512
TIMEOUT_S = 280
HINT_SAMPLES = 2560


async def words(recogniser, pcm, pause_every=None):
    """With `pause_every`, each chunk ends in a trial flush and a flush, which are taken back."""
    async with asyncio.timeout(120), recogniser.open_segment(Turn("bench")) as segment:
        text = ""
        for start in range(0, len(pcm), pause_every or len(pcm)):
            chunk = pcm[start : start + (pause_every or len(pcm))]
            if pause_every:
                segment.feed(chunk[:-HINT_SAMPLES])
                segment.expect_pause()
                chunk = chunk[-HINT_SAMPLES:]
            segment.feed(chunk)
            if pause_every:
                segment.pause()
                while isinstance(output := await anext(segment), Progress):
                    text += output.text
        segment.end()
        return (text + "".join([output.text async for output in segment])).split()


async def compare(rig, model, pcm, dtype, more_args):
    shared = {"dtype": dtype, "kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.02}
    shared |= more_args
    limits = {"max_model_len": MAX_MODEL_LEN, "max_num_seqs": 4, "enforce_eager": True}
    stock = rig.stock(f"stock-{dtype}", model, shared | limits)
    ours = BuiltInVoxtral(VoxtralOptions(str(model), MAX_MODEL_LEN, 4, shared), ModelHosts())
    theirs = ServedVoxtral(stock.url, None, None, None)
    try:
        await ours.start()
        await asyncio.to_thread(stock.wait)
        await theirs.start()
        expected = await words(theirs, pcm)
        runs = {"plain": words(ours, pcm), "paused": words(ours, pcm, pause_every=30001)}
        runs["other_audio"] = words(ours, pcm[::-1].copy())
        agreement = {
            name: round(SequenceMatcher(None, expected, got, autojunk=False).ratio(), 3)
            for name, got in zip(runs, await asyncio.gather(*runs.values()), strict=True)
        }
        rig.record(part="equality", dtype=dtype, words=len(expected), **agreement)
    finally:
        await ours.aclose()
        await theirs.aclose()
        stock.stop()


async def compare_all(rig):
    os.environ.update(VLLM_ENV | NO_TF32)
    model = rig.checkpoint("tiny")
    pcm = np.resize(read_audio(ROOT / "fixtures/long.wav"), 20 * 16_000)
    comparisons = [
        asyncio.wait_for(compare(rig, model, pcm, dtype, more), TIMEOUT_S)
        for dtype, more in PRECISIONS.items()
    ]
    for dtype, outcome in zip(
        PRECISIONS, await asyncio.gather(*comparisons, return_exceptions=True), strict=True
    ):
        if outcome:
            rig.record(part="equality", dtype=dtype, error=repr(outcome))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True)
    with Rig(parser.parse_args().out) as rig:
        asyncio.run(compare_all(rig))
