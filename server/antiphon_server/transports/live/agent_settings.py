"""A Live session that an agent answers."""

from antiphon_server.agents.locks import AGENT_DECIDES
from antiphon_server.session.ignored import naming
from antiphon_server.session.settings import FunctionTool, SessionSettings

_CLIENTS_WISHES = ("instructions", "tools", "tool_choice", "max_output_tokens", "reasoning")


def for_agent(
    agents: SessionSettings, asked: SessionSettings, *, answers_calls: bool
) -> SessionSettings:
    """The agent's settings, with only what Live's connection needs of those that were `asked`."""
    assert agents.agent
    heard = agents.audio.input
    has_own = agents.agent.session.get("audio", {}).get("input", {}).get("turn_detection")
    # A Live client cannot commit a turn, so it is never left without turn detection.
    detection = asked.audio.input.turn_detection
    if detection and has_own:
        detection = heard.turn_detection
    heard = heard.model_copy(
        update={"format": asked.audio.input.format, "turn_detection": detection}
    )
    said = agents.audio.output.model_copy(update={"format": asked.audio.output.format})
    changes = {
        "audio": agents.audio.model_copy(update={"input": heard, "output": said}),
        "output_modalities": asked.output_modalities,
    }
    if not answers_calls:
        changes["tools"] = [tool for tool in agents.tools if not isinstance(tool, FunctionTool)]
    unset = SessionSettings()
    ignored = [name for name in _CLIENTS_WISHES if getattr(asked, name) != getattr(unset, name)]
    if asked.audio.output.voice != said.voice:
        ignored.append("audio.output.voice")
    return naming(agents.model_copy(update=changes), dict.fromkeys(ignored, AGENT_DECIDES))
