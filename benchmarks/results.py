"""One measurement, and the CSV file that holds them."""

import csv
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


@dataclass
class Row:
    suite: str
    shape: str
    mode: str
    tokens: int
    variant: str
    contender: str
    device: str
    status: str = "failed"  # or "ok"; "inexact": over the error bound; "wrong": over twice the bound
    us: float = math.nan
    floor_us: float = math.nan
    scaled_floor_us: float = math.nan  # with the bytes at this GPU's own rate, where that is the lower
    read_bytes_per_us: float = math.nan  # that rate
    error: float = math.nan  # the worst row's, against float64
    host_us: float = math.nan
    first_s: float = math.nan  # the first call, with any compiling
    prepare_s: float = math.nan  # before it, with any tuning
    scratch_bytes: float = math.nan
    weight_bytes: float = math.nan  # of the experts that are touched
    note: str = ""

    @property
    def cell(self) -> tuple[str, str, int, str]:
        return self.shape, self.mode, self.tokens, self.variant

    @property
    def is_ours(self) -> bool:
        return self.contender.startswith("itfs")

    @property
    def counts(self) -> bool:
        """A peer that is a little over our error bound is still a rival."""
        return self.status in ("ok", "inexact")


def append(path: Path, row: Row) -> None:
    values = asdict(row)
    for name, value in values.items():
        if isinstance(value, float):
            values[name] = "" if math.isnan(value) else f"{value:.6g}"
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, list(values), lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(values)


def _parse(name: str, text: str) -> Any:
    kind = Row.__annotations__[name]
    return math.nan if kind is float and not text else kind(text)


def read(path: Path) -> list[Row]:
    """Where a figure was measured more than once, the last one."""
    rows = {}
    with path.open(newline="") as file:
        for text in csv.DictReader(file):
            row = Row(**{name: _parse(name, value) for name, value in text.items()})
            rows[row.suite, row.cell, row.contender] = row
    return list(rows.values())
