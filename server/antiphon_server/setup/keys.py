"""The keys that callers present: `--api-key`, and those of `--keys-file`. See docs/keys.md."""

import asyncio
import logging
import re
import tomllib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from antiphon_engine.contract.errors import StartupError
from antiphon_server.setup.config import Config

log = logging.getLogger(__name__)

DEFAULT_KEY_NAME = "default"
"""Of `--api-key`, and of every caller on a server with no key."""
MAX_KEYS = 256

_POLL_S = 0.5
# Names and keys travel in WebSocket subprotocols, and names also in logs and metrics.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_KEY = re.compile(r"[!-~]{16,256}")


@dataclass(frozen=True, slots=True)
class ApiKey:
    name: str
    value: str = field(repr=False)
    max_sessions: int | None
    number: int
    """Small, and the same for this name for as long as the server runs."""


Keys: TypeAlias = Mapping[str, ApiKey]
"""By name."""


class KeySource:
    def __init__(self, config: Config) -> None:
        self._path = Path(config.keys_file).expanduser() if config.keys_file else None
        self._numbers = {DEFAULT_KEY_NAME: 0}
        default = ApiKey(DEFAULT_KEY_NAME, config.api_key or "", None, 0)
        self._fixed = {default.name: default} if config.api_key or not self._path else {}
        self._content: bytes | str = b""
        self.is_broken = False

    def load(self) -> Keys:
        """Raises `StartupError`."""
        if self._path is None:
            return self._fixed
        self._content = _read(self._path)
        try:
            return self._parse(self._content)
        except ValueError as error:
            raise StartupError(f"Cannot use --keys-file {self._path}: {error}.") from None

    async def changes(self) -> AsyncIterator[Keys]:
        """The keys after each good edit. Polling also sees a swapped link and a network disk."""
        latest = self._content
        while self._path:
            await asyncio.sleep(_POLL_S)
            before, latest = latest, await asyncio.to_thread(_read, self._path)
            # A file that is being saved is briefly empty or missing, and that must revoke nothing.
            if latest != before or latest == self._content:
                continue
            self._content = latest
            try:
                keys = self._parse(latest)
            except ValueError as error:
                self.is_broken = True
                log.error("Cannot use %s: %s. The last good keys still hold.", self._path, error)
            else:
                self.is_broken = False
                log.info("Read %s again. The keys are: %s", self._path, ", ".join(keys) or "none")
                yield keys

    def _parse(self, content: bytes | str) -> Keys:
        """Raises `ValueError`, with words that never quote a key."""
        if isinstance(content, str):
            raise ValueError(content)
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
        if not isinstance(table, dict) or not _NAME.fullmatch(name):
            raise ValueError("each key goes under a [name] of up to 64 letters, digits, - and _")
        value, limit = table.get("key"), table.get("max_sessions")
        if table.keys() - {"key", "max_sessions"}:
            raise ValueError(f"[{name}] may hold only key and max_sessions")
        if not isinstance(value, str) or not _KEY.fullmatch(value):
            raise ValueError(f"[{name}] needs a key of 16 to 256 ASCII characters, with no spaces")
        if limit is not None and (type(limit) is not int or not 0 <= limit < 1 << 31):
            raise ValueError(f"max_sessions of [{name}] must be a whole number, 0 or more")
        return ApiKey(name, value, limit, self._numbers.setdefault(name, len(self._numbers)))


def _read(path: Path) -> bytes | str:
    """The content, or why there is none."""
    try:
        return path.read_bytes()
    except OSError as error:
        return str(error.strerror).lower()
