"""The `session` object and the audio formats of vLLM-Omni's dialect."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pybase64

from antiphon_engine.audio import pcm
from antiphon_engine.audio.pcm import G711_RATE_HZ, LISTEN_RATE_HZ, Encoding
from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import AudioFormat
from antiphon_server.transports.common.parsing import Json, decode_base64, validate

_FLOATS = "pcm_f32le"
_ENCODINGS: dict[str, Encoding] = {
    "pcm16": "audio/pcm",
    _FLOATS: "audio/pcm",
    "g711_ulaw": "audio/pcmu",
    "g711_alaw": "audio/pcma",
}
_ALIASES = {
    "pcm": "pcm16",
    "pcm_s16le": "pcm16",
    "s16le": "pcm16",
    "audio/pcm": "pcm16",
    "audio/pcmu": "g711_ulaw",
    "audio/pcma": "g711_alaw",
}
# Their `max_output_tokens` caps each second of a reply, so it is not carried over.
_SAME_IN_GA = ("type", "model", "instructions", "output_modalities", "tools", "tool_choice")
_CAPABILITIES = {
    "chunk_period_ms": 1000,
    "supports_barge_in": True,
    "supports_input_append": True,
    "supports_audio_truncate": True,
    "supports_session_resume": True,
}


@dataclass(frozen=True, slots=True)
class WireFormat:
    name: str
    pcm_rate_hz: int

    @property
    def rate_hz(self) -> int:
        return self.pcm_rate_hz if _ENCODINGS[self.name] == "audio/pcm" else G711_RATE_HZ

    def to_ga(self) -> Json:
        return {"type": _ENCODINGS[self.name], "rate": self.pcm_rate_hz}

    def changed(self, name: Any, rate_hz: Any, param: str) -> "WireFormat":
        """With the name (or GA format object) and the rate that a client gave, if any."""
        if isinstance(name, dict):
            name, rate_hz = name.get("type"), name.get("rate") or rate_hz
        name = self.name if name is None else str(name).lower()
        name = _ALIASES.get(name, name)
        if name not in _ENCODINGS:
            message = f"Unsupported audio format {name[:40]!r}. Use {', '.join(_ENCODINGS)}."
            raise Refused("unsupported_audio_format", message, param)
        if rate_hz in (None, self.pcm_rate_hz) or _ENCODINGS[name] != "audio/pcm":
            return WireFormat(name, self.pcm_rate_hz)
        return WireFormat(name, validate(AudioFormat, {"rate": rate_hz}, param).rate)

    def from_client(self, encoded: object) -> object:
        if self.name != _FLOATS:
            return encoded
        data = decode_base64(encoded, "audio")
        if len(data) % 4:
            raise Refused("bad_audio", f"{_FLOATS} audio takes 4 bytes a sample.", "audio")
        wave = np.nan_to_num(np.frombuffer(data, "<f4")).clip(-1, 1)
        return pybase64.b64encode_as_string(pcm.encode(pcm.from_float(wave), "audio/pcm"))

    def to_client(self, encoded: str) -> str:
        if self.name != _FLOATS:
            return encoded
        wave = pcm.to_float(pcm.decode(pybase64.b64decode(encoded), "audio/pcm"))
        return pybase64.b64encode_as_string(wave.astype("<f4").tobytes())


@dataclass(frozen=True, slots=True)
class Formats:
    input: WireFormat = WireFormat("pcm16", LISTEN_RATE_HZ)
    output: WireFormat = WireFormat("pcm16", 24_000)

    def changed(self, session: Json) -> "Formats":
        heard, said = _audio_side(session, "input"), _audio_side(session, "output")
        return Formats(
            self.input.changed(
                heard.get("format") or session.get("input_audio_format"),
                heard.get("sample_rate_hz") or session.get("sample_rate_hz"),
                "session.input_audio_format",
            ),
            self.output.changed(
                said.get("format") or session.get("output_audio_format"),
                said.get("sample_rate_hz"),
                "session.output_audio_format",
            ),
        )


def object_at(parent: Json, key: str) -> Json:
    value = parent.get(key)
    if not isinstance(value, dict | None):
        raise Refused("invalid_type", f"Invalid type for '{key}': expected an object.", key)
    return value or {}


def _audio_side(session: Json, side: str) -> Json:
    return object_at(object_at(session, "audio"), side)


def _renamed(source: Json, **names: str) -> Json:
    return {new: source[old] for new, old in names.items() if old in source}


def to_ga_session(session: Json, formats: Formats) -> Json:
    """vLLM-Omni's session fields as GA ones.

    Also serves for the `response` of a `response.create`.
    """
    heard = _renamed(
        session, turn_detection="turn_detection", transcription="input_audio_transcription"
    )
    said = _renamed(session, voice="voice", speed="speed")
    return {
        **_renamed(session, output_modalities="modalities"),
        **{name: session[name] for name in _SAME_IN_GA if name in session},
        **_renamed(object_at(session, "extra_body"), ref_audio="ref_audio"),
        **_renamed(session, ref_audio="ref_audio"),
        "audio": {
            "input": heard | _audio_side(session, "input") | {"format": formats.input.to_ga()},
            "output": said | _audio_side(session, "output") | {"format": formats.output.to_ga()},
        },
    }


def from_ga_session(session: Json, formats: Formats) -> Json:
    detection = session["audio"]["input"]["turn_detection"]
    interrupts = detection and detection["interrupt_response"]
    spoken = "audio" in session.get("output_modalities", ())
    return session | {
        "modalities": ["audio", "text"] if spoken else ["text"],
        "input_audio_format": formats.input.name,
        "output_audio_format": formats.output.name,
        "sample_rate_hz": formats.input.rate_hz,
        "voice": session["audio"].get("output", {}).get("voice"),
        "turn_detection": detection,
        "overlap_policy": "barge_in_on_speech" if interrupts else "listen_only",
        "playback_commit_policy": "ack_only",
        "capabilities": _CAPABILITIES,
    }
