"""How a `session` object names an agent, and gives values for its variables."""

from antiphon_server.agents.directory import AgentDirectory
from antiphon_server.session.errors import Refused
from antiphon_server.transports.common.parsing import Json

_VARIABLES = "session.prompt.variables"


def agent_named(agents: AgentDirectory, session: object) -> str | None:
    """By `model`, or by the `id` of `prompt`, which OpenAI's types require beside variables."""
    fields = session if isinstance(session, dict) else {}
    prompt = fields.get("prompt")
    names = (fields.get("model"), prompt.get("id") if isinstance(prompt, dict) else None)
    return next((name for name in names if isinstance(name, str) and name in agents.by_name), None)


def variables_in(session: Json) -> dict[str, str]:
    """Raises `Refused`."""
    prompt = session.get("prompt") or {}
    given = prompt.get("variables") or {} if isinstance(prompt, dict) else None
    if not isinstance(given, dict):
        message = f"Invalid type for '{_VARIABLES}': expected an object."
        raise Refused("invalid_type", message, _VARIABLES)
    values = {}
    for name, value in given.items():
        text = value.get("text") if isinstance(value, dict) else value
        if not isinstance(text, str):
            param = f"{_VARIABLES}.{name[:80]}"
            raise Refused("invalid_type", f"Invalid type for '{param}': expected text.", param)
        values[name] = text
    return values
