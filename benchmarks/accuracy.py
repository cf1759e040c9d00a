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
from tests.support.librispeech import (
    RATE_HZ,
    TRANSCRIBER,
    detected_turns,
    manual_turns,
    read_librispeech,
)
from tests.support.server import server_process

LONG_TURN_S = 120
SMALL_MODEL_LEN = 256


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
