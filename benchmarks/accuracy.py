"""Word error rate of the local recogniser, through the socket.

    python -m benchmarks.accuracy LibriSpeech/test-other [--all] [--live] [flags of antiphon serve]

The folder is LibriSpeech as it is published at https://www.openslr.org/12, unpacked.
"""

import argparse
import asyncio
from pathlib import Path

import numpy as np

from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import Pcm, join
from antiphon_server.tools.word_errors import word_error_rate
from tests.support.server import COMPLETED, Caller, Server, server_process

RATE_HZ = 24_000
CHUNK_S = 0.08
LONG_TURN_S = 120
SMALL_MODEL_LEN = 256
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
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", action="store_true", help="every utterance there, not just the 40")
    parser.add_argument("--live", action="store_true", help="also send the clips in real time")
    options, flags = parser.parse_known_args()
    paths, references = zip(*read_librispeech(options.folder, everything=options.all), strict=True)
    clips = [read_audio(path, rate_hz=RATE_HZ) for path in paths]
    asyncio.run(measure(clips, list(references), options.live, flags))


if __name__ == "__main__":
    main()
