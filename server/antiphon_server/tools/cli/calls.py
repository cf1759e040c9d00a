"""List, show, save, export and delete the records of a server's calls."""

import argparse
import contextlib
import json
import os
import re
import sys
import tempfile
import time
import zipfile
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from antiphon_server.tools.cli import call_text
from antiphon_server.tools.cli.common import CommandError, check_writable, positive, valid_text

if TYPE_CHECKING:
    from antiphon_server.client_socket.endpoint import Endpoint

_DEFAULT_URL = "http://127.0.0.1:8000"
_PAGE_SIZE = 100
_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(rf"([0-9]{{1,6}}(?:\.[0-9]+)?) ?({'|'.join(_UNITS_S)})")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The server needs --record. Example: antiphon calls list --since 2h --errors"
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    def action(
        name: str, act: Callable[["Endpoint", argparse.Namespace], Awaitable[None]]
    ) -> argparse.ArgumentParser:
        own = actions.add_parser(
            name, help=act.__doc__, description=act.__doc__, allow_abbrev=False
        )
        own.set_defaults(act=act)
        if act is not _list:
            own.add_argument("id", type=_id, metavar="ID", help="the call's, or session's, id")
        own.add_argument(
            "--url", default=_DEFAULT_URL, help=f"the server (default: {_DEFAULT_URL})"
        )
        own.add_argument("--api-key", metavar="KEY", help="its key (default: ANTIPHON_API_KEY)")
        return own

    add = action("list", _list).add_argument
    add("--limit", type=positive(int, 10**7), default=20, metavar="N", help="(default: 20)")
    add("--since", type=_moment, metavar="WHEN", help="2h for two hours ago, or 2026-03-01T09:00")
    add("--until", type=_moment, metavar="WHEN", help="like --since")
    add("--words", type=valid_text, metavar="TEXT", help="only calls in which all of these came")
    add("--errors", action="store_true", help="only calls with an error")
    add("--slower-than", type=_duration_s, metavar="TIME", help="with a wait past this, as in 1.5s")
    add("--json", action="store_true", help='print {"data": [...]}, as the route does')

    add = action("show", _show).add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print the whole call as JSON")
    add("--events", action="store_true", help="print every event, as JSON Lines")
    add("--model-input", type=_id, metavar="RESPONSE", help="print what the model was given for it")

    add = action("audio", _save_audio).add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="(default: ID.wav)")

    add = action("scenario", _save_scenario).add_argument
    add("-o", "--output", type=Path, metavar="FOLDER", help="a new or empty one (default: ID)")
    add("--replies", action="store_true", help="also expect each reply's words")

    action("delete", _delete)


def run(args: argparse.Namespace) -> int:
    import asyncio

    from antiphon_server.client_socket.endpoint import Endpoint

    asyncio.run(args.act(Endpoint(args.url, args.api_key or os.getenv("ANTIPHON_API_KEY")), args))
    return 0


async def _list(server: "Endpoint", args: argparse.Namespace) -> None:
    """List calls, newest first."""
    slower_than_ms = None if args.slower_than is None else round(args.slower_than * 1000)
    filters = {"since": args.since, "until": args.until, "slower_than_ms": slower_than_ms}
    filters |= {"q": args.words, "errors": args.errors}
    query = {name: str(value) for name, value in filters.items() if value is not None}
    calls: list[dict[str, Any]] = []
    cursor = ""
    while cursor is not None and len(calls) < args.limit:
        limit = str(min(_PAGE_SIZE, args.limit - len(calls)))
        page = await _read_json(server, "GET", "calls", limit=limit, after=cursor, **query)
        calls += page["data"]
        cursor = page["next"]
    print(json.dumps({"data": calls}, indent=2) if args.json else call_text.table(calls))


async def _show(server: "Endpoint", args: argparse.Namespace) -> None:
    """Print a call: its words, waits, tools, interruptions and errors."""
    if args.events:
        async with contextlib.aclosing(server.request("GET", f"calls/{args.id}/events")) as chunks:
            async for chunk in chunks:
                sys.stdout.buffer.write(chunk)
        return
    part = f"/model_input/{args.model_input}" if args.model_input else ""
    answer = await _read_json(server, "GET", f"calls/{args.id}{part}")
    print(json.dumps(answer, indent=2) if args.json or part else call_text.story(answer))


async def _save_audio(server: "Endpoint", args: argparse.Namespace) -> None:
    """Save a call's audio as a WAV file, with the caller on the left."""
    path = args.output or Path(f"{args.id}.wav")
    check_writable(path)
    async with contextlib.aclosing(server.request("GET", f"calls/{args.id}/audio")) as chunks:
        first = await anext(chunks, b"")  # So that a refusal leaves an earlier file alone.
        with open(path, "wb", opener=_privately) as file:  # noqa: ASYNC230 (nothing else runs)
            file.write(first)
            async for chunk in chunks:
                file.write(chunk)
    print(f"Wrote {path}", file=sys.stderr)


async def _save_scenario(server: "Endpoint", args: argparse.Namespace) -> None:
    """Write a call as a scenario, with its audio, for `antiphon replay`."""
    folder = args.output or Path(args.id)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CommandError(f"Cannot write to {folder}: it is a file, or is not empty.")
    with tempfile.TemporaryFile() as archive:
        path = f"calls/{args.id}/scenario"
        async for chunk in server.request("GET", path, replies=str(args.replies)):
            archive.write(chunk)
        try:
            with zipfile.ZipFile(archive) as files:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                files.extractall(folder)
        except zipfile.BadZipFile:
            message = f"{server.name} did not answer as an Antiphon server does."
            raise CommandError(message) from None
    print(f"Wrote {folder / 'scenario.yaml'}", file=sys.stderr)


async def _delete(server: "Endpoint", args: argparse.Namespace) -> None:
    """Delete a call's record."""
    await _read_json(server, "DELETE", f"calls/{args.id}")
    print(f"Deleted {args.id}")


async def _read_json(server: "Endpoint", method: str, path: str, **query: str) -> Any:
    body = b"".join([chunk async for chunk in server.request(method, path, **query)])
    try:
        return json.loads(body)
    except ValueError:
        raise CommandError(f"{server.name} did not answer as an Antiphon server does.") from None


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _id(text: str) -> str:
    if not text or quote(valid_text(text), safe="") != text or "." in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not an id. `antiphon calls list` gives them")
    return text


def _duration_s(text: str) -> float:
    if found := _DURATION.fullmatch(text):
        return float(found[1]) * _UNITS_S[found[2]]
    raise argparse.ArgumentTypeError(f"{text!r} is not a time with its unit, such as 800ms or 2s")


def _moment(text: str) -> float:
    """Seconds since 1970. A date with no zone is in the local one."""
    if _DURATION.fullmatch(text):
        return max(0, time.time() - _duration_s(text))
    try:
        return max(0, datetime.fromisoformat(text).timestamp())
    except (ValueError, OverflowError):
        message = (
            f"{text!r} is neither a time ago, such as 2h, nor a date, such as 2026-03-01T09:00"
        )
        raise argparse.ArgumentTypeError(message) from None
