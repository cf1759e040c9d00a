"""LibriSpeech's utterances, and ways to say them to a server."""

import asyncio
from pathlib import Path

import numpy as np

from antiphon_engine.audio.pcm import Pcm, join
from tests.support.server import COMPLETED, Caller, Server

RATE_HZ = 24_000
CHUNK_S = 0.08
TRANSCRIBER = ("--engine", "local", "--transcribe-only")
# Four utterances from each of ten speakers of test-other.
UTTERANCE_IDS = """
    1688-142285-0002 1688-142285-0009 1688-142285-0008 1688-142285-0007
    1998-15444-0008 1998-15444-0007 1998-15444-0001 1998-15444-0004
    2033-164914-0005 2033-164914-0004 2033-164914-0007 2033-164914-0002
    2414-128291-0009 2414-128291-0003 2414-128291-0000 2414-128291-0001
    2609-156975-0003 2609-156975-0009 2609-156975-0000 2609-156975-0006
    3005-163389-0007 3005-163389-0004 3005-163389-0002 3005-163389-0000
    3080-5032-0003 3080-5032-0000 3080-5032-0004 3080-5032-0002
    3331-159605-0004 3331-159605-0001 3331-159605-0006 3331-159605-0002
    367-130732-0006 367-130732-0000 367-130732-0009 367-130732-0007
    533-1066-0000 533-1066-0006 533-1066-0009 533-1066-0004
""".split()  # noqa: SIM905


def read_librispeech(folder: Path, *, everything: bool = False) -> list[tuple[Path, str]]:
    """Each utterance's audio file and published transcript."""
    found = {}
    for listing in sorted(folder.rglob("*.trans.txt")):
        for line in filter(str.strip, listing.read_text().splitlines()):
            utterance_id, _, text = line.partition(" ")
            found[utterance_id] = listing.with_name(f"{utterance_id}.flac"), text
    if not found:
        raise SystemExit(f"{folder} holds no *.trans.txt. Name a folder of LibriSpeech.")
    if everything:
        return list(found.values())
    if missing := [name for name in UTTERANCE_IDS if name not in found]:
        raise SystemExit(f"{folder} lacks {missing[0]}. Name test-other, or pass --all.")
    return [found[name] for name in UTTERANCE_IDS]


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
