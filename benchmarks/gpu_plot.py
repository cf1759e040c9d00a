"""Draws docs/capacity.png from the runs in benchmarks/results/h200.jsonl.

python -m benchmarks.gpu_plot
"""

import json
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
# What a panel's callers wait for, its limit in ms, and its points by part and load.
PANELS = {
    ("Conversations", "first_audio_ms", "the first audio", 800): {
        ("whole_card", "conversations"): "H200",
        ("whole_card", "agent"): "H200, agent load",
        ("desktop", "conversations"): "Emulated RTX 4090",
    },
    ("Streams", "transcript_ms", "the transcript", 500): {
        ("whole_card", "streams"): "H200",
        ("stock", "streams"): "H200, stock vLLM",
    },
}


def main() -> None:
    lines = (ROOT / "benchmarks/results/h200.jsonl").read_text().splitlines()
    runs = [json.loads(line) for line in lines]
    figure = Figure(figsize=(8, 3.4), dpi=110, layout="constrained")
    for axes, (panel, curves) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        callers, wait, awaited, limit_ms = panel
        for key, label in curves.items():
            levels = [run for run in runs if (run["part"], run.get("load")) == key]
            points = [(run["streams"], run[wait]["p95"]) for run in levels if run.get(wait)]
            axes.plot(*zip(*points, strict=True), "o", label=label)
            stalled = [run for run in levels if run.get("stalled_share") and not run["holds"]]
            for run in stalled:
                point = run["streams"], run[wait]["p95"]
                axes.annotate("Stalls", point, (0, 8), textcoords="offset points", ha="center")
        axes.axhline(limit_ms, color="grey", linestyle=":", label="Limit")
        axes.set(xlabel=f"{callers} at once", ylabel=f"Wait for {awaited}, p95 (ms)")
        axes.set(xlim=(0, 1.08 * axes.dataLim.x1), ylim=(0, 1.08 * axes.dataLim.y1))
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right")
    figure.savefig(ROOT / "docs/capacity.png")


if __name__ == "__main__":
    main()
