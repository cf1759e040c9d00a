"""A live caller's wait for a transcript, alone and beside three uploads, on the local engine.

    python -m benchmarks.beside_uploads [--rounds 3] [flags of antiphon serve]

The caller speaks in real time. Each round says the same questions alone, and then
while three long files are being transcribed. It fails if the median wait from the end of speech
grows by more than half. Use a quiet machine.
"""

import argparse
import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from statistics import median

import httpx
import numpy as np

from antiphon_engine.audio.pcm import to_wav
from benchmarks.voice_to_voice import QUESTIONS, SILENCE, speech
from tests.support.librispeech import RATE_HZ, TRANSCRIBER, say_live
from tests.support.server import COMPLETED, Server, fixture, server_process

UPLOADS = 3
ALLOWED_RATIO = 1.5
# The silence that server_vad waits for hides most of the work, and a commit hides none.
TURNS = {"server_vad": {"type": "server_vad"}, "manual": None}


async def waits_s(server: Server, detection: dict[str, str] | None) -> list[float]:
    """For each question, the wait from the end of speech to its transcript."""
    waits = []
    async with server.connect(intent="transcription", turn_detection=detection) as caller:
        for name in QUESTIONS:
            await say_live(caller, speech(name))
            spoken_at = time.perf_counter()
            ending = asyncio.create_task(
                say_live(caller, SILENCE) if detection else caller.send("input_audio_buffer.commit")
            )
            await caller.until(COMPLETED)
            waits.append(time.perf_counter() - spoken_at)
            ending.cancel()
    return waits


@contextlib.asynccontextmanager
async def uploading(server: Server, data: bytes) -> AsyncIterator[list[int]]:
    """Keeps the uploads going, from the first text on. Counts the pieces of text of each."""
    pieces, began = [0] * UPLOADS, asyncio.Event()

    async def upload(index: int) -> None:
        url, form = f"{server.url}/v1/audio/transcriptions", {"stream": "true"}
        while True:
            async with http.stream("POST", url, files={"file": data}, data=form) as answer:
                async for line in answer.raise_for_status().aiter_lines():
                    if '"type":"error"' in line:
                        raise RuntimeError(line)
                    pieces[index] += "transcript.text.delta" in line
                    began.set()

    async with (
        httpx.AsyncClient(timeout=600, trust_env=False) as http,
        asyncio.TaskGroup() as tasks,
    ):
        running = [tasks.create_task(upload(index)) for index in range(UPLOADS)]
        await began.wait()
        yield pieces
        for task in running:
            task.cancel()


async def main(server: Server, rounds: int) -> None:
    data = to_wav(np.tile(fixture("long.wav"), 12), RATE_HZ)
    alone, beside = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for name, detection in TURNS.items():
            alone[name] += await waits_s(server, detection)
        async with uploading(server, data) as pieces:
            for name, detection in TURNS.items():
                beside[name] += await waits_s(server, detection)
        print(f"Pieces of text that the uploads got meanwhile: {pieces}")
        # A pass that has begun runs to its end, and must not slow the next round's baseline.
        await asyncio.sleep(3)
    ratios = {name: median(beside[name]) / median(alone[name]) for name in TURNS}
    for name, ratio in ratios.items():
        waits = f"{median(alone[name]):.3f} s alone, {median(beside[name]):.3f} s beside uploads"
        print(f"{name}: median {waits}, a ratio of {ratio:.2f}; worst {max(beside[name]):.3f} s")
    if max(ratios.values()) > ALLOWED_RATIO:
        raise SystemExit(f"That is over {ALLOWED_RATIO}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    with server_process(*TRANSCRIBER, *flags) as running_server:
        asyncio.run(main(running_server, args.rounds))
