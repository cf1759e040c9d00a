"""Fields that a client sends and that have no effect here.

Stock clients send them and must go on working, so they are not refused. They are taken out of the
settings, so that nothing is echoed as on, and are named in `SessionSettings.ignored`.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from antiphon_engine.contract.engine import Control, EngineInfo
from antiphon_server.session.settings import SessionSettings

MAX_IGNORED_FIELDS = 64
UNSUPPORTED = "not supported"

_FIELD_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
# A client may send back the object that it was given. OpenAI does nothing with these either.
_ECHOED_FIELDS = ("id", "object", "status", "expires_at")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
_HINTS = "audio.input.transcription"
_FIELDS_OF_CONTROL: dict[Control, tuple[str, ...]] = {
    "hints": tuple(
        f"{_HINTS}.{name}"
        for name in ("language", "languages", "prompt", "keywords", "temperature")
    ),
    "temperature": ("temperature",),
    "reasoning": ("reasoning",),
    "voice": ("audio.output.voice",),
    "speed": ("audio.output.speed",),
    "reply_length": ("max_output_tokens",),
}


def unknown_fields(given: object, parsed: BaseModel, prefix: str = "") -> dict[str, str]:
    """What was set in the JSON `given` and has no place in the model that was made from it."""
    paths = _lost_paths(given, parsed.model_dump(), prefix)
    return dict.fromkeys(itertools.islice(paths, MAX_IGNORED_FIELDS), UNSUPPORTED)


def naming(settings: SessionSettings, reasons: Mapping[str, str]) -> SessionSettings:
    """The settings, with more fields named as ignored."""
    ignored = itertools.islice((settings.ignored | dict(reasons)).items(), MAX_IGNORED_FIELDS)
    return settings.model_copy(update={"ignored": dict(ignored)}) if reasons else settings


def in_effect(settings: SessionSettings, engine: EngineInfo) -> SessionSettings:
    """The settings, with each one that this engine would not act on put back to its default."""
    reasons = {}
    for path, reason in _without_effect(settings, engine):
        changed = _reset(settings, path.split("."))
        if changed is not settings:
            settings, reasons[path] = changed, reason
    return naming(settings, reasons)


def _without_effect(settings: SessionSettings, engine: EngineInfo) -> Iterator[tuple[str, str]]:
    for model in engine.models:
        for control in sorted(model.ignores):
            for path in _FIELDS_OF_CONTROL[control]:
                yield path, f"{model.name} does not take it"
    if engine.tools == "ignored":
        for path in ("tools", "tool_choice", "parallel_tool_calls"):
            yield path, "tools need a chat server at --llm-url"
    yield "include", UNSUPPORTED
    yield "tracing", "traces are set up on the server"
    if not isinstance(settings.truncation, str):
        yield "truncation", "a retention ratio acts as 'auto'"
    if settings.reasoning and settings.reasoning.effort not in (None, *_EFFORTS):
        yield "reasoning", f"the effort must be one of {', '.join(_EFFORTS)}"
    heard = settings.audio.input
    if not heard.is_near_field:
        yield "audio.input.noise_reduction", "only near_field has an effect"
    if hints := heard.transcription:
        if len(hints.languages or ()) > 1:
            yield f"{_HINTS}.languages", "the language is detected unless exactly one is given"
        if "diarize" in (hints.model or ""):
            yield f"{_HINTS}.model", "speakers are not told apart by their voices"


def _reset(model: Any, path: list[str]) -> Any:
    """The same object if the field is unset already."""
    name, *rest = path
    value = getattr(model, name)
    default = type(model).model_fields[name].default
    if value is None or not (rest or (value and value != default)):
        return model
    new = _reset(value, rest) if rest else default
    return model if new is value else model.model_copy(update={name: new})


def _lost_paths(given: object, kept: object, prefix: str) -> Iterator[str]:
    if isinstance(given, list) and isinstance(kept, list):
        for pair in zip(given, kept, strict=False):
            yield from _lost_paths(*pair, prefix)
    elif isinstance(given, dict) and isinstance(kept, dict):
        for name, value in given.items():
            if name in kept:
                yield from _lost_paths(value, kept[name], f"{prefix}{name}.")
            elif value is not None and name not in _ECHOED_FIELDS:
                # The name goes into the log, so only a plain one is repeated.
                yield prefix + (name if _FIELD_NAME.fullmatch(name) else "?")
