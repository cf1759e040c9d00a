"""The `antiphon` command. Each command imports what it needs when it runs, so help is instant."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from antiphon_engine.contract.errors import StartupError
from antiphon_server.tools.cli import bench, calls, doctor, replay, serve, talk, transcribe
from antiphon_server.tools.cli.common import CommandError, tell

_COMMANDS = {
    "serve": serve,
    "transcribe": transcribe,
    "talk": talk,
    "calls": calls,
    "replay": replay,
    "bench": bench,
    "doctor": doctor,
}
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="antiphon",
        description="A self-hosted realtime speech server that speaks the OpenAI Realtime API.",
        epilog="Start with `antiphon serve`. `antiphon COMMAND --help` says more about each.",
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if sys.stdout is None:
        tell("antiphon: standard output is closed.")
        return 1
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _dispatch(argv)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        tell("antiphon: interrupted")
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return _EXIT_BROKEN_PIPE
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        tell(f"antiphon: {where}{error.strerror or error}.")
        _discard_output()
    except Exception as error:
        tell(f"antiphon: {_explain(error)}")
    return 1


def _dispatch(argv: Sequence[str] | None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.version:
        from importlib.metadata import version

        print(f"antiphon {version('antiphon')}")
        return 0
    if args.command is None:
        parser.print_help()
        return 2
    return int(_COMMANDS[args.command].run(args))


def _explain(error: Exception) -> str:
    """The line for a fault that the user can mend. A bug is raised again, with its traceback."""
    if isinstance(error, CommandError | StartupError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"This needs the Python module {error.name}, which is not installed."
    from antiphon_server.client import ClientError

    if not isinstance(error, ClientError):
        raise error
    hint = " Give it with --api-key or ANTIPHON_API_KEY." if error.code == "invalid_api_key" else ""
    return f"{error}{hint}"


def _discard_output() -> None:
    """Point standard output at nothing.

    Python flushes standard output at exit, and would report a failure there a second time.
    """
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
