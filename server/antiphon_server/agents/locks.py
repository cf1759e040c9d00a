"""Which of a client's settings count in an agent's session.

The rest are ignored and not refused, because stock clients always send their own.
"""

from collections.abc import Mapping
from typing import Any

from antiphon_server.session.agent import Agent
from antiphon_server.session.settings import SessionSettings

CLIENTS_FIELDS = frozenset({"audio", "include", "output_modalities"})
"""All that a client may set, where the agent's file has not. Any new field is the agent's."""
AGENT_DECIDES = "the agent decides it"
# These choose the agent, so to name them as ignored would mislead.
_CHOOSING_FIELDS = ("model", "prompt", "type")


def clients_part(update: Mapping[str, Any], agent: Agent) -> tuple[dict[str, Any], dict[str, str]]:
    """What counts of an update, and the paths of what does not, each with its reason."""
    locked: dict[str, Any] = dict.fromkeys(SessionSettings.model_fields.keys() - CLIENTS_FIELDS)
    locked |= agent.session
    audio = locked.get("audio", {})
    # The greeting may come before a client's first update, and the voice must not then change.
    locked["audio"] = audio | {"output": audio.get("output", {}) | {"voice": None}}
    ignored: list[str] = []
    kept = _without(update, locked, "", ignored)
    return kept, {path: AGENT_DECIDES for path in ignored if path not in _CHOOSING_FIELDS}


def _without(
    update: Mapping[str, Any], locked: Mapping[str, Any], prefix: str, ignored: list[str]
) -> dict[str, Any]:
    kept = {}
    for name, value in update.items():
        path, own = prefix + name, locked.get(name)
        # A format belongs to the connection.
        if name not in locked or path in ("audio.input.format", "audio.output.format"):
            kept[name] = value
        elif path.startswith("audio") and isinstance(value, dict) and isinstance(own, dict):
            kept[name] = _without(value, own, f"{path}.", ignored)
        elif value is not None or name == "turn_detection":
            ignored.append(path)
    return kept
