"""Reads YAML as a tree of nodes, which know their lines and whose text is as it was typed.

A loader would turn `no` into False, `007` into 7 and `12:30` into 750.
"""

import codecs
import difflib
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from antiphon_server.session.limits import MAX_JSON_DEPTH, MAX_JSON_VALUES, MIB

MAX_FILE_BYTES = MIB
MAX_DURATION_S = 3600
_NULLS = ("", "~", "null", "Null", "NULL")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_DURATION = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*(ms|s)", re.IGNORECASE)
# Fields of events that are text, even when what they say looks like a number.
_TEXT_FIELDS = frozenset(
    {"description", "instructions", "name", "output", "prompt", "text", "transcript", "voice"}
)


class Mistake(Exception):
    def __init__(self, where: Node | int, message: str) -> None:
        super().__init__(message)
        self.line = line_of(where) if isinstance(where, Node) else where
        """0 for the file as a whole."""


def line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


def read_document(path: Path) -> Node:
    source = _read_text(path)
    try:
        root: Node | None = yaml.compose(source, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise _pasted_space(source) or _syntax_mistake(error) from None
    except yaml.reader.ReaderError as error:
        line = source.count("\n", 0, error.position) + 1
        raise Mistake(line, "This line holds a control character.") from None
    except RecursionError:
        raise Mistake(0, "The file is nested too deeply.") from None
    if root is None:
        raise Mistake(0, "The file is empty.")
    return root


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Mistake(0, f"The file cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise Mistake(0, f"A scenario file holds at most {MAX_FILE_BYTES // MIB} MiB.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Mistake(line, "This is not UTF-8 text. Save the scenario as UTF-8.") from None


def _pasted_space(source: str) -> Mistake | None:
    """Text copied from a web page can hold spaces that look right, and break a later line."""
    for number, line in enumerate(source.splitlines(), 1):
        if re.match(r"[ -]*(\w+:)?\xa0", line):
            return Mistake(number, "This line holds a no-break space. Type an ordinary one.")
    return None


def _syntax_mistake(error: yaml.MarkedYAMLError) -> Mistake:
    problem = error.problem or "it cannot be parsed"
    mark, hint = error.problem_mark, ""
    # An unclosed quote or a missing colon shows only further on.
    if error.context_mark and (("end" in problem and "stream" in problem) or "':'" in problem):
        mark = error.context_mark
    if "'\\t'" in problem:
        hint = " Use spaces, not tabs."
    elif "mapping values" in problem:
        hint = " Check the indentation, and quote any text that holds ': '."
    line = mark.line + 1 if mark else 0
    return Mistake(line, f"This is not valid YAML: {problem}.{hint}")


def is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.style is None and node.value in _NULLS


def require_known(name: Node, known: Collection[str], kind: str) -> str:
    word = text(name)
    if word not in known:
        near = difflib.get_close_matches(word.lower(), known, 1)
        hint = f"Did you mean {near[0]!r}?" if near else f"Use one of: {', '.join(known)}."
        raise Mistake(name, f"{word[:60]!r} is not a {kind}. {hint}")
    return word


def fields(node: Node, known: Collection[str] | None = None) -> dict[str, Node]:
    if is_null(node):
        return {}
    if not isinstance(node, MappingNode):
        raise Mistake(node, "Expected fields here, each written as `name: value`.")
    found: dict[str, Node] = {}
    for key, value in node.value:
        name = text(key) if known is None else require_known(key, known, "field here")
        if name == "<<":
            raise Mistake(key, "Merging with '<<' is not supported. Write the fields out.")
        if name in found:
            raise Mistake(key, f"{name!r} is given twice.")
        found[name] = value
    return found


def items(node: Node) -> list[Node]:
    """A list's items. One value stands for a list of one."""
    return list(node.value) if isinstance(node, SequenceNode) else [node]


def text(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise Mistake(node, "Expected text here. Quote text that holds ': ' or starts with [ or {.")
    try:
        # JSON writes a character beyond 16 bits as two escapes, which YAML leaves apart.
        return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
    except UnicodeDecodeError:
        raise Mistake(node, "This text holds half of a surrogate pair.") from None


def count(node: Node) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", word := text(node)):
        raise Mistake(node, f"Expected a whole number, not {word!r}.")
    return int(word)


def seconds(node: Node) -> float:
    found = _DURATION.fullmatch(word := text(node))
    if not found:
        raise Mistake(node, f"Expected a time with its unit, such as 800ms or 1.5s, not {word!r}.")
    duration_s = float(found[1]) / (1000 if found[2].lower() == "ms" else 1)
    if not math.isfinite(duration_s) or duration_s > MAX_DURATION_S:
        raise Mistake(node, f"A time is at most {MAX_DURATION_S}s.")
    return duration_s


def json_object(node: Node, known: Collection[str] | None = None) -> dict[str, Any]:
    """Fields to send to the server. A value is text unless JSON would spell it that way."""
    # Aliases can make a short file endless, or enormous.
    budget = iter(range(MAX_JSON_VALUES))

    def convert(part: Node, name: str, depth: int) -> Any:
        if depth > MAX_JSON_DEPTH or next(budget, None) is None:
            raise Mistake(node, "This is too large or too deeply nested to send.")
        if isinstance(part, SequenceNode):
            return [convert(item, "", depth + 1) for item in part.value]
        if isinstance(part, MappingNode):
            return {key: convert(value, key, depth + 1) for key, value in fields(part).items()}
        return _scalar(part, is_text=name in _TEXT_FIELDS)

    return {name: convert(value, name, 1) for name, value in fields(node, known).items()}


def _scalar(node: Node, *, is_text: bool) -> object:
    word = text(node)
    if is_null(node):
        return None
    if is_text or getattr(node, "style", None):
        return word
    if word.lower() in ("true", "false") or _JSON_NUMBER.fullmatch(word):
        return json.loads(word.lower())
    return word
