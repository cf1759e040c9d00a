"""Print the transcript of an audio file."""

import argparse
import sys
from pathlib import Path

from antiphon_server.tools.cli.common import (
    check_writable,
    printable,
    read_speech,
    tell,
    valid_text,
    write_file,
)
from antiphon_server.tools.cli.target import add_target_flags, choose_target

_FORMATS = ("text", "json", "srt", "vtt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="WAV, FLAC, MP3, Ogg, M4A, WebM...; - for stdin")
    add("-o", "--output", type=Path, metavar="FILE", help="write here, not to standard output")
    add(
        "-f",
        "--format",
        type=str.lower,
        choices=_FORMATS,
        help="default: by the extension of --output, else text",
    )
    add(
        "--language",
        type=valid_text,
        metavar="CODE",
        help="such as en or de (default: the model detects it)",
    )
    add(
        "--prompt",
        type=valid_text,
        metavar="TEXT",
        help="names and terms to expect, for models that take hints",
    )
    add_target_flags(parser, "antiphon transcribe meeting.m4a -o meeting.srt")


def run(args: argparse.Namespace) -> int:
    choice = choose_target(args, transcribe_only=True)
    output = None if str(args.output) == "-" else args.output
    check_writable(output, args.file)
    extension = output.suffix.lower().removeprefix(".") if output else ""
    text_format = args.format or (extension if extension in _FORMATS else "text")

    import asyncio

    from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
    from antiphon_server.tools.cli.transcription import render, transcribe

    samples = read_speech(args.file, LISTEN_RATE_HZ)
    hints = {"language": args.language, "prompt": args.prompt}
    timeline, failure = asyncio.run(transcribe(choice, samples, hints))
    if timeline.text or not failure:
        text = render(timeline, text_format)
        if output:
            write_file(output, text.encode())
        elif sys.stdout.isatty():
            sys.stdout.write(printable(text))
        else:
            sys.stdout.buffer.write(text.encode())
    if failure:
        tell(f"antiphon: the transcript is incomplete. {failure}")
    elif not timeline.text:
        tell("antiphon: no speech was found.")
    return 1 if failure else 0
