"""The keys that callers present: `--api-key`, and those of `--keys-file`. See docs/keys.md."""

import logging
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from antiphon_engine.contract.errors import StartupError
from antiphon_server.setup.config import Config
from antiphon_server.setup.watched_file import WatchedFile

log = logging.getLogger(__name__)

DEFAULT_KEY_NAME = "default"
"""Of `--api-key`, and of every caller on a server with no key."""
MAX_KEYS = 256

# Names and keys travel in WebSocket subprotocols, and names also in logs and metrics.
KEY_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_KEY = re.compile(r"[!-~]{16,256}")


@dataclass(frozen=True, slots=True)
class ApiKey:
    """A team's key, and its limit."""

    name: str
    value: str = field(repr=False)
    max_sessions: int | None
    number: int
    """Small, and the same for this name for as long as the server runs."""


Keys: TypeAlias = Mapping[str, ApiKey]
"""By name."""


class KeySource:
    """Gives the keys at the start, and again after each edit of their file."""

    def __init__(self, config: Config) -> None:
        self._file: WatchedFile[Keys] | None = None
        if config.keys_file:
            path = Path(config.keys_file).expanduser()
            self._file = WatchedFile(path, self._parse, _lacks_last_name)
        self._numbers = {DEFAULT_KEY_NAME: 0}
        default = ApiKey(DEFAULT_KEY_NAME, config.api_key or "", None, 0)
        self._fixed = {default.name: default} if config.api_key or not self._file else {}

    @property
    def is_broken(self) -> bool:
        return bool(self._file and self._file.is_broken)

    def load(self) -> Keys:
        """Raises `StartupError`."""
        if self._file is None:
            return self._fixed
        try:
            return self._file.load()
        except ValueError as error:
            raise StartupError(f"Cannot use --keys-file {self._file.path}: {error}.") from None

    async def follow(self, replace_keys: Callable[[Keys], None]) -> None:
        """Call `replace_keys` after each good edit, until this is cancelled."""

        def apply(keys: Keys) -> None:
            replace_keys(keys)
            log.info("Read the keys file again. The keys are: %s", ", ".join(keys) or "none")

        if self._file:
            await self._file.follow(apply)

    def _parse(self, content: bytes) -> Keys:
        """The keys in a file. Raises `ValueError`, with words that never quote a key."""
        try:
            tables = tomllib.loads(content.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text") from None
        except tomllib.TOMLDecodeError as error:
            place = str(error).rpartition("(at ")[2].removesuffix(")")
            raise ValueError(f"it is not valid TOML at {place}") from None
        if len(tables) > MAX_KEYS:
            raise ValueError(f"it may hold at most {MAX_KEYS} keys")
        keys = dict(self._fixed)
        for name, table in tables.items():
            key = self._to_key(name, table)
            if name in keys:
                raise ValueError(f"[{name}] is the name of --api-key, so choose another")
            if twin := next((other for other in keys.values() if other.value == key.value), None):
                raise ValueError(f"[{name}] has the same key as [{twin.name}]")
            keys[name] = key
        return keys

    def _to_key(self, name: str, table: object) -> ApiKey:
        if not isinstance(table, dict) or not KEY_NAME.fullmatch(name):
            raise ValueError("each key goes under a [name] of up to 64 letters, digits, - and _")
        value, limit = table.get("key"), table.get("max_sessions")
        if table.keys() - {"key", "max_sessions"}:
            raise ValueError(f"[{name}] may hold only key and max_sessions")
        if not isinstance(value, str) or not _KEY.fullmatch(value):
            raise ValueError(f"[{name}] needs a key of 16 to 256 ASCII characters, with no spaces")
        if limit is not None and (type(limit) is not int or not 0 <= limit < 1 << 31):
            raise ValueError(f"max_sessions of [{name}] must be a whole number, 0 or more")
        return ApiKey(name, value, limit, self._numbers.setdefault(name, len(self._numbers)))


def _lacks_last_name(old: Keys, new: Keys) -> bool:
    """Whether the file may be cut short.

    Every start of a file that has lost a name has lost the last one.
    """
    return bool(old) and list(old)[-1] not in new
