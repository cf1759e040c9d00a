"""Measure the capacity and latency of a running server."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from antiphon_server.tools.cli.common import (
    SPEECH_FOLDER,
    CommandError,
    check_writable,
    positive,
    printable,
    read_speech,
    write_file,
)

if TYPE_CHECKING:
    from antiphon_server.tools.bench.caller import Workload
    from antiphon_server.tools.bench.report import Report

_IMAGE_FORMATS = ("png", "svg", "pdf")
_SENTENCES = ("capital.flac", "five_words.flac", "story.flac", "weather.flac")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each stream says turns of 4 to 12 s in real time. The clock runs from the moment that the "
        "audio which ends a turn is due to be sent. A level holds when no stream fails and p95 is "
        "within the limit. The run stops after a level with a failure, or with p95 over twice the "
        "limit. Example: antiphon bench --streams 1 8 64 --json run.json --plot run.png"
    )
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    add("--api-key", metavar="KEY", help="its key (default: ANTIPHON_API_KEY)")
    add(
        "--dialect",
        choices=("openai", "vllm"),
        default="openai",
        help="vllm: the realtime protocol of `vllm serve`, for a baseline (default: openai)",
    )
    add(
        "--streams",
        type=positive(int, 10_000),
        nargs="+",
        default=[2**power for power in range(11)],
        metavar="N",
        help="the levels of load (default: 1, 2, 4 and so on to 1024)",
    )
    add(
        "--seconds",
        type=positive(float, 86_400),
        default=30.0,
        metavar="S",
        help="how long each level runs (default: 30)",
    )
    add(
        "--ramp-seconds",
        type=positive(float, 86_400),
        metavar="S",
        help="callers arrive within this part of a level (default: 4, or 10 with --conversations)",
    )
    add(
        "--audio",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="speech to loop, or with --conversations a sentence in each (default: synthetic)",
    )
    add("--server-vad", action="store_true", help="let the server end turns, instead of commits")
    add("--replies", action="store_true", help="voice to voice: also time each reply's first audio")
    add(
        "--conversations",
        action="store_true",
        help="callers say a sentence, play the whole reply in real time, and speak again",
    )
    add(
        "--prompt-words",
        type=positive(int, 100_000),
        default=0,
        metavar="N",
        help="with --conversations, instructions of this length that all calls share",
    )
    add(
        "--reply-tokens",
        type=positive(int, 4096),
        default=24,
        metavar="N",
        help="with --conversations, the longest reply (default: 24)",
    )
    add(
        "--limit-ms",
        type=positive(float, 600_000),
        metavar="MS",
        help="on p95 to the transcript (default: 500), or to first audio with --replies (2000) "
        "or --conversations (800)",
    )
    add("--json", type=Path, metavar="FILE", help="save the figures")
    add("--plot", type=Path, metavar="FILE", help="draw latency against streams: .png, .svg, .pdf")
    add(
        "--from-json",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="show or plot saved runs, and measure nothing",
    )


def run(args: argparse.Namespace) -> int:
    if args.from_json and args.json:
        raise CommandError("--from-json measures nothing, so there is nothing for --json to save.")
    if args.dialect == "vllm" and (args.server_vad or args.replies):
        raise CommandError("vLLM's dialect has neither --server-vad nor --replies.")
    if args.dialect == "vllm" and args.conversations:
        raise CommandError("vLLM's dialect has no replies, so it cannot hold --conversations.")
    if args.ramp_seconds and args.ramp_seconds > args.seconds:
        raise CommandError("--ramp-seconds is a part of --seconds, so it cannot be longer.")
    image_format = _check_plot(args.plot) if args.plot else ""
    check_writable(args.json, *args.audio)
    if args.from_json:
        reports = {str(path.with_suffix("")): _show_saved(path) for path in args.from_json}
        if len({Path(name).name for name in reports}) == len(reports):
            reports = {Path(name).name: report for name, report in reports.items()}
    else:
        report = _measure(args)
        reports = {report.turn_detection: report}
    if args.plot:
        from antiphon_server.tools.bench.plot import draw

        write_file(args.plot, draw(reports, image_format))
    return 0 if all(any(level.turns for level in r.levels) for r in reports.values()) else 1


def _check_plot(path: Path) -> str:
    image_format = path.suffix.lower().removeprefix(".")
    if image_format not in _IMAGE_FORMATS:
        raise CommandError(f"--plot {path}: the name must end in .png, .svg or .pdf.")
    if find_spec("matplotlib") is None:
        raise CommandError(
            "--plot needs matplotlib: install the `plot` extra. "
            "Or save the run with --json, and plot it elsewhere with --from-json."
        )
    check_writable(path)
    return image_format


def _show_saved(path: Path) -> "Report":
    from antiphon_server.tools.bench.report import Report, heading, row, verdict

    try:
        report = Report.model_validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise CommandError(f"{path} was not saved by `antiphon bench --json`.") from None
    rows = [row(report, level) for level in report.levels]
    print(printable("\n".join([str(path), heading(report), *rows, verdict(report)])))
    return report


def _workload(args: argparse.Namespace) -> "Workload":
    from antiphon_server.tools.bench.caller import RATES_HZ, Workload, chunk_bytes

    if args.conversations:
        paths = args.audio or [SPEECH_FOLDER / name for name in _SENTENCES]
        speech, sentences = b"", tuple(_read_sentence(path) for path in paths)
    else:
        paths = args.audio or [SPEECH_FOLDER / "greeting.flac"]
        speech = b"".join(read_speech(path, RATES_HZ[args.dialect]).tobytes() for path in paths)
        speech, sentences = speech + bytes(-len(speech) % chunk_bytes(args.dialect)), ()
    return Workload(
        args.url,
        args.api_key or os.environ.get("ANTIPHON_API_KEY"),
        speech,
        args.seconds,
        args.server_vad,
        args.replies or args.conversations,
        args.dialect,
        sentences=sentences,
        ramp_s=args.ramp_seconds,
        prompt_words=args.prompt_words,
        reply_tokens=args.reply_tokens,
    )


def _read_sentence(path: Path) -> bytes:
    from antiphon_server.tools.bench.caller import RATES_HZ
    from antiphon_server.tools.bench.conversation_caller import as_sentence

    if sentence := as_sentence(read_speech(path, RATES_HZ["openai"])):
        return sentence
    raise CommandError(f"{path} is silent.")


def _measure(args: argparse.Namespace) -> "Report":
    import asyncio

    from antiphon_server.setup.open_files import allow_many_sockets
    from antiphon_server.tools.bench.levels import prepare, run_level
    from antiphon_server.tools.bench.openai_caller import SILENCE_WAIT_MS
    from antiphon_server.tools.bench.report import Report, heading, row, verdict

    load = _workload(args)
    allow_many_sockets()
    load = asyncio.run(prepare(load))
    report = Report(
        dialect=load.dialect,
        turn_detection="server_vad" if load.server_vad else "manual",
        silence_wait_ms=SILENCE_WAIT_MS if load.server_vad else 0,
        replies=load.replies,
        conversations=args.conversations,
        seconds=load.seconds,
        limit_ms=args.limit_ms or (800 if args.conversations else 2000 if load.replies else 500),
    )
    print(heading(report), flush=True)
    for streams in sorted(set(args.streams)):
        level = report.add(run_level(load, streams))
        # After every level, so that an interrupted run keeps what it measured.
        if args.json:
            write_file(args.json, f"{report.as_json()}\n".encode())
        print(printable(row(report, level)), flush=True)
        if report.is_overloaded(level):
            break
    print(verdict(report))
    return report
