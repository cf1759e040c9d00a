"""What a key may see of an agent's call: no more than the call's own client was told."""

from antiphon_server.records.layout import Json

_CLIENTS_SETTINGS = ("type", "model", "output_modalities", "audio", "include")
_CALLERS_NOTES = ("call_answered", "key_pressed", "connection_lost")


def without_agents_parts(detail: Json) -> Json:
    """It names what is kept, so that a field that is added later is private until it is listed."""
    settings = {name: detail["settings"].get(name) for name in _CLIENTS_SETTINGS}
    audio_input = settings["audio"]["input"]
    transcription = audio_input["transcription"] and {
        name: audio_input["transcription"].get(name) for name in ("model", "language")
    }
    settings["audio"] = settings["audio"] | {
        "input": audio_input | {"transcription": transcription}
    }
    return detail | {
        "withheld": True,
        "settings": settings,
        "messages": [message for message in detail["messages"] if message["role"] != "system"],
        "tools": [_withheld(tool) if tool["private"] else tool for tool in detail["tools"]],
        "notes": [_shown(note) for note in detail["notes"]],
    }


def _shown(note: Json) -> Json:
    return (
        note if note["type"] in _CALLERS_NOTES else {"type": note["type"], "at_ms": note["at_ms"]}
    )


def _withheld(tool: Json) -> Json:
    blanks = {"name": "(private)", "arguments": "", "output": None, "server": "(private)"}
    return tool | blanks | {"error": tool["error"] and "The tool failed."}
