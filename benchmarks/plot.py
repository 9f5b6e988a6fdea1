"""A picture of every cell's speed-up over its best peer, losses too."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.cells import SUITES
from benchmarks.report import Match, compared_suites, mean
from benchmarks.results import Row

_WIN, _LOSS = "#2a7ab0", "#d1603d"
_TITLES = {
    "moe": "MoE layer",
    "gemm": "FP8 GEMM",
    "held-out": "MoE layer, held-out cells",
    "cpu": "MoE layer",
}


def _panel(axes: Any, suite: str, cells: list[Match]) -> None:
    groups: dict[str, list[Match]] = {}
    for match in cells:
        groups.setdefault(f"{match.ours.shape}\n{match.ours.mode}", []).append(match)
    places: list[int] = []
    for name, group in groups.items():
        first = places[-1] + 2 if places else 0
        places += range(first, first + len(group))
        middle, transform = (first + places[-1]) / 2, axes.get_xaxis_transform()
        axes.text(middle, -0.17, name, transform=transform, ha="center", va="top", fontsize=6)
    cells = [match for group in groups.values() for match in group]

    speedups = [match.speedup for match in cells]
    colours = [_WIN if speedup >= 1 else _LOSS for speedup in speedups]
    axes.bar(
        places, [speedup - 1 for speedup in speedups], bottom=1, color=colours, label="over the best peer"
    )
    triton = [match.triton.us / match.ours.us for match in cells]
    if not math.isnan(mean(triton)):
        axes.plot(
            places, triton, "k.", markersize=4, label=f"over vLLM's Triton MoE (mean {mean(triton):.2f}x)"
        )
        axes.legend(fontsize=8, frameon=False)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(places, [match.ours.tokens for match in cells], rotation=90, fontsize=7)
    axes.set_ylabel("speed-up")
    axes.use_sticky_edges = False
    axes.set_xlim(-1, places[-1] + 1)  # autoscaling would leave out cells that have no figure
    axes.spines[["top", "right"]].set_visible(False)
    summary = f"{mean(speedups):.2f}x the best peer of each cell (geometric mean), by tokens"
    title = _TITLES.get(suite, SUITES[suite].about)
    axes.set_title(f"{title} on {cells[0].ours.device}: {summary}", fontsize=10, loc="left")


def save(rows: Sequence[Row], path: Path) -> None:
    """Writes nothing if no cell has both our time and a peer's."""
    suites = compared_suites(rows)
    if not suites:
        return
    figure = Figure(figsize=(12, 3.2 * len(suites)), layout="constrained")
    for index, (name, cells) in enumerate(suites.items()):
        _panel(figure.add_subplot(len(suites), 1, index + 1), name, cells)
    figure.savefig(path, dpi=120)
