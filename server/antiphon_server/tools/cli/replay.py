"""Play scenario files against a server, and check their expectations."""

import argparse
from pathlib import Path

from antiphon_server.tools.cli.common import CommandError, printable, tell
from antiphon_server.tools.cli.target import add_target_flags, choose_target, reach

_EXIT_MISTAKE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scenarios", type=Path, nargs="+", metavar="SCENARIO", help="YAML files, or their folders")
    add("--realtime", action="store_true", help="speak and play at a person's pace, not flat out")
    add(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="where a failed run's events and audio go (default: the temporary folder)",
    )
    add_target_flags(parser, "antiphon replay --engine sim fixtures/scenarios/*.yaml")


def run(args: argparse.Namespace) -> int:
    choice = choose_target(args)
    if args.keep and args.keep.exists() and not args.keep.is_dir():
        raise CommandError(f"--keep {args.keep}: that is a file, not a folder.")

    import asyncio

    from antiphon_server.client_socket.endpoint import Endpoint
    from antiphon_server.setup.yaml_file import Mistake
    from antiphon_server.tools.replay.player import play
    from antiphon_server.tools.replay.report import describe, keep_evidence
    from antiphon_server.tools.replay.scenario import load_scenario

    paths = [path for named in args.scenarios for path in _scenario_files(named)]
    scenarios = []
    for path in paths:
        try:
            scenarios.append(load_scenario(path))
        except Mistake as mistake:
            tell(f"{path}{f':{mistake.line}' if mistake.line else ''}: {mistake}")
    if len(scenarios) < len(paths):
        return _EXIT_MISTAKE

    async def play_all() -> int:
        failed = 0
        async with reach(choice) as target:
            endpoint = Endpoint(*target)
            for scenario in scenarios:
                outcome = await play(scenario, endpoint, realtime=args.realtime)
                print(printable(describe(outcome)), flush=True)
                if outcome.failure:
                    failed += 1
                    folder = await asyncio.to_thread(keep_evidence, outcome, args.keep)
                    print(printable(f"  The events and audio are in {folder}"))
        return failed

    failed = asyncio.run(play_all())
    print(f"{len(scenarios) - failed} passed, {failed} failed")
    return 1 if failed else 0


def _scenario_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(
        file
        for file in path.iterdir()
        if file.suffix.lower() in (".yaml", ".yml") and not file.name.startswith(".")
    )
    if not files:
        raise CommandError(f"{path} holds no .yaml files.")
    return files
