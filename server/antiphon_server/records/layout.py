"""Where a record's files are, and how they are created. Users keep these, so names never change.

FOLDER/KEY/ID/                      one record
FOLDER/KEY/by-time/HOUR/START-ID    an empty file for each, so that a page needs no search
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Any, TypeAlias

import orjson

VERSION = 1

EVENTS = "events.jsonl"
SUMMARY = "summary.json"
AUDIO = "audio.wav"
PEAKS = "peaks.bin"
INDEX = "by-time"

CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
INDEX_ENTRY = re.compile(rf"(?P<started_ms>[0-9]{{13}})-(?P<id>{CALL_ID.pattern})")

Json: TypeAlias = dict[str, Any]


def hour_of(at_ms: int) -> str:
    return time.strftime("%Y-%m-%dT%H", time.gmtime(at_ms // 1000))


def entry_name(started_ms: int, call_id: str = "") -> str:
    """Names sort in the order of their calls' starts."""
    return f"{started_ms:013d}-{call_id}"


def index_path(folder: Path, started_at: float) -> Path:
    """The entry of the record in this folder."""
    started_ms = round(started_at * 1000)
    return folder.parent / INDEX / hour_of(started_ms) / entry_name(started_ms, folder.name)


def make_folder(path: Path) -> None:
    """Unlike `mkdir(parents=True)`, it makes the parents private too."""
    if not path.parent.is_dir():
        make_folder(path.parent)
    path.mkdir(0o700, exist_ok=True)


def create_file(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """All of it. A disk that fills takes a part, and raises only on the next write."""
    rest = memoryview(data).cast("B")
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count


def write_summary(folder: Path, summary: Json) -> None:
    """Replace it whole, so that no reader and no crash finds half of one."""
    draft = folder / f".{SUMMARY}.{os.urandom(4).hex()}"
    descriptor = create_file(draft)
    try:
        write_at(descriptor, orjson.dumps(summary, option=orjson.OPT_APPEND_NEWLINE), 0)
        draft.replace(folder / SUMMARY)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
    finally:
        os.close(descriptor)
