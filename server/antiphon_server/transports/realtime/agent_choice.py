"""How a `session` object names an agent, and gives values for its variables."""

from antiphon_server.agents.directory import AgentDirectory
from antiphon_server.agents.locks import CLIENTS_FIELDS
from antiphon_server.agents.variables import require_declared
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import SessionSettings
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.realtime.session_object import initial_settings, merge_settings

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


def updated_settings(
    service: Service, key_name: str, settings: SessionSettings, session: object, *, has_key: bool
) -> SessionSettings:
    """The settings after a `session.update`, which may name an agent. Raises `Refused`.

    OpenAI's Agents SDKs name their model nowhere else.
    """
    name = None if settings.agent else agent_named(service.agents, session)
    if name and isinstance(session, dict):
        given = variables_in(session) if has_key else {}
        require_declared(service.agents.find(name, key_name), given)
        agent = service.agents.require(name, key_name, given)
        if service.recording and settings.record is False and agent.session.get("record", True):
            message = "This agent's calls are recorded, and this session has opted out."
            raise Refused("recording_required", message, "session.model")
        so_far = settings.model_dump(
            include=set(CLIENTS_FIELDS), exclude={"audio": {"output": {"voice"}}}
        )
        settings = merge_settings(initial_settings(service, agent=agent), so_far)
    return merge_settings(settings, session)
