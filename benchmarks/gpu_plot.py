"""Draws docs/streams.png from the table of GPU figures in docs/performance.md.

python -m benchmarks.gpu_plot
"""

from itertools import takewhile
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

DOCS = Path(__file__).resolve().parents[1] / "docs"


def read_p95_ms() -> dict[str, dict[int, int]]:
    """By server, then by streams."""
    table = (DOCS / "performance.md").read_text().partition("| Server | Streams |")[2]
    curves: dict[str, dict[int, int]] = {}
    for row in takewhile(bool, table.splitlines()[2:]):
        _, server, streams, _, _, p95, *_ = (cell.strip(" `") for cell in row.split("|"))
        if server:
            curve = curves[server.replace("`", "")] = {}
        curve[int(streams)] = int(p95.replace(",", ""))
    return curves


def main() -> None:
    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for server, curve in read_p95_ms().items():
        axes.loglog(list(curve), list(curve.values()), "o-", label=server)
    axes.axhline(500, color="grey", linestyle=":", label="Limit, 500 ms")
    for axis, ticks in (
        (axes.xaxis, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]),
        (axes.yaxis, [100, 200, 300, 500, 700]),
    ):
        axis.set_ticks(ticks, map(str, ticks))
        axis.set_minor_locator(NullLocator())
    axes.set(xlabel="Concurrent streams", ylabel="End of turn to final transcript, p95 (ms)")
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(DOCS / "streams.png")


if __name__ == "__main__":
    main()
