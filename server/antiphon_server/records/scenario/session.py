"""A recorded session's settings, as the shortest `session` object that gives them again."""

from antiphon_server.records.layout import Json
from antiphon_server.session.settings import SessionSettings

_DEFAULTS = SessionSettings().model_dump()
# Any model's name will do, and a record keeps no reference voice.
_NOT_REPLAYED = ("model", "record", "ref_audio")
_CLIENTS_PART_OF_AN_AGENT = ("model", "prompt", "output_modalities")


def session_of(detail: Json) -> Json:
    settings = detail["settings"]
    if not detail["agent"]:
        return changes(_DEFAULTS, settings)
    heard = {name: settings["audio"]["input"][name] for name in ("format", "turn_detection")}
    own = {name: settings.get(name) for name in _CLIENTS_PART_OF_AN_AGENT}
    session = _changed(_DEFAULTS, own | {"audio": {"input": heard}})
    return session | {"model": detail["agent"]}


def changes(old: Json, new: Json) -> Json:
    """The update that leads from one state of a session to another."""
    return _changed(_replayable(old), _replayable(new))


def _replayable(settings: Json) -> Json:
    """A scenario expects transcripts, so it turns them on even if the call had them off."""
    heard = settings["audio"]["input"]
    hints = {**(heard["transcription"] or {}), "model": None}
    audio = settings["audio"] | {"input": heard | {"transcription": hints}}
    return {name: part for name, part in settings.items() if name not in _NOT_REPLAYED} | {
        "audio": audio
    }


def _changed(old: Json, new: Json) -> Json:
    changed: Json = {}
    for name, value in new.items():
        before = old.get(name)
        if value == before:
            continue
        if isinstance(value, dict) and isinstance(before, dict):
            kind = {"type": value["type"]} if "type" in value else {}
            is_same_kind = before.get("type") == value.get("type")
            if inner := _changed(before if is_same_kind else {}, value):
                changed[name] = kind | inner
        elif isinstance(value, list):
            changed[name] = [_without_nulls(item) for item in value]
        else:
            changed[name] = _without_nulls(value)
    return changed


def _without_nulls(value: object) -> object:
    """Only at the top, since null is a value in a tool's schema."""
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value
