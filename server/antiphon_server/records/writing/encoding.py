"""Turns any event into JSON, without its secrets. So a new event needs no change here."""

import dataclasses
import enum
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from antiphon_server.records.layout import Json
from antiphon_server.session.items import MessageItem
from antiphon_server.session.settings import SessionSettings
from antiphon_server.session.tools.mcp_tool import McpTool

SECRET = "[secret]"

_SECRET_NAME = re.compile(
    r"(?:^|[_-])(?:authorization|headers|password|secret|token|api[_-]?key|attachment)$",
    re.IGNORECASE,
)
# None may read past the start of its own next match, or a search would take quadratic time.
_CREDENTIALS = (
    r"\bek_[\w.-]{32,}",  # A client secret.
    r"(?<=\bBearer )[\w.~+/=-]{16,}",
    r"(?<=://)[^\s/@:]*:[^\s/@]*(?=@)",  # A URL's password.
    r"(?:(?<=\bsip:)|(?<=\bsips:))[^\s@:]*:[^\s@:]*(?=@)",
)
_ADDRESS_NAME = re.compile(r"(?:^|_)ur[li]$")
_ADDRESS_SECRETS = re.compile(r"(?<=://)[^/@]*@|\?.*", re.DOTALL)
# Replacing a shorter key would spoil ordinary words.
_MIN_KEY_CHARS = 8
_MAX_DEPTH = 64
# A client may send any number, and orjson writes only those of 64 bits.
_MAX_INTEGER = (1 << 63) - 1


def type_name(fact: object) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", type(fact).__name__).lower()


@functools.cache
def _stored_fields(kind: type) -> tuple[str, ...]:
    """A field that is kept out of `repr` is kept out of records too."""
    if issubclass(kind, BaseModel):
        names = [name for name, f in kind.model_fields.items() if f.repr and not f.exclude]
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.repr]
    else:
        names = list(getattr(kind, "_fields", ()))
    return tuple(name for name in names if not _SECRET_NAME.search(name))


class Encoder:
    def __init__(self, keys: Iterable[str], settings: SessionSettings) -> None:
        """`keys` are taken out of any text that quotes them."""
        self.settings = settings
        """The session's. Other settings are stored as what differs from these."""
        quoted = (re.escape(key) for key in keys if len(key) >= _MIN_KEY_CHARS)
        self._credentials = re.compile("|".join((*quoted, *_CREDENTIALS)))

    def fields(self, fact: object, *, without: tuple[str, ...] = (), depth: int = 0) -> Json:
        kind: type = type(fact)
        names = (name for name in _stored_fields(kind) if name not in without)
        return {name: self._named(name, getattr(fact, name), depth + 1) for name in names}

    def text(self, text: str) -> str:
        if text.startswith("data:") and ";base64," in text[:100]:
            return f"{text.partition(',')[0]},"
        return self._credentials.sub(SECRET, text)

    def value(self, value: object, depth: int = 0) -> Any:
        """None for what has no JSON form, such as audio or a `SecretStr`."""
        if depth > _MAX_DEPTH:
            return None
        match value:
            case enum.Enum():
                return value.name.lower()
            case str():
                return self.text(value)
            case None | bool() | float():
                return value
            case int():
                return max(-_MAX_INTEGER, min(value, _MAX_INTEGER))
            case SessionSettings():
                own = self.settings
                same = tuple(n for n, field in value if value is own or field == getattr(own, n))
                return self.fields(value, without=same, depth=depth)
            case MessageItem():
                return self.value(value.snapshot(), depth)
            case Mapping():
                return {str(k): self._named(str(k), v, depth + 1) for k, v in value.items()}
            case McpTool():
                address = self._named("server_url", value.server_url, depth)
                return self.fields(value, depth=depth) | {"server_url": address}
            case BaseModel():
                return self.fields(value, depth=depth)
            case _ if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
                return {"type": type_name(value), **self.fields(value, depth=depth)}
            case list() | tuple() | frozenset():
                return [self.value(each, depth + 1) for each in value]
        return None

    def _named(self, name: str, value: object, depth: int) -> Any:
        if isinstance(value, str) and _SECRET_NAME.search(name):
            return SECRET
        if isinstance(value, str) and _ADDRESS_NAME.search(name):
            value = _ADDRESS_SECRETS.sub("", value)
        return self.value(value, depth)
