"""Run the server."""

import argparse

from antiphon_server.setup.flags import add_server_flags, config_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = config_from(args)
    from antiphon_server.hosting.process import serve_until_signalled

    serve_until_signalled(config)
    return 0
