"""Reads a YAML file that a person wrote into pydantic models, and reports mistakes by line.

Every scalar stays as it was typed. YAML's own rules would turn `no` into False, `007` into 7 and
`12:30` into 750.
"""

import difflib
import json
import re
from collections.abc import Collection, Container
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, TypeAdapter, ValidationError, model_validator

from antiphon_server.session.limits import MAX_JSON_DEPTH, MIB

MAX_FILE_BYTES = MIB
MAX_DURATION_S = 3600
# More than the largest file holds, unless its aliases multiply it.
_MAX_VALUES = MAX_FILE_BYTES
_NULLS = ("", "~", "null", "Null", "NULL")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_DURATION = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*(ms|s)", re.IGNORECASE)
# Fields of events that are text, even when what they say looks like a number.
_TEXT_FIELDS = frozenset(
    {"description", "instructions", "name", "output", "prompt", "text", "transcript", "voice"}
)
_EXPECTED_FIELDS = "Expected fields here, each written as `name: value`."
_WORDING = {
    "dict_type": _EXPECTED_FIELDS,
    "model_type": _EXPECTED_FIELDS,
    "list_type": "Expected a list here, with each item after a dash.",
    "string_type": "Expected text here. Quote text that holds ': ' or starts with [ or {{.",
    "missing": "This needs `{field}:`.",
    "value_error": "{error}",
}

_T = TypeVar("_T")


class Mistake(Exception):
    """A fault in a file. `line` is 0 for the file as a whole."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Scalar(str):
    line = 0
    is_quoted = False
    keeps_lines = False
    """It is a `|` block, whose lines are those of the file."""

    def line_at(self, index: int) -> int:
        """The line of a character, or the text's first where that is not known."""
        return self.line + 1 + self.count("\n", 0, index) if self.keeps_lines else self.line


class Items(list["Value"]):
    line = 0


class Pairs(dict[Scalar, "Value"]):
    line = 0


Value: TypeAlias = Scalar | Items | Pairs


def read_yaml(path: Path) -> Value:
    """The file's one document. Raises `Mistake`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Mistake(0, f"The file cannot be read: {error.strerror}.") from None
    return parse_yaml(data)


def parse_yaml(data: bytes) -> Value:
    """The one document in these bytes. Raises `Mistake`."""
    if len(data) > MAX_FILE_BYTES:
        raise Mistake(0, f"The file holds at most {MAX_FILE_BYTES // MIB} MiB.")
    try:
        root = yaml.compose(data, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error) from None
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            line = data.decode(errors="replace").count("\n", 0, error.position) + 1
            raise Mistake(line, "This line holds a control character.") from None
        line = data.count(b"\n", 0, error.position) + 1
        raise Mistake(line, "This is not UTF-8 text. Save the file as UTF-8.") from None
    except RecursionError:
        raise Mistake(0, "The file is nested too deeply.") from None
    if root is None:
        raise Mistake(0, "The file is empty.")
    return _convert(root, {}, 0)[0]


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
    return Mistake(mark.line + 1 if mark else 0, f"This is not valid YAML: {problem}.{hint}")


def _convert(
    node: yaml.Node, seen: dict[yaml.Node, tuple[Value, int]], depth: int
) -> tuple[Value, int]:
    """A node's value, and how many values that holds once its aliases are written out."""
    if node in seen:
        return seen[node]
    line, size = node.start_mark.line + 1, 1
    if depth > 2 * MAX_JSON_DEPTH:
        raise Mistake(line, "This is too deeply nested.")
    value: Value
    if isinstance(node, yaml.ScalarNode):
        value = _scalar(node)
    else:
        is_mapping = isinstance(node, yaml.MappingNode)
        nodes = [child for _, child in node.value] if is_mapping else node.value
        children = [_convert(child, seen, depth + 1) for child in nodes]
        size += sum(count for _, count in children)
        value = Items(child for child, _ in children)
        if is_mapping:
            value = _pairs([key for key, _ in node.value], value)
    if size > _MAX_VALUES:
        raise Mistake(line, "This is too large, once its aliases are written out.")
    value.line = line
    seen[node] = value, size
    return value, size


