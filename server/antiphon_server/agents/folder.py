"""The folder of `--agents`, read at the start and again as its files come, change and go."""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from antiphon_engine.contract.errors import StartupError
from antiphon_server.agents.file import parse_agent
from antiphon_server.session.agent import Agent
from antiphon_server.setup.watched_file import WatchedFile, cannot_use
from antiphon_server.setup.yaml_file import Mistake

log = logging.getLogger(__name__)

Agents: TypeAlias = Mapping[str, Agent]
"""By name."""

MAX_AGENTS = 256
# A name travels in URLs, dialplans and logs.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
# Some editors save by moving the old file away, so one that is missing may be about to return.
_SETTLE_GONE_S = 2.0
_POLL_S = 0.5


class _Version(NamedTuple):
    agent: Agent
    content: bytes


class Listing(NamedTuple):
    paths: dict[str, Path]
    """By the agent's name."""
    faults: tuple[str, ...]


class AgentFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self._files: dict[str, WatchedFile[_Version]] = {}
        self._agents: dict[str, Agent] = {}
        self._faults: tuple[str, ...] = ()

    @property
    def faults(self) -> int:
        """How many files cannot be used as they stand."""
        return len(self._faults) + sum(file.is_broken for file in self._files.values())

    def load(self) -> Agents:
        """Raises `StartupError`."""
        listing = self.list_files()
        for fault in listing.faults:
            raise StartupError(fault)
        return {name: self.load_one(name, path) for name, path in listing.paths.items()}

    def load_one(self, name: str, path: Path) -> Agent:
        """Raises `StartupError`."""
        try:
            self._agents[name] = self._watch(name, path).load().agent
        except ValueError as error:
            raise StartupError(cannot_use(path, error)) from None
        return self._agents[name]

    def list_files(self) -> Listing:
        """Hidden files are passed over: editors and Kubernetes keep their own there."""
        try:
            found = sorted(
                path
                for path in self.path.iterdir()
                if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".")
            )
        except OSError as error:
            fault = f"Cannot read --agents {self.path}: {str(error.strerror).lower()}."
            return Listing({name: file.path for name, file in self._files.items()}, (fault,))
        # Those in use come first, so that no new file takes the place of one.
        in_use = {file.path for file in list(self._files.values())}
        paths: dict[str, Path] = {}
        faults = []
        for path in sorted(found, key=lambda path: path not in in_use):
            if not _NAME.fullmatch(path.stem):
                rule = "a name has up to 64 ASCII letters, digits, dots, - and _"
                faults.append(f"Cannot use {str(path)!r}: {rule}.")
            elif path.stem in paths:
                faults.append(f"Cannot use {path}: {paths[path.stem].name} has the same name.")
            elif len(paths) == MAX_AGENTS:
                faults.append(f"{self.path} may hold at most {MAX_AGENTS} agents.")
                break
            else:
                paths[path.stem] = path
        return Listing(paths, tuple(faults))

    async def follow(self, replace_agents: Callable[[Agents], None]) -> None:
        """Call `replace_agents` after each good change, until this is cancelled."""

        def apply(name: str, version: _Version) -> None:
            self._agents[name] = version.agent
            replace_agents(dict(self._agents))
            log.info("Read the agent '%s' from %s", name, self._files[name].path)

        now_s = asyncio.get_running_loop().time
        watches: dict[WatchedFile[_Version], asyncio.Task[None]] = {}
        seen_at_s: dict[str, float] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                paths = await self._list_again()
                for name, path in paths.items():
                    seen_at_s[name] = now_s()
                    if name not in self._files or self._files[name].path != path:
                        self._watch(name, path)
                for name, file in list(self._files.items()):
                    if now_s() - seen_at_s.setdefault(name, now_s()) > _SETTLE_GONE_S:
                        del self._files[name], seen_at_s[name]
                        self._agents.pop(name, None)
                        replace_agents(dict(self._agents))
                        log.info("The agent '%s' is gone, because its file is", name)
                    elif name in paths and file not in watches:
                        watches[file] = tasks.create_task(file.follow(partial(apply, name)))
                listed = {self._files[name] for name in paths}
                for file in watches.keys() - listed:
                    watches.pop(file).cancel()
                await asyncio.sleep(_POLL_S)

    async def _list_again(self) -> dict[str, Path]:
        listing = await asyncio.to_thread(self.list_files)
        for fault in listing.faults:
            if fault not in self._faults:
                log.error("%s", fault)
        self._faults = listing.faults
        return listing.paths

    def _watch(self, name: str, path: Path) -> WatchedFile[_Version]:
        self._files[name] = WatchedFile(path, partial(_parse, name), _may_be_cut_short)
        return self._files[name]


def _parse(name: str, content: bytes) -> _Version:
    try:
        return _Version(parse_agent(name, content), content)
    except Mistake as mistake:
        place = f"line {mistake.line}: " if mistake.line else ""
        raise ValueError(f"{place}{mistake}") from None


def _may_be_cut_short(old: _Version, new: _Version) -> bool:
    """Most starts of a YAML file are valid too, and one that lacks `keys` would let anyone in."""
    lost_keys = old.agent.key_names is not None and new.agent.key_names is None
    return lost_keys or old.content.rstrip().startswith(new.content)
