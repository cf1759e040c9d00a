"""The work of `antiphon doctor`."""

from collections.abc import Iterator

from antiphon_server.hosting.server import listen
from antiphon_server.setup.checks import Finding, attempt, examine
from antiphon_server.setup.config import Config
from antiphon_server.setup.registry import choose_engine


def diagnose(config: Config) -> Iterator[Finding]:
    engine, reason = choose_engine(config)
    yield Finding("ok", "engine", f"{engine}, because {reason}")
    yield attempt("port", lambda: _check_port(config))
    yield from examine(config)


def _check_port(config: Config) -> str:
    with listen(config):
        return f"{config.host} port {config.port} is free"
