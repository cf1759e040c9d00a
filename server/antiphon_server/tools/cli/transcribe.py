"""Print the transcripts of audio files, or of a pipe as it comes."""

import argparse
from pathlib import Path

from antiphon_server.tools.cli.common import CommandError, check_writable, positive, valid_text
from antiphon_server.tools.cli.target import add_target_flags, choose_target

_EXTENSIONS = {"text": "txt", "json": "json", "srt": "srt", "vtt": "vtt"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = "WAV, FLAC, MP3, Ogg, M4A, WebM...; - for stdin"
    add("files", nargs="+", type=Path, metavar="FILE", help=kinds)
    add_output = parser.add_mutually_exclusive_group().add_argument
    add_output(
        "-o", "--output", type=Path, metavar="FILE", help="write here, not to standard output"
    )
    add_output(
        "--output-dir",
        type=Path,
        metavar="FOLDER",
        help="write each file's transcript here, under that file's name",
    )
    add(
        "-f",
        "--format",
        type=str.lower,
        choices=tuple(_EXTENSIONS),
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
    add(
        "--raw-rate",
        type=positive(int, 768_000),
        metavar="HZ",
        help="the input has no header: it is 16-bit little-endian mono PCM at this rate",
    )
    add_target_flags(parser, "antiphon transcribe meeting.m4a -o meeting.srt")


def run(args: argparse.Namespace) -> int:
    choice = choose_target(args, transcribe_only=True)
    output = None if str(args.output) == "-" else args.output
    extension = output.suffix.lower().removeprefix(".") if output else ""
    text_format = args.format or (extension if extension in _EXTENSIONS else "text")
    outputs = _choose_outputs(args.files, output, args.output_dir, text_format)
    for path in outputs:
        check_writable(path, *args.files)

    import asyncio

    from antiphon_server.tools.cli.transcription import Job, transcribe_all

    several = len(args.files) > 1
    jobs = [
        Job(file, path, text_format, args.raw_rate, is_one_of_several=several)
        for file, path in zip(args.files, outputs, strict=True)
    ]
    hints = {"language": args.language, "prompt": args.prompt}
    return 0 if asyncio.run(transcribe_all(choice, jobs, hints)) else 1


def _choose_outputs(
    files: list[Path], output: Path | None, folder: Path | None, text_format: str
) -> list[Path | None]:
    """One for each file. None is standard output."""
    if folder is None:
        if len(files) > 1 and (output or text_format in ("srt", "vtt")):
            raise CommandError("Each of these files needs its own output. Give --output-dir.")
        return [output] * len(files)
    sources: dict[Path, Path] = {}
    for file in files:
        path = folder / f"{'stdin' if str(file) == '-' else file.stem}.{_EXTENSIONS[text_format]}"
        if path in sources:
            raise CommandError(f"{sources[path]} and {file} would both be written to {path}.")
        sources[path] = file
    folder.mkdir(parents=True, exist_ok=True)
    return list(sources)
