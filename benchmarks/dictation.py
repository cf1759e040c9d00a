"""How well the local recogniser counts digits, through the socket.

    python -m benchmarks.dictation free-spoken-digit-dataset/recordings [--checkout OTHER]

Each number has a run of three to six of one digit between two others. It is joined from one
speaker's recordings of the test takes, with a pause after each digit or after some.
"""

import argparse
import asyncio
import re
from pathlib import Path

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, join
from benchmarks.accuracy import TRANSCRIBER
from benchmarks.gpu_rig import ROOT, checkout_env
from benchmarks.spoken_digits import WORDS, Recording, read_recordings, voiced
from tests.support.server import COMPLETED, Server, server_process

NUMBERS_PER_SPEAKER = 10
PAUSES_S = {"with pauses": (0.1, 0.3), "with few pauses": (-0.1, 0.2)}


def figures(text: str) -> str:
    spelt = rf"\b({'|'.join(WORDS)})\b"
    return re.sub(r"\D", "", re.sub(spelt, lambda word: str(WORDS.index(word[0])), text.lower()))


def dictated(number: str, own: list[Recording], pause_s: tuple[float, float], seed: int) -> Pcm:
    """A pause that is drawn below zero is none."""
    rng, parts = np.random.default_rng(seed), []
    for digit in number:
        takes = [recording.samples for recording in own if recording.digit == int(digit)]
        sound = voiced(voiced(takes[rng.integers(len(takes))])[::-1])[::-1]
        parts += [np.zeros(int(max(0, rng.uniform(*pause_s)) * LISTEN_RATE_HZ), np.int16), sound]
    return join([*parts, np.zeros(LISTEN_RATE_HZ // 5, np.int16)])


def number_with_a_run(seed: int) -> str:
    rng = np.random.default_rng(seed)
    first, repeated, last = map(str, rng.permutation(10)[:3])
    return first + repeated * rng.integers(3, 7) + last


async def transcripts(server: Server, clips: list[Pcm]) -> list[str]:
    options = {"intent": "transcription", "turn_detection": None, "rate_hz": LISTEN_RATE_HZ}
    async with server.connect(**options) as caller:
        await caller.update(audio={"input": {"transcription": {"language": "en"}}})
        for clip in clips:
            await caller.transcribe(clip)
        return [event["transcript"] for event in caller.all(COMPLETED)]


async def measure(server: Server, recordings: list[Recording]) -> None:
    speakers = sorted({recording.speaker for recording in recordings}) * NUMBERS_PER_SPEAKER
    numbers = [number_with_a_run(seed) for seed in range(len(speakers))]
    for name, pause_s in PAUSES_S.items():
        clips = [
            dictated(number, [r for r in recordings if r.speaker == speaker], pause_s, seed)
            for seed, (number, speaker) in enumerate(zip(numbers, speakers, strict=True))
        ]
        pairs = list(zip(numbers, map(figures, await transcripts(server, clips)), strict=True))
        wrong = sum(said != heard for said, heard in pairs)
        miscounted = sum(said.count(said[1]) != heard.count(said[1]) for said, heard in pairs)
        print(f"{len(pairs)} numbers {name}: {wrong} wrong, {miscounted} in the run", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checkout", type=Path, default=ROOT, help="of another commit, to run")
    args = parser.parse_args()
    with server_process(*TRANSCRIBER, env=checkout_env(args.checkout)) as running:
        asyncio.run(measure(running, read_recordings(args.folder)))
