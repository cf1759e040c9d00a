"""The agents that a server has now, and who may use each."""

import asyncio
from collections.abc import Callable, Mapping
from types import MappingProxyType

from antiphon_server.agents.folder import AgentFolder, Agents
from antiphon_server.agents.variables import filled
from antiphon_server.session.agent import Agent
from antiphon_server.session.errors import Refused

_NO_VALUES: Mapping[str, str] = MappingProxyType({})


class NoSuchAgent(Refused):
    """Also for an agent that the caller's key may not use."""

    def __init__(self, name: str) -> None:
        message = f"There is no agent {name[:80]!r} that this key may use. /v1/models lists them."
        super().__init__("model_not_found", message, "model")


class AgentDirectory:
    def __init__(self, folder: str | None) -> None:
        """With no folder, it has only what `replace` gives it. Raises `StartupError`."""
        self._folder = AgentFolder(folder) if folder else None
        self.by_name: Agents = self._folder.load() if self._folder else {}
        self.listeners: list[Callable[[Agents], None]] = []
        """Each is called with the new agents whenever they are replaced."""
        self._following: asyncio.Task[None] | None = None

    @property
    def faults(self) -> int:
        return self._folder.faults if self._folder else 0

    def start(self) -> None:
        if self._folder:
            self._following = asyncio.create_task(self._folder.follow(self.replace))

    async def aclose(self) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])

    def replace(self, agents: Agents) -> None:
        self.by_name = agents
        for listener in self.listeners:
            listener(agents)

    def usable_by(self, key_name: str) -> list[Agent]:
        return [agent for _, agent in sorted(self.by_name.items()) if agent.allows(key_name)]

    def find(self, name: str, key_name: str) -> Agent:
        """The agent as its file has it. Raises `Refused`."""
        agent = self.by_name.get(name)
        if agent is None or not agent.allows(key_name):
            raise NoSuchAgent(name)
        return agent

    def require(self, name: str, key_name: str, variables: Mapping[str, str] = _NO_VALUES) -> Agent:
        """The agent for one session, with its variables filled in. Raises `Refused`."""
        return filled(self.find(name, key_name), variables)
