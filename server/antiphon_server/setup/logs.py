"""Logging to stderr, as text or JSON. Each line of a session carries its id.

Our own log calls never take a caller's or a reply's text. An exception's message or a library's
warning may quote some, so those are cut down here unless the level is debug.
"""

import json
import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextvars import ContextVar

from antiphon_engine.contract.errors import BackendError, StartupError

session_id_var: ContextVar[str | None] = ContextVar("session_id", default=None)

_OUR_LOGGERS = ("antiphon_server", "antiphon_engine")
# From the first quotation mark that opens something, since a quotation may have been cut short.
_QUOTED_TO_THE_END = re.compile(r"""(?<!\w)b?['"].*""")


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool, may_quote: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._may_quote = may_quote

    def format(self, record: logging.LogRecord) -> str:
        message, stack = self._message(record), self._traceback(record)
        if self._as_json:
            line = {
                "time": self.formatTime(record, "%Y-%m-%dT%H:%M:%S%z"),
                "level": record.levelname.lower(),
                "logger": record.name,
                "session_id": session_id_var.get(),
                "message": message,
                **getattr(record, "fields", {}),
            }
            return json.dumps(line | {"exception": stack} if stack else line)
        session = f" [{session_id}]" if (session_id := session_id_var.get()) else ""
        # Text from a caller or a back end cannot start a line of its own.
        message = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
        return f"{self.formatTime(record)} {record.levelname}{session} {message}\n{stack}".rstrip()

    def _message(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if self._may_quote or record.name.startswith(_OUR_LOGGERS):
            return message
        # A library puts the values that it was given in quotes, or on lines of their own.
        return _QUOTED_TO_THE_END.sub("[hidden]", message.strip().partition("\n")[0])

    def _traceback(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        if error is None:
            return ""
        lines = traceback.format_exception(error) if self._may_quote else _frames(error, set())
        return "".join(lines).rstrip()


def _frames(error: BaseException, seen: set[int]) -> Iterator[str]:
    """A traceback with its causes, and with only those messages that are known to be ours."""
    if id(error) in seen:
        return
    seen.add(id(error))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for earlier in filter(None, (cause, *members)):
        yield from _frames(earlier, seen)
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    message = "[hidden; --log-level debug shows it]"
    if isinstance(error, BackendError | StartupError):
        message = str(error)
    elif isinstance(error, OSError) and isinstance(error.errno, int):
        message = os.strerror(error.errno)
    yield f"{type(error).__name__}: {message}\n"


def configure_logging(level: str, log_format: str = "text") -> None:
    """Set up the server's log.

    Libraries stay at warnings, because their debug lines hold keys and payloads.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=log_format == "json", may_quote=level == "debug"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _OUR_LOGGERS:
        logging.getLogger(name).setLevel(level.upper())
