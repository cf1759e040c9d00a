"""The `session` of an agent's file, checked more strictly than a client's.

A client may send fields that the server does not know. In a file, such a field is a slip.
"""

from typing import Any

from pydantic import BaseModel

from antiphon_server.agents.tool_fields import complete_mcp_tools
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.yaml_file import (
    Items,
    Mistake,
    Pairs,
    Scalar,
    Value,
    fields_of,
    json_object,
    validated,
)

# Where null means "off". Elsewhere it stands for a field that was left empty.
_MAY_BE_OFF = ("turn_detection", "transcription", "noise_reduction", "idle_timeout_ms")
_FREE_FORM = ("parameters", "tracing")


def read_session(value: Value) -> dict[str, Any]:
    """The fields that the file sets. Raises `Mistake`."""
    fields = _without_empty(json_object(value))
    if "model" in fields:
        message = "The file's name is the model's name, so leave out `model`."
        raise Mistake(fields_of(value)[Scalar("model")].line, message)
    audio = fields.get("audio")
    heard = audio.get("input") if isinstance(audio, dict) else None
    if isinstance(heard, dict) and isinstance(detection := heard.get("turn_detection"), dict):
        detection.setdefault("type", "server_vad")
    complete_mcp_tools(fields.get("tools"), fields_of(value).get(Scalar("tools")))
    _refuse_unknown(validated(SessionSettings, value, fields), value)
    return fields


def _without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_empty(part) if isinstance(part, dict) and name not in _FREE_FORM else part
        for name, part in fields.items()
        if part is not None or name in _MAY_BE_OFF
    }


def _refuse_unknown(checked: object, written: Value) -> None:
    if isinstance(checked, BaseModel) and isinstance(written, Pairs):
        for name, part in fields_of(written, type(checked).model_fields).items():
            _refuse_unknown(getattr(checked, name), part)
    elif isinstance(checked, list) and isinstance(written, Items):
        for item, part in zip(checked, written, strict=True):
            _refuse_unknown(item, part)
