"""Ranks on this machine that run one function after another, and are replaced after a failure."""

import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist

from itfs.errors import Error

_START_SECONDS = 300


class RankFailure(Error):
    """A rank raised, died or did not answer in time."""


class World:
    def __init__(self, ranks: int, backend: str = "gloo") -> None:
        self.ranks, self.backend = ranks, backend
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []

    def __enter__(self) -> "World":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def run(self, function: Callable[..., Any], *args: Any, seconds: float = 300) -> list[Any]:
        """Returns every rank's `function(*args)`."""
        try:
            if not self._processes:
                self._start()
            for pipe in self._pipes:
                pipe.send((function, args))
            return self._answers(seconds)
        except (RankFailure, ConnectionError) as failure:
            self.stop()  # the survivors may be waiting in a collective
            raise RankFailure(*failure.args[-1:]) from None

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def _start(self) -> None:
        # Ranks are forked from a server that has imported torch and touched no GPU, so they start fast.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        self._folder = tempfile.TemporaryDirectory(prefix="itfs-ranks-")
        store = os.path.join(self._folder.name, "store")
        for rank in range(self.ranks):
            ours, theirs = context.Pipe()
            args = (theirs, rank, self.ranks, self.backend, store, dict(os.environ))
            process = context.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)
        self._answers(_START_SECONDS)

    def _answers(self, seconds: float) -> list[Any]:
        deadline = time.monotonic() + seconds
        answers: dict[int, Any] = {}
        while waiting := {rank: pipe for rank, pipe in enumerate(self._pipes) if rank not in answers}:
            ready = wait(list(waiting.values()), max(0, deadline - time.monotonic()))
            if not ready:
                raise RankFailure(f"no answer in {seconds:g} s from rank {', '.join(map(str, waiting))}")
            answers |= {rank: self._receive(rank) for rank, pipe in waiting.items() if pipe in ready}
            failures = [str(answer) for answer in answers.values() if isinstance(answer, RankFailure)]
            if failures:
                raise RankFailure("\n".join(failures))
        return [answers[rank] for rank in range(self.ranks)]

    def _receive(self, rank: int) -> Any:
        try:
            return self._pipes[rank].recv()
        except (EOFError, ConnectionError):
            self._processes[rank].join(5)
            return RankFailure(f"rank {rank} died with exit code {self._processes[rank].exitcode}")


def _serve(pipe: Connection, rank: int, ranks: int, backend: str, store: str, environ: dict) -> None:
    os.environ.clear()  # the server's copy dates from its own start
    os.environ.update(environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    job: tuple[Callable[..., Any], tuple] = (_join, (rank, ranks, backend, store))
    while True:
        try:
            answer = job[0](*job[1])
        except BaseException as error:
            answer = RankFailure(f"rank {rank} raised {error!r}\n{traceback.format_exc()}")
        pipe.send(answer)
        try:
            job = pipe.recv()
        except (EOFError, KeyboardInterrupt):
            return


def _join(rank: int, ranks: int, backend: str, path: str) -> None:
    if backend == "nccl":
        torch.cuda.set_device(rank)
    store = dist.FileStore(path, ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(hours=1))
