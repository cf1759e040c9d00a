"""The `{{name}}` places in an agent's texts, and the values that fill them."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from antiphon_server.session.agent import Agent
from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MAX_TEXT_CHARS

MAX_VALUE_CHARS = 8000
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
PLACE = re.compile(rf"\{{\{{ *({NAME.pattern}) *\}}\}}")


def filled(agent: Agent, given: Mapping[str, str]) -> Agent:
    """The agent for one session. Names that it does not declare are left out. Raises `Refused`."""
    values = {}
    for name, default in agent.variables.items():
        if (value := given.get(name, default)) is None:
            message = f"The agent {agent.name!r} needs a value for its variable {name!r}."
            raise Refused("missing_variable", message, f"variables.{name}")
        if len(value) > MAX_VALUE_CHARS:
            message = f"The value of {name!r} holds at most {MAX_VALUE_CHARS} characters."
            raise Refused("invalid_value", message, f"variables.{name}")
        values[name] = value
    session: dict[str, Any] = dict(agent.session)
    session["instructions"] = fill(session.get("instructions", ""), values)
    return dataclasses.replace(
        agent,
        session=session,
        greeting=fill(agent.greeting, values).strip(),
        holding_phrase=fill(agent.holding_phrase, values).strip(),
        variables=values,
    )


def require_declared(agent: Agent, given: Mapping[str, str]) -> None:
    """A misspelt name would otherwise leave its variable at the default. Raises `Refused`."""
    for name in given:
        if name not in agent.variables:
            known = ", ".join(agent.variables) or "none"
            message = f"The agent {agent.name!r} has no variable {name[:80]!r}. It has: {known}."
            raise Refused("unknown_variable", message, f"variables.{name[:80]}")


def fill(text: str, values: Mapping[str, str]) -> str:
    """In one pass, so a value that looks like a place stays as it is. Raises `Refused`."""
    added_chars = sum(len(values[place[1]]) - len(place[0]) for place in PLACE.finditer(text))
    if len(text) + added_chars > MAX_TEXT_CHARS:
        message = f"With these values, a text of the agent is over {MAX_TEXT_CHARS} characters."
        raise Refused("invalid_value", message, "variables")
    return PLACE.sub(lambda place: values[place[1]], text)
