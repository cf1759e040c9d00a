"""What `antiphon doctor` says of each agent."""

from collections.abc import Collection, Iterator

from antiphon_engine.contract.errors import StartupError
from antiphon_server.agents.folder import AgentFolder
from antiphon_server.session.agent import Agent
from antiphon_server.setup.checks import Finding
from antiphon_server.setup.config import Config
from antiphon_server.setup.keys import KeySource
from antiphon_server.setup.registry import choose_engine


def examine_agents(config: Config) -> Iterator[Finding]:
    """Unlike a start, this goes on after a mistake, so that one run reports every file."""
    if not config.agents:
        return
    folder = AgentFolder(config.agents)
    paths, faults = folder.list_files()
    yield from (Finding("FAULT", "agents", fault) for fault in faults)
    if not (paths or faults):
        yield Finding("note", "agents", f"{folder.path} holds no .yaml file")
    try:
        key_names = KeySource(config).load().keys()
    except StartupError as error:
        yield Finding("FAULT", "keys", str(error))
        return
    for name, path in paths.items():
        try:
            agent = folder.load_one(name, path)
        except StartupError as error:
            yield Finding("FAULT", "agent", str(error))
        else:
            yield Finding("ok", "agent", f"{name}, from {path}")
            notes = _notes(agent, config, key_names)
            yield from (Finding("note", "agent", f"{name} {note}") for note in notes)


def _notes(agent: Agent, config: Config, key_names: Collection[str]) -> Iterator[str]:
    for key_name in sorted((agent.key_names or set()) - set(key_names)):
        yield f"lists the key {key_name!r}, and this server has none of that name"
    if needed := [name for name, value in agent.variables.items() if value is None]:
        yield f"refuses a caller who brings no value for: {', '.join(needed)}"
    needs_text = agent.greeting or agent.pronunciations or agent.session.get("tools")
    if needs_text and choose_engine(config)[0] == "minicpm":
        yield "runs on MiniCPM-o, which uses no greeting, pronunciations or tools"
