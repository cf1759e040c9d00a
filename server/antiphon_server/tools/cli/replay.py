"""Play scenario files against a server, and check their expectations."""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from antiphon_server.setup.config import Config
from antiphon_server.tools.cli.common import (
    CommandError,
    check_writable,
    printable,
    tell,
    write_file,
)
from antiphon_server.tools.cli.target import Target, add_target_flags, choose_target, reach

if TYPE_CHECKING:
    from antiphon_server.tools.replay.junit import JunitReport
    from antiphon_server.tools.replay.player import Scenario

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
    add("--junit", type=Path, metavar="FILE", help="also write the results as JUnit XML")
    add_target_flags(parser, "antiphon replay --engine sim fixtures/scenarios/*.yaml")


def run(args: argparse.Namespace) -> int:
    choice = choose_target(args)
    if args.keep and args.keep.exists() and not args.keep.is_dir():
        raise CommandError(f"--keep {args.keep}: that is a file, not a folder.")
    check_writable(args.junit, *args.scenarios)

    from antiphon_server.setup.yaml_file import Mistake
    from antiphon_server.tools.replay.junit import JunitReport
    from antiphon_server.tools.replay.scenario import load_scenario

    paths = [path for named in args.scenarios for path in _scenario_files(named)]
    scenarios, report = [], JunitReport()
    for path in paths:
        try:
            scenarios.append(load_scenario(path))
        except Mistake as mistake:
            tell(f"{path}{f':{mistake.line}' if mistake.line else ''}: {mistake}")
            report.add_error(path, mistake.line, str(mistake))
    try:
        if len(scenarios) < len(paths):
            return _EXIT_MISTAKE
        return _play_and_keep_records(scenarios, choice, args, report)
    finally:
        if args.junit:
            write_file(args.junit, report.to_xml())


def _play_and_keep_records(
    scenarios: "list[Scenario]",
    choice: Target | Config,
    args: argparse.Namespace,
    report: "JunitReport",
) -> int:
    import asyncio

    from antiphon_server.tools.replay.failed_records import command_to_view, keep_records

    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(choice, Config):
            choice = dataclasses.replace(choice, record=choice.record or scratch)
        outcomes = asyncio.run(_play_all(scenarios, choice, args, report))
        passed = [session_id for session_id, has_passed in outcomes if has_passed]
        if len(passed) < len(scenarios) and isinstance(choice, Config):
            folder = Path(choice.record or scratch)
            if choice.record == scratch:
                folder = keep_records(folder, passed, args.keep)
            print(printable(f"To see and hear the runs in the page: {command_to_view(folder)}"))
    print(f"{len(passed)} passed, {len(scenarios) - len(passed)} failed")
    return 0 if len(passed) == len(scenarios) else 1


async def _play_all(
    scenarios: "list[Scenario]",
    choice: Target | Config,
    args: argparse.Namespace,
    report: "JunitReport",
) -> list[tuple[str, bool]]:
    """Each run's session id, and whether it passed."""
    import asyncio

    from antiphon_server.client_socket.endpoint import Endpoint
    from antiphon_server.tools.replay.failed_records import link_to_record
    from antiphon_server.tools.replay.player import play
    from antiphon_server.tools.replay.report import describe, keep_evidence

    results: list[tuple[str, bool]] = []
    try:
        async with reach(choice) as target:
            endpoint = Endpoint(*target)
            for scenario in scenarios:
                outcome = await play(scenario, endpoint, realtime=args.realtime)
                account = describe(outcome)
                if outcome.failure:
                    folder = await asyncio.to_thread(keep_evidence, outcome, args.keep)
                    account += f"\n  The events and audio are in {folder}"
                    is_running = isinstance(choice, Target)
                    if is_running and (link := await link_to_record(endpoint, outcome.session_id)):
                        account += f"\n  Its record is at {link}"
                print(printable(account), flush=True)
                report.add(outcome, account)
                results.append((outcome.session_id, not outcome.failure))
    finally:
        # A report with no failure in it would pass in CI.
        for scenario in scenarios[len(results) :]:
            report.add_error(scenario.path, 0, "The run stopped before this scenario had ended.")
    return results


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
