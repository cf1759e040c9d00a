"""An agent: what the operator has settled about a session. docs/agents.md describes its file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

TARGET_URI = re.compile(r"tel:\+?[0-9-]{1,32}|sips?:[A-Za-z0-9_.+@:;=-]{1,200}")
"""Narrower than the standards allow, because a dialplan and a carrier's markup must carry it."""


@dataclass(frozen=True, slots=True)
class TransferTarget:
    uri: str
    """The model chooses a target by its name, and is never shown this."""
    description: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Agent:
    """One version of an agent's file. A session keeps the version that it began with.

    A session's own copy, `SessionSettings.agent`, has its variables filled in.
    """

    name: str
    description: str = ""
    session: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The fields of OpenAI's session object that the file sets. No client can change them."""
    greeting: str = ""
    pronunciations: tuple[tuple[str, str], ...] = ()
    """Written words, and how each is said."""
    key_names: frozenset[str] | None = None
    """The keys that may use it. None stands for all."""
    variables: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    """Each one's value, or None while it needs one."""
    mcp_urls: frozenset[str] = field(default=frozenset(), repr=False)
    """The addresses of its MCP servers, which no other session may reach on that account."""
    holding_phrase: str = ""
    end_call: bool = False
    transfer: Mapping[str, TransferTarget] = field(default_factory=dict)

    def allows(self, key_name: str) -> bool:
        return self.key_names is None or key_name in self.key_names
