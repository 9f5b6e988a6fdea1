"""Puts a run's figures into the docs: a CSV and a summary for each suite, the plot and the README's table."""

import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import plot, report
from benchmarks.cells import SUITES
from benchmarks.results import Row


def _marked(name: str, text: str) -> str:
    return f"<!-- figures: {name} -->\n{text}\n<!-- end -->"


def _replace(page: Path, name: str, heading: str, text: str) -> None:
    """Rewrites what stands between the marks of `name`. A page without them gains a section."""
    marks = re.compile(_marked(re.escape(name), ".*?"), re.DOTALL)
    written, found = marks.subn(lambda _: _marked(name, text), page.read_text())
    page.write_text(written if found else f"{written}\n## {heading}\n\n{_marked(name, text)}\n")


def to_docs(rows: Sequence[Row], root: Path) -> None:
    """A suite that the run lacks keeps its figures. The plot and the README need the `moe` suite."""
    figures = root / "docs/figures"
    sections = report.sections(rows)
    for name, section in sections.items():
        section.cells.write_csv(figures / f"{name}.csv")
        summary = [*section.summary, f"Each cell: [{name}.csv](figures/{name}.csv)."]
        page = "performance.md" if SUITES[name].with_peers else "costs.md"
        _replace(root / "docs" / page, name, SUITES[name].about, "\n\n".join(summary))
    if "moe" in sections:
        on_gpu = [row for row in rows if row.suite != "cpu"]
        plot.save(on_gpu, figures / "benchmark.png")
        _replace(root / "README.md", "headline", "Speed", report.headline(on_gpu).markdown())
