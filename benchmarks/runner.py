"""Runs jobs: first their compiles on all cores, then their timings one at a time."""

import collections
import contextlib
import os
import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby

from benchmarks import measure
from benchmarks.cells import GROUPED_MODES, SUITES, Cell
from benchmarks.contenders.base import Machine
from benchmarks.results import Row
from benchmarks.worker import Worker, WorkerError

_MOST_COMPILERS = 16
_MOST_FOUR_BIT_COMPILERS = 8  # each holds the weights in two orders, and more while it reorders them
_COMPILE_SECONDS = 240
_AITER_COMPILE_SECONDS = 3600  # it builds whole modules, and a build that is killed leaves its lock behind
_MOST_CRASHES = 3  # of one contender in one suite; a broken one must not use up the run
# The slowest first.
_COMPILED_ON_FIRST_USE = (
    *("deepgemm", "triton-kernels", "humming", "humming-grouped", "vllm-sweep", "vllm-tuned", "vllm"),
)


@dataclass(frozen=True)
class Job:
    suite: str
    cell: Cell
    contender: str


def compile_peers(machine: Machine, jobs: Sequence[Job]) -> None:
    """A failure here is ignored: it happens again when the job is timed, and is reported then."""
    for environment, alike in groupby(jobs, key=lambda job: SUITES[job.suite].environment):
        _compile(machine, list(alike), environment)


def _compile(machine: Machine, jobs: Sequence[Job], environment: Mapping[str, str]) -> None:
    # The driver compiles our PTX once for each mode, and keeps the result on disk.
    as_ptx = {(j.contender, j.cell.mode): j for j in reversed(jobs) if j.contender.startswith("itfs-compute")}
    queue = collections.deque(job for job in as_ptx.values() if not job.contender.endswith("99kb"))
    # Neighbouring cells often share a kernel, and at the same moment both would compile it.
    shuffled = random.Random(0).sample(jobs, len(jobs))
    queue.extend(j for name in _COMPILED_ON_FIRST_USE for j in shuffled if j.contender == name)

    def drain(queue: collections.deque[Job], seconds: float) -> None:
        with contextlib.closing(Worker(seconds, environment)) as worker, contextlib.suppress(IndexError):
            failures = 0
            while failures < _MOST_CRASHES:
                job = queue.popleft()
                try:
                    worker.call(measure.compile_only, machine, job.cell, job.contender)
                except WorkerError:
                    failures += 1

    is_grouped = any(job.cell.mode in GROUPED_MODES for job in queue)
    compilers = _MOST_FOUR_BIT_COMPILERS if is_grouped else _MOST_COMPILERS
    with ThreadPoolExecutor(compilers) as threads:
        for _ in range(min(compilers, len(os.sched_getaffinity(0)))):
            threads.submit(drain, queue, _COMPILE_SECONDS)
    # One at a time, since each of its builds takes every core.
    drain(collections.deque(job for job in jobs if job.contender == "aiter"), _AITER_COMPILE_SECONDS)


def time_jobs(machine: Machine, jobs: Sequence[Job], timeout_seconds: float) -> Iterator[Row]:
    # Each suite has a process of its own, because tuned choices last as long as their process.
    for suite, suite_jobs in groupby(jobs, key=lambda job: job.suite):
        with contextlib.closing(Worker(timeout_seconds, SUITES[suite].environment)) as worker:
            yield from _time_suite(machine, list(suite_jobs), worker)


def _time_suite(machine: Machine, jobs: Sequence[Job], worker: Worker) -> Iterator[Row]:
    crashes: collections.Counter[str] = collections.Counter()
    for cell, cell_jobs in groupby(jobs, key=lambda job: job.cell):
        with tempfile.TemporaryDirectory() as empty_cache:
            for job in cell_jobs:
                row = Row(
                    job.suite, cell.shape, cell.mode, cell.tokens, cell.variant, job.contender, machine.name
                )
                if crashes[job.contender] >= _MOST_CRASHES:
                    row.note = f"not run after {_MOST_CRASHES} crashes"
                    yield row
                    continue
                try:
                    if job.contender in ("itfs-cold", "itfs-warm"):
                        worker.close()
                        worker.call(measure.use_cache_folder, empty_cache)
                    row = worker.call(measure.measure, machine, cell, row)
                except WorkerError as error:
                    crashes[job.contender] += 1
                    row.note = " ".join(str(error).split())[:400]
                yield row
