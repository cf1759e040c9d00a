"""The settings that a caller starts with: an agent's if it names one, and else its own."""

from collections.abc import Mapping

from antiphon_server.agents.variables import require_declared
from antiphon_server.http.access import Caller
from antiphon_server.records.recording import opted_out_var
from antiphon_server.runtime.service import Service
from antiphon_server.session.agent import Agent
from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import SessionSettings
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.realtime.agent_choice import agent_named, variables_in
from antiphon_server.transports.realtime.session_object import initial_settings, merge_settings

_VARIABLE_PREFIX = "var."


def chosen_settings(
    service: Service,
    caller: Caller,
    query: Mapping[str, str],
    session: Json,
    *,
    defaults: Json | None = None,
    offered: Mapping[str, str] | None = None,
) -> SessionSettings:
    """From a protocol's `defaults`, then a client secret, then `session`. Raises `Refused`.

    `offered` holds values that the server knows, such as the caller's number, for an agent that
    has variables of those names.
    """
    agent = chosen_agent(service, caller, query, session, offered)
    transcription = query.get("intent") == "transcription"
    settings = initial_settings(service, _model(query), transcription=transcription, agent=agent)
    opt_out = {"record": False} if opted_out_var.get() else None
    for update in filter(None, (defaults, opt_out, caller.grant and caller.grant.session, session)):
        settings = merge_settings(settings, update)
    return settings


def chosen_agent(
    service: Service,
    caller: Caller,
    query: Mapping[str, str],
    session: Json,
    offered: Mapping[str, str] | None = None,
) -> Agent | None:
    """Only a key may fill in variables, because they become part of the instructions."""
    agents, (key_name, grant) = service.agents, caller
    given = {
        param.removeprefix(_VARIABLE_PREFIX): value
        for param, value in query.items()
        if param.startswith(_VARIABLE_PREFIX)
    }
    if given and grant:
        message = "A client secret's holder cannot set variables. Give them when it is issued."
        raise Refused("variables_need_key", message)
    if grant and grant.agent:
        return agents.require(grant.agent, key_name, grant.variables)
    places = (session, grant and grant.session, {"model": _model(query)})
    name = next(filter(None, (agent_named(agents, place) for place in places)), None)
    if name is None:
        if given:
            raise Refused(
                "model_not_found", "Only an agent takes variables, and 'model' names none."
            )
        return None
    given = {} if grant else given | variables_in(session)
    require_declared(agents.find(name, key_name), given)
    return agents.require(name, key_name, {**(offered or {}), **given})


def _model(query: Mapping[str, str]) -> str | None:
    return query.get("model") or query.get("deployment")
