"""Lays a scenario out as YAML that is easy to read, and that reads back as it was meant."""

import re
import textwrap
from typing import NamedTuple

import yaml

from antiphon_server.records.layout import Json

_WIDTH = 100
_NOTE_CHARS = 300
# Each of these begins an exchange, so a blank line goes before it.
_OPENERS = ("say", "type")
# The scenario's reader takes a few more forms for numbers and truth values than PyYAML does.
_LIKE_A_LITERAL = re.compile(r"[-+.\d][-+.\deE]*|true|false", re.IGNORECASE)


class Step(NamedTuple):
    name: str
    value: object = None
    note: str = ""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    style = None
    if _LIKE_A_LITERAL.fullmatch(text) or not text.replace("\n", "").isprintable():
        style = '"'
    elif "\n" in text:
        style = "|" if text.removesuffix("\n") == text.strip() != "" else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def scenario_text(description: str, session: Json, steps: list[Step]) -> str:
    heading = {"version": 1, "description": description, "other_replies": "ignored"}
    parts = [_dump(heading | ({"session": session} if session else {})), "steps:\n"]
    for index, (name, value, note) in enumerate(steps):
        lines = "\n" if index and name in _OPENERS else ""
        lines += _comment(note) + _dump([name if value is None else {name: value}])
        parts.append(textwrap.indent(lines, "  "))
    return "".join(parts)


def _dump(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=_WIDTH)


def _comment(note: str) -> str:
    plain = "".join(c if c.isprintable() else " " for c in note[:_NOTE_CHARS])
    plain += "..." * (len(note) > _NOTE_CHARS)
    return "".join(f"# {line}\n" for line in textwrap.wrap(plain, _WIDTH - 4))
