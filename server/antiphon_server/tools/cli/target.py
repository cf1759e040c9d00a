"""The server that a command talks to: a running one, or a private one in this process."""

import argparse
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from typing import NamedTuple

from antiphon_server.setup.config import Config
from antiphon_server.setup.flags import add_server_flags, config_from, flag_of, read_settings
from antiphon_server.tools.cli.common import CommandError

_SHOWN_FLAGS = ("engine", "model", "api_key")
# One is in use while earlier ones close. Preparing for hundreds would only slow the start.
_PRIVATE_SESSIONS = 4


class Target(NamedTuple):
    url: str
    api_key: str | None


def add_target_flags(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("--url", help="a running server, such as http://127.0.0.1:8000")
    for action in add_server_flags(parser):
        if action.dest not in _SHOWN_FLAGS:
            action.help = argparse.SUPPRESS
        elif action.dest == "api_key":
            action.help = "the key of the server at --url (default: ANTIPHON_API_KEY)"
    parser.set_defaults(log_level="warning")
    parser.epilog = (
        "Without --url, a private server runs for as long as the command does, and takes the "
        f"flags of `antiphon serve`. Example: {example}"
    )


def choose_target(args: argparse.Namespace, *, transcribe_only: bool = False) -> Target | Config:
    """A running server's address, or how to set up a private one."""
    values = read_settings(args)
    given = [
        flag_of(name)
        for name, default in read_settings(args, environment_only=True).items()
        if name not in ("api_key", "log_level") and values[name] != default
    ]
    if "--host" in given or "--port" in given:
        raise CommandError("Name a running server with --url, as in --url http://127.0.0.1:8000.")
    if args.url is not None:
        if given:
            raise CommandError(f"{given[0]} sets up a private server. It has no effect with --url.")
        return Target(args.url, values["api_key"])
    config = config_from(args)
    return dataclasses.replace(config, transcribe_only=transcribe_only or config.transcribe_only)


@contextlib.asynccontextmanager
async def reach(choice: Target | Config) -> AsyncIterator[Target]:
    if isinstance(choice, Target):
        yield choice
        return
    import asyncio
    import logging
    import secrets

    from antiphon_server.hosting.server import SingleProcess, hosted, listen, url_of
    from antiphon_server.runtime.service import Service
    from antiphon_server.setup.logs import configure_logging
    from antiphon_server.setup.sizing import fitted_to_gpu

    config = dataclasses.replace(
        choice,
        host="127.0.0.1",
        port=0,
        api_key=secrets.token_hex(),  # Keeps out the machine's other users.
        keys_file=None,
        max_sessions=choice.max_sessions or _PRIVATE_SESSIONS,
    )
    configure_logging(config.log_level, config.log_format)
    if config.log_level == "warning":
        # The engine says when a start will take long.
        logging.getLogger("antiphon_engine").setLevel(logging.INFO)
    with listen(config) as listener:
        service = Service(await asyncio.to_thread(fitted_to_gpu, config))
        async with hosted(SingleProcess(service), listener):
            await service.start()
            yield Target(url_of(listener), config.api_key)