def _scalar(node: yaml.Node) -> Scalar:
    line = node.start_mark.line + 1
    if not isinstance(node, yaml.ScalarNode):
        raise Mistake(line, f"{_EXPECTED_FIELDS} Quote text that starts with {{{{.")
    try:
        # JSON writes a character beyond 16 bits as two escapes, which YAML leaves apart.
        scalar = Scalar(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
    except UnicodeDecodeError:
        raise Mistake(line, "This text holds half of a surrogate pair.") from None
    scalar.line, scalar.is_quoted = line, bool(node.style)
    scalar.keeps_lines = node.style == "|"
    return scalar


def _pairs(keys: list[yaml.Node], values: Items) -> Pairs:
    pairs = Pairs()
    for name, value in zip(map(_scalar, keys), values, strict=True):
        if name == "<<":
            raise Mistake(name.line, "Merging with '<<' is not supported. Write the fields out.")
        if name in pairs:
            raise Mistake(name.line, f"{name!r} is given twice.")
        pairs[name] = value
    return pairs


def validated(kind: type[_T], value: Value, as_json: object = None) -> _T:
    """The value as that type. Raises `Mistake`, at the line of the part that is wrong.

    `as_json` is checked in its place, for a type that expects what `json_object` makes of it.
    """
    try:
        return TypeAdapter(kind).validate_python(value if as_json is None else as_json)
    except ValidationError as error:
        problem = error.errors()[0]
    step: str | int = ""
    for step in problem["loc"]:
        if isinstance(value, Pairs):
            value = value.get(Scalar(step), value)
        elif isinstance(value, Items) and isinstance(step, int):
            value = value[step]
    wording = _WORDING.get(problem["type"], "")
    message = wording.format(field=step, **problem.get("ctx", {})) or f"{problem['msg']}."
    raise Mistake(value.line, message)


def require_version(root: Value, version: int, kind: str) -> None:
    """Refuse a file of another version.

    Comes first, because a later version may have fields that this one would call mistakes.
    """
    written = fields_of(root)[Scalar("version")]
    if (word := validated(str, written)) not in (f"{version}", f"{version}.0"):
        message = f"This release reads {kind} of version {version}, not {word!r}."
        raise Mistake(written.line, f"{message} A later version needs a later Antiphon.")


def is_null(value: object) -> bool:
    return isinstance(value, Scalar) and not value.is_quoted and value in _NULLS


def require_known(word: Scalar, known: Collection[str], kind: str) -> None:
    if word not in known:
        near = difflib.get_close_matches(word.lower(), known, 1)
        hint = f"Did you mean {near[0]!r}?" if near else f"Use one of: {', '.join(known)}."
        raise Mistake(word.line, f"{word[:60]!r} is not a {kind}. {hint}")


def fields_of(value: Value, known: Collection[str] | None = None) -> Pairs:
    if is_null(value):
        return Pairs()
    if not isinstance(value, Pairs):
        raise Mistake(value.line, _EXPECTED_FIELDS)
    for name in value if known is not None else ():
        require_known(name, known or (), "field here")
    return value


class Fields(BaseModel, frozen=True, arbitrary_types_allowed=True):
    """A mapping in a file. A field that is not declared is a mistake."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, value: Value) -> object:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        return fields_of(cls.from_text(value) if isinstance(value, Scalar) else value, known)

    @classmethod
    def from_text(cls, text: Scalar) -> Value:
        """The fields that bare text stands for, where there is such a short form."""
        return text


def _seconds(text: object) -> float:
    found = _DURATION.fullmatch(text) if isinstance(text, str) else None
    if not found:
        raise ValueError("Expected a time with its unit, such as 800ms or 1.5s.")
    duration_s = float(found[1]) / (1000 if found[2].lower() == "ms" else 1)
    if duration_s > MAX_DURATION_S:
        raise ValueError(f"A time is at most {MAX_DURATION_S}s.")
    return duration_s


def _count(text: object) -> object:
    if not (isinstance(text, str) and re.fullmatch(r"[0-9]{1,9}", text)):
        raise ValueError("Expected a whole number.")
    return text


Seconds = Annotated[float, BeforeValidator(_seconds)]
Count = Annotated[int, BeforeValidator(_count)]


def json_object(
    value: Value, known: Collection[str] | None = None, text_fields: Container[str] = _TEXT_FIELDS
) -> dict[str, Any]:
    """Fields of an event. A value is text unless JSON would spell it that way."""
    fields = fields_of(value, known).items()
    return {str(name): _json(part, name, text_fields) for name, part in fields}


def _json(value: Value, name: str, text_fields: Container[str]) -> object:
    if isinstance(value, Pairs):
        return json_object(value, None, text_fields)
    if isinstance(value, Items):
        return [_json(item, "", text_fields) for item in value]
    if is_null(value):
        return None
    is_literal = value.lower() in ("true", "false") or _JSON_NUMBER.fullmatch(value)
    is_text = value.is_quoted or name in text_fields
    return json.loads(value.lower()) if is_literal and not is_text else str(value)
