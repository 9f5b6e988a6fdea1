"""Times itfs beside every peer that can run here, checks each result, and writes a CSV, tables and a plot."""

import argparse
import contextlib
import importlib
import sys
import time
from pathlib import Path

from benchmarks import contenders, report, results, runner
from benchmarks.cells import SUITES
from benchmarks.contenders.base import Machine, inspect_machine
from benchmarks.worker import Worker, WorkerError

_START_SECONDS = 120


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:19}{suite.about}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def names(text: str) -> list[str]:
        return text.split(",")

    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: moe and gemm on a GPU, else cpu")
    add("-o", "--out", type=Path, default=Path("build/benchmark"), help="rows are added to its results.csv")
    add("--vllm", type=Path, help="an unpacked wheel of vLLM; default: the installed package")
    add("--shapes", type=names, help="such as mixtral,7168x2048")
    add("--modes", type=names, help="such as bf16,fp8-block,masked")
    add("--tokens", type=names, help="such as 1,4096")
    add("--peers", type=names, help=f"none, or some of {', '.join(contenders.PEERS)}")
    add("--ours", type=names, help="some of the suite's own contenders, such as itfs-compute_90")
    add("--peers-only", action="store_true", help="leave itfs out")
    add("--device", choices=("cpu", "cuda"))
    add("--timeout", type=float, default=30, help="seconds for one contender in one cell")
    add("--report-only", action="store_true", help="only rewrite the tables and the plot")
    add("--docs", action="store_true", help="also put the folder's figures into the docs and the README")
    return parser


def _jobs(options: argparse.Namespace, machine: Machine) -> list[runner.Job]:
    jobs = []
    for name in options.suites or (["cpu"] if machine.device == "cpu" else ["moe", "gemm"]):
        suite = SUITES[name]
        named = options.peers or suite.peers
        for cell in suite.cells:
            filters = (options.shapes, cell.shape), (options.modes, cell.mode), (options.tokens, cell.tokens)
            if any(given and str(value) not in given for given, value in filters):
                continue
            serving = contenders.serving(cell, machine)
            peers = [
                peer.name
                for peer in serving
                if suite.with_peers and peer.name in contenders.PEERS
                if (peer.name in named if named else peer.by_default)
            ]
            wanted = set() if options.peers_only else {*suite.ours} & {*(options.ours or suite.ours)}
            ours = [own.name for own in serving if own.name in wanted]
            jobs += [runner.Job(name, cell, contender) for contender in (*ours, *peers)]
    return jobs


def _run(options: argparse.Namespace, parser: argparse.ArgumentParser, csv_path: Path) -> bool:
    """Returns whether every row is right. A peer may be a little over our error bound; we may not."""
    start = time.monotonic()
    try:
        with contextlib.closing(Worker(_START_SECONDS)) as worker:
            machine = worker.call(inspect_machine, options.device, options.vllm)
    except WorkerError as error:
        parser.error(str(error))
    jobs = _jobs(options, machine)
    if not jobs:
        parser.error("nothing to run: the filters leave no cell, or no contender that can run here")
    print(f"{machine.name}: {len(jobs)} figures of {', '.join(dict.fromkeys(job.contender for job in jobs))}")
    runner.compile_peers(machine, jobs, options.timeout)
    options.out.mkdir(parents=True, exist_ok=True)
    all_right = True
    for row in runner.time_jobs(machine, jobs, options.timeout):
        results.append(csv_path, row)
        all_right &= row.status == "ok" if row.is_ours else row.counts
        figure = row.note or f"{row.us:.1f} us, worst row {row.error:.2%}"
        seconds = time.monotonic() - start
        print(f"{seconds:4.0f} s  {report.label(row)}: {row.contender} {row.status}, {figure}", flush=True)
    return all_right


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    for given, known in ((options.suites, list(SUITES)), (options.peers or (), ["none", *contenders.PEERS])):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{', '.join(unknown)} is not one of {', '.join(known)}")
    csv_path = options.out / "results.csv"
    if options.report_only and not csv_path.exists():
        parser.error(f"{csv_path} does not exist")
    all_right = options.report_only or _run(options, parser, csv_path)

    rows = results.read(csv_path)
    tables = report.markdown(rows)
    (options.out / "results.md").write_text(tables)
    print(f"\n{tables}")
    try:
        importlib.import_module("benchmarks.plot").save(rows, options.out / "results.png")
    except ModuleNotFoundError as error:
        print(f"No plot: {error.name} is not installed.", file=sys.stderr)
    if options.docs:
        importlib.import_module("benchmarks.publish").to_docs(rows, Path(__file__).parents[1])
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
