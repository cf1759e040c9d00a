"""Check that a server could start here, and say what to do about each fault."""

import argparse
from pathlib import Path

from antiphon_server.setup.flags import add_server_flags, config_from
from antiphon_server.tools.cli.common import SPEECH_FOLDER, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        type=Path,
        nargs="?",
        const=SPEECH_FOLDER,
        metavar="FOLDER",
        help="start the engine, say clips to it, and compare the words. FOLDER's manifest.json "
        "maps each clip's file to its words (default: five short English sentences)",
    )
    add_server_flags(parser)
    parser.set_defaults(log_level="warning")
    parser.epilog = (
        "Give it the flags and the environment that `antiphon serve` gets. It loads the local "
        "models, downloading them if need be, but Voxtral's weights only with --listen. A fault "
        "or a wrong word exits with 1."
    )


def run(args: argparse.Namespace) -> int:
    config = config_from(args)

    from antiphon_server.setup.logs import configure_logging
    from antiphon_server.tools.doctor import diagnose

    configure_logging(config.log_level, config.log_format)
    faults = 0
    for finding in diagnose(config, args.listen):
        faults += finding.verdict == "FAULT"
        print(printable(f"{finding.verdict:<6}{finding.subject:<16}{finding.text}"), flush=True)
    print(f"{faults} fault{'s' * (faults > 1)}." if faults else "No faults.")
    return 1 if faults else 0
