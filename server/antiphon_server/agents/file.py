"""Reads an agent's file. Users keep these, so whatever version 1 accepts it accepts for ever."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from antiphon_engine.text.reading.pronunciations import entry_fault
from antiphon_server.agents import variables
from antiphon_server.agents.session_fields import read_session
from antiphon_server.agents.tool_fields import mcp_urls, read_targets
from antiphon_server.session.agent import Agent
from antiphon_server.setup.yaml_file import (
    Fields,
    Items,
    Mistake,
    Pairs,
    Scalar,
    Value,
    fields_of,
    is_null,
    parse_yaml,
    require_version,
    validated,
)

VERSION = 1
MAX_SPOKEN_CHARS = 4096

_Words = Annotated[
    str,
    Field(max_length=MAX_SPOKEN_CHARS),
    BeforeValidator(lambda value: "" if is_null(value) else value),
]


class _File(Fields, frozen=True):
    version: str = ""
    description: _Words = ""
    session: Any = Pairs()
    greeting: _Words = ""
    pronunciations: Any = Pairs()
    keys: Any = None
    variables: Any = Pairs()
    holding_phrase: _Words = ""
    end_call: bool = False
    transfer: Any = Pairs()


def parse_agent(name: str, content: bytes) -> Agent:
    """Raises `Mistake`."""
    root = parse_yaml(content)
    if Scalar("version") in fields_of(root):
        require_version(root, VERSION, "agents")
    file = validated(_File, root)
    declared = _variables(file.variables)
    session = read_session(file.session)
    check_places(fields_of(file.session).get(Scalar("instructions")), declared)
    for spoken in ("greeting", "holding_phrase"):
        check_places(fields_of(root).get(Scalar(spoken)), declared)
    return Agent(
        name=name,
        description=file.description.strip(),
        session=session,
        greeting=file.greeting,
        pronunciations=_pronunciations(file.pronunciations),
        key_names=_key_names(file.keys),
        variables=declared,
        mcp_urls=mcp_urls(session),
        holding_phrase=file.holding_phrase,
        end_call=file.end_call,
        transfer=read_targets(file.transfer),
    )


def check_places(text: Value | None, declared: Collection[str]) -> None:
    """Each `{{name}}` in a text must be a declared variable. Raises `Mistake`."""
    if isinstance(text, Scalar):
        for place in variables.PLACE.finditer(text):
            if place[1] not in declared:
                message = f"{place[0]} is not a variable. List {place[1]} under `variables:`."
                raise Mistake(text.line_at(place.start()), message)


def _variables(value: Value) -> dict[str, str | None]:
    defaults: dict[str, str | None] = {}
    for name, default in fields_of(value).items():
        if not variables.NAME.fullmatch(name):
            message = "A variable's name has up to 64 letters, digits and _, and no digit first."
            raise Mistake(name.line, message)
        text = None if is_null(default) else validated(str, default)
        if text and len(text) > variables.MAX_VALUE_CHARS:
            message = f"A value holds at most {variables.MAX_VALUE_CHARS} characters."
            raise Mistake(default.line, message)
        defaults[str(name)] = text
    return defaults


def _pronunciations(value: Value) -> tuple[tuple[str, str], ...]:
    entries = []
    for written, said in fields_of(value).items():
        entries.append((str(written), validated(str, said)))
        if fault := entry_fault(*entries[-1]):
            raise Mistake(written.line, fault)
    return tuple(entries)


def _key_names(value: Value | None) -> frozenset[str] | None:
    if value is None:
        return None
    # An empty field could mean every key or none, and a wrong guess would let strangers in.
    if is_null(value):
        raise Mistake(value.line, "List the names of the keys, or leave `keys:` out to allow all.")
    names = value if isinstance(value, Items) else [value]
    return frozenset(validated(str, name) for name in names)
