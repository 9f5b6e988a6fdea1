"""A table of text, as Markdown or as CSV."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path


class Table:
    def __init__(self, header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
        self.header = list(header)
        self.lines = [[str(value) for value in line] for line in lines]

    def markdown(self) -> str:
        """Leaves out the columns that are empty."""
        kept = [i for i in range(len(self.header)) if any(line[i] for line in self.lines)]
        lines = (self.header, ["---"] * len(self.header), *self.lines)
        return "\n".join(f"| {' | '.join(line[i] for i in kept)} |" for line in lines)

    def write_csv(self, path: Path) -> None:
        with path.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows((self.header, *self.lines))

    def spans(self, column: str) -> "Table":
        """The least and largest figure of `column` over the shapes, for each mode and number of tokens."""
        figures = defaultdict(list)
        for line in (dict(zip(self.header, line, strict=True)) for line in self.lines):
            if line[column]:
                figures[line["Mode"], int(line["Tokens"])].append(line[column])

        def span(found: list[str]) -> str:
            ordered = sorted(found, key=float)
            return " to ".join(dict.fromkeys(ordered[:1] + ordered[-1:]))

        modes, tokens = dict.fromkeys(mode for mode, _ in figures), sorted({count for _, count in figures})
        return Table(
            (column, *(f"M = {count}" for count in tokens)),
            ((mode, *(span(figures[mode, count]) for count in tokens)) for mode in modes),
        )
