"""Print the transcripts of audio files, or of a pipe as it comes."""

import argparse
from pathlib import Path

from antiphon_server.tools.cli.common import (
    CommandError,
    check_writable,
    positive,
    tell,
    valid_text,
)
from antiphon_server.tools.cli.target import add_target_flags, choose_target
from antiphon_server.tools.cli.transcript_paths import find_inputs, name_transcripts

_EXTENSIONS = {"text": "txt", "json": "json", "srt": "srt", "vtt": "vtt"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = "WAV, FLAC, MP3, Ogg, M4A, WebM...; a folder of them; - for stdin"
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
    add("--overwrite", action="store_true", help="replace transcripts that --output-dir holds")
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
    inputs = find_inputs(args.files, _EXTENSIONS.values())
    outputs = _choose_outputs(inputs, output, args.output_dir, text_format)
    wanted = {}
    for file, path in zip(inputs, outputs, strict=True):
        check_writable(path, file)
        if args.output_dir and path and path.exists() and not args.overwrite:
            tell(f"antiphon: {file}: {path} is already there. To replace it, give --overwrite.")
        else:
            wanted[file] = path

    import asyncio

    from antiphon_server.tools.cli.transcription import Job, transcribe_all

    several = len(inputs) > 1
    jobs = [
        Job(file, path, text_format, args.raw_rate, is_one_of_several=several)
        for file, path in wanted.items()
    ]
    hints = {"language": args.language, "prompt": args.prompt}
    all_whole = asyncio.run(transcribe_all(choice, jobs, hints))
    return 0 if all_whole and len(jobs) == len(inputs) else 1


def _choose_outputs(
    files: dict[Path, Path], output: Path | None, folder: Path | None, text_format: str
) -> list[Path | None]:
    """Where each file's result goes. None is standard output."""
    if folder is None:
        if len(files) > 1 and (output or text_format in ("srt", "vtt")):
            raise CommandError("Each of these files needs its own output. Give --output-dir.")
        return [output] * len(files)
    paths = [folder / name for name in name_transcripts(files, _EXTENSIONS[text_format])]
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CommandError(f"Cannot make {path.parent}: {error.strerror}.") from None
    return list(paths)
