"""Whether a file's sentences keep their languages, and what looking for them costs in English.

    python -m benchmarks.file_languages LibriSpeech/test-other .peers/kokoro/voices

The other languages are synthetic: see `tests/support/other_languages.py`.
"""

import argparse
from pathlib import Path

import numpy as np
import psutil

from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, join
from antiphon_server.tools.word_errors import word_error_rate
from benchmarks.files import upload
from tests.support.kokoro_clips import said
from tests.support.librispeech import TRANSCRIBER, read_librispeech
from tests.support.other_languages import SENTENCES
from tests.support.server import Server, server_process

PAUSE = np.zeros(LISTEN_RATE_HZ * 3 // 10, np.int16)


def in_turn(clips: list[Pcm]) -> Pcm:
    return join([part for clip in clips for part in (clip, PAUSE)])


def english_only(server: Server, clips: list[Pcm], text: str) -> None:
    process = psutil.Process(server.process.pid)
    for name, fields in ("language=en", {"language": "en"}), ("no language", {}):
        began_s = sum(process.cpu_times()[:2])
        answer = upload(server, in_turn(clips), **fields)
        cpu_s = sum(process.cpu_times()[:2]) - began_s
        codes = [language["code"] for language in answer["languages"]]
        errors = word_error_rate([text], [answer["text"]])
        print(f"English, {name}: {errors:.1%} errors, {cpu_s:.0f} s of CPU, in {codes}", flush=True)


def two_languages(server: Server, english: list[Pcm], others: list[Pcm]) -> None:
    """Every other file has the English first."""
    for index, ((locale, _, text), clip) in enumerate(zip(SENTENCES[4:], others, strict=True)):
        around = english[2 * index : 2 * index + 2]
        answer = upload(server, in_turn([clip, *around] if index % 2 else [*around, clip]))
        codes = [language["code"] for language in answer["languages"]]
        print(f"{locale}: {text}\n  {codes}: {answer['text']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("voices", type=Path, help="the folder of Kokoro's voices")
    options = parser.parse_args()
    paths, texts = zip(*read_librispeech(options.folder), strict=True)
    clips, others = [read_audio(path) for path in paths], said(options.voices, SENTENCES[4:])
    with server_process(*TRANSCRIBER) as server:
        two_languages(server, clips[20:], others)
        english_only(server, clips, " ".join(texts))


if __name__ == "__main__":
    main()
