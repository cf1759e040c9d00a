"""What the commands share: their error, their flags and their files. Light to import."""

import argparse
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from antiphon_engine.audio.pcm import Pcm

SPEECH_FOLDER = Path(__file__).parents[1] / "speech"

_Number = TypeVar("_Number", int, float)


class CommandError(Exception):
    """The command cannot go on. The message is for its user."""


def positive(kind: type[_Number], most: _Number) -> Callable[[str], _Number]:
    def parse(text: str) -> _Number:
        try:
            number = kind(text)
            if math.isfinite(number) and 0 < number <= most:
                return number
        except (ValueError, OverflowError):
            pass
        whole = "whole " if kind is int else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not a {whole}number above 0, up to {most}")

    return parse


def valid_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("this is not text in the terminal's encoding") from None
    return text


def printable(text: str) -> str:
    """Text from a server or a file, made unable to drive the terminal."""
    return "".join(
        repr(c)[1:-1] if (c < " " or "\x7f" <= c < "\xa0") and c not in "\n\t" else c for c in text
    )


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def check_writable(path: Path | None, *inputs: Path | None) -> None:
    """Refuse an output before the work is done, not after."""
    if path is None:
        return
    if path.is_dir():
        raise CommandError(f"Cannot write {path}: it is a folder.")
    if not path.parent.is_dir():
        raise CommandError(f"Cannot write {path}: there is no folder {path.parent}.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CommandError(f"Cannot write {path}: permission denied.")
    if path.exists() and any(i and i.exists() and path.samefile(i) for i in inputs):
        raise CommandError(f"Cannot write {path}: it is also the input.")


def write_file(path: Path, data: bytes, mode: str = "wb") -> None:
    try:
        with path.open(mode) as file:
            file.write(data)
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from None


def read_speech(path: Path, rate_hz: int) -> "Pcm":
    """An audio file, or standard input for `-`."""
    from antiphon_engine.audio.files import AudioFileError, read_audio

    try:
        source = sys.stdin.buffer if str(path) == "-" else path
        return read_audio(source, rate_hz=rate_hz)
    except AudioFileError as error:
        raise CommandError(f"{path}: {error}") from None
