"""Logging to stderr, as text or JSON. Each line of a session carries its id."""

import json
import logging
from contextvars import ContextVar

session_id_var: ContextVar[str | None] = ContextVar("session_id", default=None)

_OUR_LOGGERS = ("antiphon_server", "antiphon_engine")


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        session = f" [{session_id}]" if (session_id := session_id_var.get()) else ""
        # Text from a caller or a back end cannot start a line of its own.
        message = "".join(c if c.isprintable() else repr(c)[1:-1] for c in record.message)
        return f"{self.formatTime(record)} {record.levelname}{session} {message}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": self.formatTime(record, "%Y-%m-%dT%H:%M:%S%z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "session_id": session_id_var.get(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logging(level: str, log_format: str = "text") -> None:
    """Libraries stay at warnings, because their debug lines hold keys and payloads."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for name in _OUR_LOGGERS:
        logging.getLogger(name).setLevel(level.upper())
