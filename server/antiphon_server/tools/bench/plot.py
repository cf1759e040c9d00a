"""Latency against streams, for one or more runs."""

import io
from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from antiphon_server.tools.bench.report import Report


def draw(reports: Mapping[str, Report], image_format: str) -> bytes:
    figure = Figure(figsize=(7.5, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    for index, (name, report) in enumerate(reports.items()):
        # A dollar sign would begin a formula, and a leading underscore would hide the label.
        label, colour = name.replace("$", r"\$").lstrip("_"), f"C{index}"
        timed = [(level, wait) for level in report.levels if (wait := report.headline(level))]
        streams = [level.streams for level, _ in timed]
        axes.plot(streams, [w.p95 for _, w in timed], "o-", color=colour, label=f"{label}, p95")
        axes.plot(streams, [w.p50 for _, w in timed], ".--", color=colour, label=f"{label}, median")
        for level, wait in timed:
            if level.failed_streams:
                note = f"{level.failed_streams} failed  "
                axes.annotate(note, (level.streams, wait.p95), ha="right", color=colour)
    for limit_ms in sorted({report.limit_ms for report in reports.values()}):
        axes.axhline(limit_ms, color="grey", linestyle=":", label=f"limit, {limit_ms:g} ms")
    ticks = _spaced(sorted({level.streams for r in reports.values() for level in r.levels}))
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_ylim(bottom=0)
    ends = sorted({"first audio" if r.replies else "final transcript" for r in reports.values()})
    starts = sorted({"speech" if r.conversations else "turn" for r in reports.values()})
    wait_label = f"End of {' or '.join(starts)} to {' or '.join(ends)} (ms)"
    axes.set(xlabel="Concurrent streams", ylabel=wait_label)
    axes.grid(alpha=0.25)
    axes.legend()
    image = io.BytesIO()
    figure.savefig(image, format=image_format)
    return image.getvalue()


def _spaced(levels: list[int]) -> list[int]:
    """Leave out levels whose labels would touch on a logarithmic axis."""
    ticks: list[int] = []
    for streams in levels:
        if not ticks or streams >= ticks[-1] * (levels[-1] / levels[0]) ** 0.05:
            ticks.append(streams)
    return ticks
