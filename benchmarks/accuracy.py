"""Word error rate of the local recogniser, through the socket.

    python -m benchmarks.accuracy CLIPS [--live] [flags of antiphon serve]

CLIPS is a folder with a manifest.tsv whose columns are `file` and `reference`.
"""

import argparse
import asyncio
import csv
import re
from pathlib import Path

import jiwer
import numpy as np

from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import Pcm, join
from tests.support.server import COMPLETED, Caller, Server, server_process

RATE_HZ = 24_000
CHUNK_S = 0.08
LONG_TURN_S = 120
SMALL_MODEL_LEN = 256
TRANSCRIBER = ("--engine", "local", "--transcribe-only")


def word_error_rate(references: list[str], transcripts: list[str]) -> float:
    """Case and punctuation aside, any difference is an error: "10" for "ten" is one."""

    def words(texts: list[str]) -> list[str]:
        return [" ".join(re.findall(r"[\w']+", text.lower())) for text in texts]

    return jiwer.wer(words(references), words(transcripts))


async def say_live(caller: Caller, samples: Pcm) -> None:
    loop, step = asyncio.get_running_loop(), round(CHUNK_S * RATE_HZ)
    began = loop.time()
    for start in range(0, len(samples), step):
        await asyncio.sleep(began + (start + step) / RATE_HZ - loop.time())
        await caller.say(samples[start : start + step])


async def manual_turns(server: Server, clips: list[Pcm], *, live: bool = False) -> list[str]:
    transcripts = []
    async with server.connect(intent="transcription", turn_detection=None) as caller:
        for clip in clips:
            await (say_live(caller, clip) if live else caller.say(clip))
            await caller.send("input_audio_buffer.commit")
            transcripts.append((await caller.until(COMPLETED))["transcript"])
    return transcripts


async def detected_turns(server: Server, clips: list[Pcm]) -> list[str]:
    """A clip with a pause in it becomes several turns, whose transcripts are joined."""
    transcripts = []
    for clip in clips:
        vad = {"type": "server_vad"}
        async with server.connect(intent="transcription", turn_detection=vad) as caller:
            await caller.say(join([clip, np.zeros(RATE_HZ, np.int16)]))
            await caller.sync()
            while len(caller.all(COMPLETED)) < len(caller.all("input_audio_buffer.committed")):
                await caller.until(COMPLETED)
            transcripts.append(" ".join(event["transcript"] for event in caller.all(COMPLETED)))
    return transcripts


async def measure(clips: list[Pcm], references: list[str], live: bool, flags: list[str]) -> None:
    def report(name: str, wanted: list[str], heard: list[str]) -> None:
        print(f"{name:<62}{word_error_rate(wanted, heard):>7.1%}", flush=True)

    with server_process(*TRANSCRIBER, *flags) as server:
        singly = await manual_turns(server, clips)
        report(f"{len(clips)} clips, each a manual turn", references, singly)
        report("with server_vad", references, await detected_turns(server, clips))
        if live:
            paced = await manual_turns(server, clips, live=True)
            report("manual turns in real time", references, paced)

    ends = np.cumsum([len(clip) for clip in clips])
    count = min(len(clips), int(np.searchsorted(ends, LONG_TURN_S * RATE_HZ)) + 1)
    report(f"the first {count} clips, singly", references[:count], singly[:count])
    with server_process(*TRANSCRIBER, *flags, "--max-model-len", str(SMALL_MODEL_LEN)) as server:
        whole = await manual_turns(server, [join(clips[:count])])
    name = f"as one turn of {ends[count - 1] / RATE_HZ:.0f} s, --max-model-len {SMALL_MODEL_LEN}"
    report(name, [" ".join(references[:count])], whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--live", action="store_true", help="also send the clips in real time")
    options, flags = parser.parse_known_args()
    with (options.clips / "manifest.tsv").open() as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    clips = [read_audio(options.clips / row["file"], rate_hz=RATE_HZ) for row in rows]
    asyncio.run(measure(clips, [row["reference"] for row in rows], options.live, flags))


if __name__ == "__main__":
    main()
