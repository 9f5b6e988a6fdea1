"""The feature matrix: dispatch x expert kernel x mode x chunking on two ranks, against the reference."""

import csv
import itertools
import re
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch

from itfs.cli.matrix.expert_kernels import Kernel, kernels_for
from itfs.cli.matrix.row import Row, Sizes, evaluate
from itfs.cli.matrix.world import RankFailure, World
from itfs.modes import MODES

RANKS = 2
COLUMNS = (
    *Row._fields,
    *Sizes._fields,
    "device",
    "backend",
    "success",
    "reason",
    "error",
    "bound",
    "seconds",
)


@dataclass(frozen=True)
class Grid:
    sizes: Sizes
    modes: tuple[str, ...]
    topks: tuple[int, ...]
    chunks: tuple[int | None, ...]
    dispatches: tuple[str, ...] = ("all_to_all", "all_to_all_fixed", "all_gather", "all_reduce")
    hang_seconds: float = 300  # a row may have to compile a library first


FULL = Grid(Sizes(tokens=64, hidden=7168, inter=2048, experts=32), tuple(MODES), (4, 1), (None, 48))
QUICK = Grid(
    Sizes(tokens=12, hidden=256, inter=128, experts=7),
    ("bf16", "fp8_block", "int8_smooth", "nvfp4"),
    (4,),
    (None, 8),
)


def run(csv_path: Path, *, quick: bool = False) -> bool:
    """Writes each row as it ends, and returns whether none failed."""
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    return run_grid(csv_path, QUICK if quick else FULL, kernels_for(device_type), device_type)


def run_grid(csv_path: Path, grid: Grid, kernels: dict[str, Kernel], device_type: str) -> bool:
    _require_own_file(csv_path)
    # NCCL needs a GPU for each rank; over gloo they can share one.
    backend = "nccl" if device_type == "cuda" and torch.cuda.device_count() >= RANKS else "gloo"
    device = torch.cuda.get_device_name() if device_type == "cuda" else "CPU"
    setting = grid.sizes._asdict() | {"device": device, "backend": backend}
    rows = [
        Row(*cell)
        for cell in itertools.product(grid.modes, grid.topks, kernels, grid.dispatches, grid.chunks)
    ]
    passed = True
    with open(csv_path, "w", newline="", encoding="utf-8") as file, World(RANKS, backend) as world:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        for number, row in enumerate(rows):
            if number % (len(rows) // len(grid.modes)) == 0:
                print(f"{row.mode}: from row {number + 1} of {len(rows)}", file=sys.stderr)
            start = time.monotonic()
            verdict = _verdict(world, row, kernels[row.kernel], grid, device_type)
            writer.writerow(
                row._asdict() | setting | verdict | {"seconds": f"{time.monotonic() - start:.3f}"}
            )
            file.flush()
            passed &= verdict["success"] != "FAIL"
    return passed


def _require_own_file(csv_path: Path) -> None:
    if csv_path.is_file() and csv_path.stat().st_size:
        with open(csv_path, encoding="utf-8-sig", errors="replace") as file:
            names = re.findall(r"\w+", file.readline(4096))  # a spreadsheet may have quoted them
        if not set(names) >= set(COLUMNS):
            raise ValueError(
                f"{csv_path} is not a CSV that `itfs matrix` wrote. Remove it, or name another file."
            )


def _verdict(world: World, row: Row, kernel: Kernel, grid: Grid, device_type: str) -> dict[str, str]:
    try:
        outcomes = world.run(evaluate, row, kernel, grid.sizes, device_type, seconds=grid.hang_seconds)
    except RankFailure as failure:
        print(f"FAIL {row}: {failure}", file=sys.stderr)
        return {"success": "FAIL", "reason": str(failure).partition("\n")[0]}
    error, bound, _ = max(outcomes)
    measured = {"error": f"{error:.5f}", "bound": f"{bound:.5f}"}
    if error > bound:
        return {"success": "FAIL", "reason": "a token's error is over the bound"} | measured
    refusal = max(outcome.refusal for outcome in outcomes)
    return {"success": "SKIP", "reason": refusal} if refusal else {"success": "PASS"} | measured


def table(csv_path: Path) -> str:
    """The CSV as Markdown: a line a mode, a column a kernel, then every reason for a SKIP or FAIL."""
    try:
        with open(csv_path, newline="", encoding="utf-8-sig") as file:  # a spreadsheet may have added a BOM
            rows = list(csv.DictReader(file))
    except (csv.Error, UnicodeDecodeError):
        rows = []
    if not rows or any(row.get(column) is None for row in rows for column in COLUMNS):
        raise ValueError(f"{csv_path} must hold whole rows that `itfs matrix` wrote.")
    cells = defaultdict(list)
    for row in rows:
        cells[row["mode"], row["kernel"]].append(row)
    modes, kernels, dispatches, topks, chunks = (
        list(dict.fromkeys(row[column] or "none" for row in rows))
        for column in ("mode", "kernel", "dispatch", "topk", "chunk_tokens")
    )
    skips = list(
        dict.fromkeys(f"{row['kernel']}: {row['reason']}" for row in rows if row["success"] == "SKIP")
    )
    counts = Counter(row["success"] for row in rows)

    lines = [
        f"{counts['PASS']} PASS, {counts['FAIL']} FAIL, {counts['SKIP']} SKIP. "
        + "{device} over {backend}; {tokens} tokens a rank, H {hidden}, I {inter}, {experts} experts.".format(
            **rows[0]
        ),
        f"A cell is the worst token's error over dispatch ({', '.join(dispatches)}), k ({', '.join(topks)}) "
        f"and chunk ({', '.join(chunks)}).",
        "",
        f"| Mode | Bound | {' | '.join(kernels)} |",
        "|---" * (2 + len(kernels)) + "|",
    ]
    for mode in modes:
        bounds = [float(row["bound"]) for row in rows if row["mode"] == mode and row["bound"]]
        results = (_cell(cells[mode, kernel], skips) for kernel in kernels)
        lines.append(f"| {mode} | {f'{max(bounds):.1%}' if bounds else ''} | {' | '.join(results)} |")
    lines += ["", *(f"{number}. {reason}" for number, reason in enumerate(skips, 1)), ""]
    for row in rows:
        if row["success"] == "FAIL":
            where = ", ".join(f"{name} {row[name] or 'none'}" for name in Row._fields)
            lines.append(f"- FAIL {where}: {row['reason']}")
    return "\n".join(lines).rstrip()


def _cell(rows: list[dict[str, str]], skips: list[str]) -> str:
    parts = []
    if failed := sum(row["success"] == "FAIL" for row in rows):
        parts.append(f"**FAIL** {failed} of {len(rows)}")
    elif errors := [float(row["error"]) for row in rows if row["success"] == "PASS"]:
        parts.append(f"PASS {max(errors):.2%}")
    if notes := {skips.index(f"{r['kernel']}: {r['reason']}") + 1 for r in rows if r["success"] == "SKIP"}:
        parts.append(f"SKIP ({', '.join(map(str, sorted(notes)))})")
    return ", ".join(parts)
