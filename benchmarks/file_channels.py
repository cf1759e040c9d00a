"""Word errors on a two-channel call, beside its channels taken singly and mixed.

    python -m benchmarks.file_channels LibriSpeech/test-other [--clips 40]

Two sides take turns, and each starts 0.8 s before the other has finished. It fails if the call is
more than one point worse than its channels.
"""

import argparse
from pathlib import Path

import numpy as np

from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_server.tools.word_errors import word_error_rate
from benchmarks.files import upload
from tests.support.channels import laid_out, with_bleed
from tests.support.librispeech import TRANSCRIBER, read_librispeech
from tests.support.server import server_process

OVERLAP_S = 0.8
BLEED_DB = -20


def call_of(utterances: list[tuple[Path, str]]) -> np.ndarray:
    sides, start_s = ({}, {}), 0.0
    for index, (path, _) in enumerate(utterances):
        sides[index % 2][start_s] = clip = read_audio(path)
        start_s += len(clip) / LISTEN_RATE_HZ - OVERLAP_S
    return laid_out(*sides)


def by_channel(answer: dict) -> list[str]:
    segments = answer["segments"]
    return [" ".join(s["text"] for s in segments if s.get("channel") == c) for c in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--clips", type=int, default=40)
    options = parser.parse_args()
    listed = read_librispeech(options.folder)[: options.clips]
    half = len(listed) // 2
    utterances = [each for pair in zip(listed[:half], listed[half:], strict=False) for each in pair]
    call, said = call_of(utterances), [text for _, text in utterances]
    sides, whole = [" ".join(said[c::2]) for c in range(2)], [" ".join(said)]
    print(f"{len(call) / LISTEN_RATE_HZ:.0f} s, {len(whole[0].split())} words")

    def report(name: str, wanted: list[str], heard: list[str]) -> float:
        print(f"{name:<44}{(rate := word_error_rate(wanted, heard)):>7.1%}", flush=True)
        return rate

    with server_process(*TRANSCRIBER) as server:
        texts = [upload(server, call[:, c])["text"] for c in range(2)]
        singly = report("Each channel as a file of its own", sides, texts)
        answer = upload(server, call)
        together = report("The call, by channel", sides, by_channel(answer))
        report("The call, as one text in order of time", whole, [answer["text"]])
        bled = by_channel(upload(server, with_bleed(call, BLEED_DB)))
        report(f"With bleed at {BLEED_DB} dB, by channel", sides, bled)
        mixed = upload(server, call.mean(axis=1).astype(np.int16))
        report("Mixed to mono", whole, [mixed["text"]])
    if together > singly + 0.01:
        raise SystemExit("The call is more than one point worse than its channels.")


if __name__ == "__main__":
    main()
