"""Which files `antiphon transcribe` reads, and what it calls their transcripts in a folder."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from antiphon_server.tools.cli.common import CommandError, tell

_MEDIA_EXTENSIONS = """
    3gp aac aif aifc aiff amr asf au avi caf flac m4a m4b m4v mka mkv mov mp2 mp3 mp4 mpeg mpg mpga
    oga ogg opus rf64 sph ts w64 wav wave weba webm wma wmv wv
""".split()  # noqa: SIM905


def find_inputs(arguments: list[Path], text_extensions: Collection[str]) -> dict[Path, Path]:
    """Each file to read, with its place in the folder that was named, or else its bare name."""
    inputs = {}
    for argument in arguments:
        if str(argument) == "-":
            inputs[argument] = Path("stdin")
        elif argument.is_dir():
            files = _media_files(argument, text_extensions)
            inputs |= {file: file.relative_to(argument) for file in files}
        else:
            inputs[argument] = Path(argument.name)
    return inputs


def _media_files(folder: Path, text_extensions: Collection[str]) -> list[Path]:
    extensions = {file: file.suffix.lower().removeprefix(".") for file in _walk(folder)}
    media = [file for file, extension in extensions.items() if extension in _MEDIA_EXTENSIONS]
    if not media:
        raise CommandError(f"{folder} holds no files that are named as audio or video.")
    known = {*_MEDIA_EXTENSIONS, *text_extensions}
    if others := [file for file, extension in extensions.items() if extension not in known]:
        more = f" and {len(others) - 1} more" if others[1:] else ""
        tell(f"antiphon: left out, as not named as audio or video: {others[0]}{more}.")
    return media


def _walk(folder: Path) -> Iterator[Path]:
    """A folder's files at any depth, by name. Hidden files and links to folders are left out."""
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise CommandError(f"Cannot read {folder}: {error.strerror}.") from None
    for entry in entries:
        yield from _walk(entry) if entry.is_dir() and not entry.is_symlink() else [entry]


def name_transcripts(inputs: dict[Path, Path], extension: str) -> list[Path]:
    """A different name for each input. Those that would clash keep more of their paths."""
    names = {file: place.with_suffix("") for file, place in inputs.items()}
    if clashing := _clashing(names):
        paths = {file: Path(os.path.abspath(file)) for file in clashing}
        tops = (path.parents[len(inputs[file].parts) - 1] for file, path in paths.items())
        root = os.path.commonpath(list(tops))
        whole = {file: path.relative_to(root) for file, path in paths.items()}
        names |= {file: path.with_suffix("") for file, path in whole.items()}
        names |= {file: whole[file] for file in _clashing(names) if file in whole}
    if clashing := _clashing(names):
        raise CommandError(f"{clashing[0]} and another file would be written to the same place.")
    return [name.with_name(f"{name.name}.{extension}") for name in names.values()]


def _clashing(names: dict[Path, Path]) -> list[Path]:
    counts = Counter(names.values())
    return [file for file, name in names.items() if counts[name] > 1]
