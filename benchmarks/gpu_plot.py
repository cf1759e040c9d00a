"""Draws docs/capacity.png from the tables of GPU figures in docs/performance.md.

python -m benchmarks.gpu_plot
"""

from itertools import takewhile
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
# By a table's second column: what its callers wait for, and the limit in ms.
PANELS = {"Calls": ("the first audio", 800), "Streams": ("the transcript", 500)}


def read_p95_ms(column: str) -> dict[str, dict[int, float]]:
    """By server, then by callers."""
    table = (DOCS / "performance.md").read_text().partition(f"| Server | {column} |")[2]
    curves: dict[str, dict[int, float]] = {}
    for row in takewhile(bool, table.splitlines()[2:]):
        _, server, callers, *_, p95, _ = (cell.strip() for cell in row.split("|"))
        if server:
            curve = curves[server] = {}
        curve[int(callers)] = float(p95.replace(",", ""))
    return curves


def main() -> None:
    figure = Figure(figsize=(8, 3.4), dpi=110, layout="constrained")
    for axes, (column, (awaited, limit_ms)) in zip(
        figure.subplots(1, len(PANELS)), PANELS.items(), strict=True
    ):
        for server, curve in read_p95_ms(column).items():
            axes.plot(list(curve), list(curve.values()), "o-", label=server)
        axes.axhline(limit_ms, color="grey", linestyle=":", label="Limit")
        axes.set(xlabel=f"{column} at once", ylabel=f"Wait for {awaited}, p95 (ms)")
        axes.set(xlim=(0, 1.08 * axes.dataLim.x1), ylim=(0, 1.1 * limit_ms))
        axes.grid(alpha=0.25)
        axes.legend(loc="lower left")
    figure.savefig(DOCS / "capacity.png")


if __name__ == "__main__":
    main()
