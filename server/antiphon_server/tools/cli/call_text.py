"""Calls' records as text for a terminal."""

import json
import time
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, TypeAlias

from antiphon_server.tools.cli.common import printable

_Json: TypeAlias = dict[str, Any]

_COLUMNS = ("ID", "STARTED", "LENGTH", "TURNS", "SLOWEST", "ERRORS", "STATUS", "FIRST WORDS")
_SPEAKERS = {"user": "caller", "assistant": "reply"}
_WAIT_PARTS = ("silence", "transcript", "other", "model", "voice")
_PREVIEW_CHARS = 40


def table(calls: list[_Json]) -> str:
    if not calls:
        return "There are no such calls."
    rows = [_COLUMNS, *map(_row, calls)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def story(call: _Json) -> str:
    about = (
        _date(call),
        call["transport"],
        call["engine"],
        call["agent"],
        _clock(call["duration_ms"]),
    )
    lines = ["  ".join(filter(None, (call["id"], *about)))]
    if call["incomplete_reason"]:
        lines.append(f"The record is incomplete. {call['incomplete_reason']}")
    for at_ms, label, text in sorted(_entries(call), key=itemgetter(0)):
        lines.append(f"{_clock(at_ms):>9}  {label:<7}  {text}".rstrip())
    return "\n".join(map(_one_line, lines))


def _row(call: _Json) -> tuple[str, ...]:
    slowest_ms = call["slowest_wait_ms"]
    return (
        _one_line(call["id"]),
        _date(call),
        _clock(call["duration_ms"]),
        str(call["turn_count"]),
        "" if slowest_ms is None else f"{slowest_ms} ms",
        str(call["error_count"]),
        _one_line(call["status"]),
        _one_line(call["preview"][:_PREVIEW_CHARS]),
    )


def _entries(call: _Json) -> Iterator[tuple[int, str, str]]:
    for message in call["messages"]:
        yield message["start_ms"], _SPEAKERS.get(message["role"], message["role"]), _said(message)
    for wait in call["waits"]:
        parts = ", ".join(f"{part} {wait[f'{part}_ms']}" for part in _WAIT_PARTS)
        answer = f" ({wait['response_id']})" if wait["response_id"] else ""
        yield wait["start_ms"], "wait", f"{wait['total_ms']} ms: {parts}{answer}"
    for tool in call["tools"]:
        yield tool["start_ms"], "tool", f"{tool['name']} {tool['arguments']}"
        if tool["end_ms"] is not None:
            yield tool["end_ms"], "result", tool["error"] or tool["output"] or ""
    for overlap in call["overlaps"]:
        outcome = "Interrupted." if overlap["interrupted"] else "Did not interrupt."
        yield overlap["decided_ms"], "overlap", f"{outcome} {overlap['reason']}"
    for error in call["errors"]:
        yield error["at_ms"], "error", f"{error['code']}: {error['message']}"
    for note in call["notes"]:
        fields = {name: value for name, value in note.items() if name not in ("type", "at_ms")}
        details = json.dumps(fields, ensure_ascii=False) if fields else ""
        yield note["at_ms"], "note", f"{note['type']} {details}"
    if ended := call["ended"]:
        yield ended["at_ms"], "ended", f"{ended['cause']} {ended['reason']}"


def _said(message: _Json) -> str:
    heard = str(message.get("heard_text", message["text"]))
    unheard = message["text"][len(heard) :].strip()
    return f"{heard.strip()} [not heard: {unheard}]".lstrip() if unheard else heard.strip()


def _one_line(text: str) -> str:
    """A caller's line break must not be able to pass for another entry."""
    return printable(text.replace("\n", " ").replace("\t", " "))


def _date(call: _Json) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(call["started_at"]))


def _clock(at_ms: int) -> str:
    minutes, tenths = divmod(at_ms // 100, 600)
    return f"{minutes}:{tenths / 10:04.1f}"
