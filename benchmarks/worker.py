"""A child process to run things in: a GPU fault ruins its process, and a bad kernel can hang it."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Result = TypeVar("Result")


class WorkerError(Exception):
    """The child raised, died or hung. It is gone; the next call starts another."""


def _serve(connection: Connection, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    while True:
        function, args = connection.recv()
        try:
            connection.send((function(*args), None))
        except Exception as error:
            connection.send((None, "".join(traceback.format_exception_only(error)).strip()))


class Worker:
    def __init__(self, timeout_seconds: float, environment: Mapping[str, str] | None = None) -> None:
        self._timeout_seconds, self._environment = timeout_seconds, dict(environment or {})
        self._process: Any = None

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        if self._process is None:
            self._start()
        try:
            self._connection.send((function, args))
            answered = self._connection.poll(self._timeout_seconds)
            result, failure = self._connection.recv() if answered else (None, "no answer in time")
        except (EOFError, OSError):
            failure = "the process died"
        if failure:
            self.close()
            raise WorkerError(failure)
        return result  # type: ignore[return-value]

    def _start(self) -> None:
        # The fork server imports torch once and never touches the GPU, so a child starts at once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.measure"])
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._environment), daemon=True)
        self._process.start()
        theirs.close()

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None
