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
from typing import Any, NamedTuple

from benchmarks import contenders, measure
from benchmarks.cells import GROUPED_MODES, SUITES, Cell
from benchmarks.contenders.base import Machine
from benchmarks.results import Row
from benchmarks.worker import Worker, WorkerError

_MOST_COMPILERS = 16
_MOST_FOUR_BIT_COMPILERS = 12  # each holds the weights in two orders, and more while it reorders them
_COMPILE_TIMEOUTS = 4  # a compile may take this many times the limit of a timing
_AITER_COMPILE_SECONDS = 3600  # it builds whole modules, and a build that is killed leaves its lock behind
_MOST_CRASHES = 3  # of one contender in one suite; a broken one must not use up the run
_COMPILED_ON_FIRST_USE = (
    ("deepgemm", "triton-kernels", "vllm-sweep"),
    ("humming", "humming-grouped", "vllm-tuned"),
    ("vllm",),
)


@dataclass(frozen=True)
class Job:
    suite: str
    cell: Cell
    contender: str


class _Task(NamedTuple):
    contender: str
    call: tuple[Any, ...]  # a function and its arguments
    is_retry: bool = False


def compile_peers(machine: Machine, jobs: Sequence[Job], timeout_seconds: float) -> None:
    """A failure here is ignored: it happens again when the job is timed, and is reported then."""
    for environment, group in groupby(jobs, key=lambda job: SUITES[job.suite].environment):
        alike = list(group)
        is_grouped = any(job.cell.mode in GROUPED_MODES for job in alike)
        compilers = min(
            _MOST_FOUR_BIT_COMPILERS if is_grouped else _MOST_COMPILERS, len(os.sched_getaffinity(0))
        )
        _compile(_tasks(machine, alike), compilers, _COMPILE_TIMEOUTS * timeout_seconds, environment)
        # One at a time, since each of its builds takes every core.
        aiter = [_first_call(machine, job) for job in alike if job.contender == "aiter"]
        _compile(aiter, 1, _AITER_COMPILE_SECONDS, environment)


def _first_call(machine: Machine, job: Job) -> _Task:
    return _Task(job.contender, (measure.compile_only, machine, job.cell, job.contender))


def _tasks(machine: Machine, jobs: Sequence[Job]) -> list[_Task]:
    """The slowest come first."""
    # The driver compiles our PTX once for each mode, and keeps the result on disk.
    as_ptx = {(j.contender, j.cell.mode): j for j in reversed(jobs) if j.contender.startswith("itfs-compute")}
    tasks = [_first_call(machine, job) for job in as_ptx.values() if not job.contender.endswith("99kb")]
    kernels = {
        kernel: job.contender
        for job in jobs
        for kernel in contenders.named(job.contender, job.cell).kernels(job.cell)
    }
    tasks += (_Task(contender, (kernel.build,)) for kernel, contender in kernels.items())
    # Neighbouring cells often share a kernel, and at the same moment both would compile it.
    shuffled = random.Random(0).sample(jobs, len(jobs))
    for names in _COMPILED_ON_FIRST_USE:
        tasks += (_first_call(machine, job) for job in shuffled if job.contender in names)
    return tasks


def _compile(tasks: list[_Task], compilers: int, seconds: float, environment: Mapping[str, str]) -> None:
    queue, failures = collections.deque(tasks), collections.Counter[str]()

    def drain() -> None:
        with contextlib.closing(Worker(seconds, environment)) as worker, contextlib.suppress(IndexError):
            while task := queue.popleft():
                try:
                    if failures[task.contender] < compilers + _MOST_CRASHES:
                        worker.call(*task.call)
                except WorkerError as error:
                    failures[task.contender] += 1
                    print(f"Compiling {task.contender}: {str(error)[:200]}", flush=True)
                    if "out of memory" in str(error) and not task.is_retry:  # the workers share the GPU
                        queue.append(task._replace(is_retry=True))

    with ThreadPoolExecutor(compilers) as threads:
        for _ in range(compilers):
            threads.submit(drain)


def time_jobs(machine: Machine, jobs: Sequence[Job], timeout_seconds: float) -> Iterator[Row]:
    for environment, alike in groupby(jobs, key=lambda job: SUITES[job.suite].environment):
        with contextlib.closing(Worker(timeout_seconds, environment)) as worker:
            for suite, suite_jobs in groupby(alike, key=lambda job: job.suite):
                yield from _time_suite(machine, list(suite_jobs), worker)
                if {"itfs-tuned", "itfs-warm"} & {*SUITES[suite].ours}:
                    worker.close()  # tuned choices and a changed cache folder last as long as their process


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
