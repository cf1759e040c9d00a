"""The `session` object: merging a client's update into the settings, and echoing them whole."""

import orjson

from antiphon_server.agents.locks import clients_part
from antiphon_server.runtime.service import Service
from antiphon_server.session.agent import Agent
from antiphon_server.session.errors import Refused
from antiphon_server.session.ignored import naming, unknown_fields
from antiphon_server.session.limits import MAX_SETTINGS_BYTES, MIB
from antiphon_server.session.settings import AnyTool, AudioFormat, FunctionTool, SessionSettings
from antiphon_server.transports.common.parsing import Json, missing, validate

# Where null means "off". Elsewhere it means "no change": clients send it for unset fields.
_NULLABLE = frozenset(
    {
        "idle_timeout_ms",
        "include",
        "keywords",
        "language",
        "languages",
        "noise_reduction",
        "prompt",
        "ref_audio",
        "tracing",
        "transcription",
        "turn_detection",
    }
)
# Ignoring these would leave a beta client with a session that silently differs from its request.
_BETA_FIELDS = {
    "input_audio_format": "audio.input.format",
    "input_audio_transcription": "audio.input.transcription",
    "max_response_output_tokens": "max_output_tokens",
    "modalities": "output_modalities",
    "output_audio_format": "audio.output.format",
    "turn_detection": "audio.input.turn_detection",
    "voice": "audio.output.voice",
}
# Beta fields that mean just what their GA fields do. Some clients still send them.
_MOVED_FIELDS = {
    "speed": ("output", "speed"),
    "input_audio_noise_reduction": ("input", "noise_reduction"),
}
# OpenAI runs these without turn detection, so their clients commit and never say so.
_MANUAL_TURN_MODELS = ("gpt-realtime-whisper", "gpt-live-transcribe")


def merge_settings(
    settings: SessionSettings, update: object, param: str = "session"
) -> SessionSettings:
    if update is None:
        raise missing(param)
    if not isinstance(update, dict):
        raise Refused("invalid_type", f"Invalid type for '{param}': expected an object.", param)
    for old, new in _BETA_FIELDS.items():
        if update.get(old) is not None or (old == "turn_detection" and old in update):
            message = f"Unknown parameter: '{param}.{old}'. The GA API calls it '{param}.{new}'."
            raise Refused("unknown_parameter", message, f"{param}.{old}")
    for old, (side, new) in _MOVED_FIELDS.items():
        if update.get(old) is not None:
            rest = {key: value for key, value in update.items() if key != old}
            update = _merge({"audio": {side: {new: update[old]}}}, rest)
    if settings.agent:
        update, overruled = clients_part(update, settings.agent)
        settings = naming(settings, overruled)
    fields = _merge(settings.model_dump(), update)
    fields["ignored"] = settings.ignored
    if settings.record is False:
        fields["record"] = False  # What was not recorded cannot be brought back.
    merged = validate(SessionSettings, fields, param)
    if not settings.agent and _implies_manual_turns(settings, merged, update):
        fields["audio"]["input"]["turn_detection"] = None
        merged = validate(SessionSettings, fields, param)
    if len(orjson.dumps(merged.model_dump(), default=str)) > MAX_SETTINGS_BYTES:
        message = f"A session's settings hold at most {MAX_SETTINGS_BYTES // MIB} MiB."
        raise Refused("session_too_large", message, param)
    return naming(merged, unknown_fields(update, merged)).for_agent(settings.agent)


def _merge(current: Json, update: Json) -> Json:
    merged = dict(current)
    for key, value in update.items():
        old = current.get(key)
        if isinstance(value, dict):
            old = old if isinstance(old, dict) else {}
            # Only what has kinds, such as a format, starts afresh when another kind is named.
            is_new_kind = "type" in old and value.get("type") not in (None, old["type"])
            merged[key] = _merge({} if is_new_kind else old, value)
        elif value is not None or key in _NULLABLE:
            merged[key] = value
    return merged


def _implies_manual_turns(old: SessionSettings, new: SessionSettings, update: Json) -> bool:
    before, after = old.audio.input.transcription, new.audio.input.transcription
    return (
        new.type == "transcription"
        and after is not None
        and (after.model or "").startswith(_MANUAL_TURN_MODELS)
        and (before is None or before.model != after.model)
        and "turn_detection" not in ((update.get("audio") or {}).get("input") or {})
    )


def render_format(audio_format: AudioFormat) -> Json:
    return audio_format.model_dump(exclude=None if audio_format.type == "audio/pcm" else {"rate"})


def _render_tool(tool: AnyTool) -> Json:
    if isinstance(tool, FunctionTool):
        return tool.model_dump()
    return tool.model_dump(mode="json", exclude_none=True, exclude={"authorization", "headers"})


def render_session(session_id: str, settings: SessionSettings) -> Json:
    session = settings.model_dump(exclude={"ref_audio"})
    if settings.temperature is None:
        del session["temperature"]  # The GA object has no such field.
    session["tools"] = [_render_tool(tool) for tool in settings.tools]
    if settings.record is None:
        del session["record"]
    audio = session["audio"]
    audio["input"]["format"] = render_format(settings.audio.input.format)
    audio["output"]["format"] = render_format(settings.audio.output.format)
    if transcription := settings.audio.input.transcription:
        # Pipecat fails on a field that it does not know here, even a null one.
        audio["input"]["transcription"] = transcription.model_dump(exclude_none=True)
    if settings.agent:
        session |= {"instructions": "", "tools": [], "tool_choice": "auto"}
        for name in ("prompt", "keywords"):
            (audio["input"]["transcription"] or {}).pop(name, None)
    if settings.type == "realtime":
        return {"id": session_id, "object": "realtime.session", **session}
    return {
        "id": session_id,
        "object": "realtime.transcription_session",
        "type": settings.type,
        "audio": {"input": audio["input"]},
        "include": settings.include,
    }


def initial_settings(
    service: Service,
    model: str | None = None,
    *,
    transcription: bool = False,
    agent: Agent | None = None,
) -> SessionSettings:
    """The settings that a session starts with.

    Any `model` from a session's URL is taken, and stands for the models that are running.

    An `agent`, from `AgentDirectory.choose`, takes the place of `model` and `transcription`.
    """
    if agent:
        named = {**agent.session, "model": agent.name}
        return merge_settings(initial_settings(service), named).for_agent(agent)
    listening_model = service.engine.info.models[0].name[-200:] if service.started else "antiphon"
    model = model or listening_model
    defaults = SessionSettings(type="transcription" if transcription else "realtime")
    transcriber = model if transcription else listening_model
    audio = {
        "input": {"transcription": {"model": transcriber}},
        "output": {"voice": service.config.tts_voice},
    }
    return merge_settings(defaults, {"model": model, "audio": audio})
