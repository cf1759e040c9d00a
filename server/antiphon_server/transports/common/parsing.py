"""From what a caller sent to checked values, with errors that name the field."""

import asyncio
from typing import Any, TypeAlias, TypeVar

import orjson
import pybase64
from pydantic import BaseModel, ValidationError

from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import (
    MAX_APPEND_BYTES,
    MAX_EVENT_BYTES,
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
    MIB,
)

Json: TypeAlias = dict[str, Any]
ModelT = TypeVar("ModelT", bound=BaseModel)

_SLICE_CHARS = 1 << 18
_FROM_URL_ALPHABET = bytes.maketrans(b"-_", b"+/")


async def parse_object(message: str | bytes) -> Json:
    if len(message) > MAX_EVENT_BYTES:
        raise Refused("event_too_large", f"An event holds at most {MAX_EVENT_BYTES // MIB} MiB.")
    if len(message) > MAX_JSON_VALUES:
        await _check_values(message)
    try:
        event = orjson.loads(message)
    except orjson.JSONDecodeError as error:
        hint = " Audio goes as base64 in a text event." if isinstance(message, bytes) else ""
        raise Refused("invalid_json", f"The event is not valid JSON: {error}.{hint}") from None
    if not isinstance(event, dict):
        raise Refused("invalid_event", "An event must be a JSON object.")
    if len(message) > _SLICE_CHARS:
        await asyncio.sleep(0)
    _check_depth(event)
    return event


async def _check_values(message: str | bytes) -> None:
    """Refuse an event with too many JSON values.

    Before parsing, which cannot be paused. Other sessions get a turn after each slice.
    """
    text = message.decode("latin-1") if isinstance(message, bytes) else message
    values, start, in_string = 0, 0, False
    while start < len(text):
        piece = text[start : start + _SLICE_CHARS]
        if "\\" in piece:
            piece = piece.replace("\\\\", "").replace('\\"', "")
        # A backslash at the end takes the next slice's first character with it.
        start += _SLICE_CHARS + piece.endswith("\\")
        parts = piece.split('"') if '"' in piece else [piece]
        values += sum(map("".join(parts[in_string::2]).count, ",[{"))
        in_string ^= len(parts) % 2 == 0
        if values > MAX_JSON_VALUES:
            message = f"An event holds at most {MAX_JSON_VALUES} JSON values."
            raise Refused("event_too_large", message)
        await asyncio.sleep(0)


def _check_depth(event: Json) -> None:
    level: list[Any] = [event]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return
    raise Refused("event_too_deep", f"An event's JSON nests at most {MAX_JSON_DEPTH} levels deep.")


def decode_base64(value: object, param: str) -> bytes:
    if value is None:
        raise missing(param)
    if not isinstance(value, str):
        raise Refused("invalid_type", f"Invalid type for '{param}': expected base64 text.", param)
    try:
        return pybase64.b64decode(value, validate=True)
    except ValueError:
        pass
    # Some encoders wrap lines, leave off the padding or use the URL alphabet.
    try:
        bare = value.encode("ascii").translate(_FROM_URL_ALPHABET, b" \t\n\r\f\v").rstrip(b"=")
        return pybase64.b64decode(bare + b"=" * (-len(bare) % 4), validate=True)
    except ValueError:
        raise Refused("invalid_value", f"Invalid '{param}': not valid base64.", param) from None


def audio_of(append: Json) -> bytes:
    data = decode_base64(append.get("audio"), "audio")
    if len(data) > MAX_APPEND_BYTES:
        message = f"One append holds at most {MAX_APPEND_BYTES // MIB} MiB of audio."
        raise Refused("audio_too_large", message, "audio")
    return data


def missing(param: str) -> Refused:
    return Refused("missing_required_parameter", f"Missing required parameter: '{param}'.", param)


def validate(model: type[ModelT], value: object, prefix: str = "") -> ModelT:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        # Of a union's complaints, the deepest comes from the branch that the client meant.
        problems = [
            (_path(prefix, value, problem["loc"], problem["type"]), problem)
            for problem in error.errors(include_url=False, include_input=False)
        ]
        first = problems[0][0]
        param, problem = max(
            (pair for pair in problems if pair[0].startswith(first)),
            key=lambda pair: (len(pair[0]), pair[1]["type"] == "value_error"),
        )
    if problem["type"] == "union_tag_not_found":
        raise missing(f"{param}.type")
    if problem["type"] == "missing":
        raise missing(param)
    if problem["type"] == "union_tag_invalid":
        param += ".type"
    code = "invalid_type" if problem["type"].endswith(("_type", "_parsing")) else "invalid_value"
    reason = problem["msg"].removeprefix("Value error, ")[:300]
    raise Refused(code, f"Invalid '{param}': {reason}.", param)


def _path(prefix: str, value: Any, location: tuple[int | str, ...], kind: str) -> str:
    """The field's path as the client wrote it, without the names of union branches."""
    path = prefix
    for index, step in enumerate(location):
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and (
            step in value or (kind == "missing" and index == len(location) - 1)
        ):
            path, value = f"{path}.{step}", value.get(step)
    return path.removeprefix(".")
