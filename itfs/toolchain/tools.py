"""Finds and runs external programs, never through a shell."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from itfs.errors import Error
from itfs.log import logger, timed


class Output(NamedTuple):
    binary: bytes
    log: str


class KernelCompiler(Protocol):
    def identity(self) -> str:
        """Changes when the compiler does. It is part of cache keys, so it starts no process."""

    def version(self) -> str: ...

    def compile(self, folder: Path, source: str, arch: str, flags: Sequence[str]) -> Output:
        """Compiles `source`, a path relative to `folder`."""


def locate(candidates: Iterable[str | Path], missing: str) -> str:
    """The first candidate that is a program; `missing` is the error when none is."""
    for candidate in candidates:
        if path := shutil.which(candidate):
            return os.path.abspath(path)
    raise Error(missing)


def fingerprint(program: str) -> str:
    """Tells one installation of a program from another without running it."""
    status = os.stat(program)
    return f"{os.path.realpath(program)} {status.st_size} {status.st_mtime_ns}"


def run(command: Sequence[str], folder: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Returns all that the command printed."""
    logger().debug("running %s", shlex.join(command))
    try:
        with timed(os.path.basename(command[0])):
            result = subprocess.run(
                command,
                cwd=folder,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
    except OSError as error:
        raise Error(f"can't run {command[0]}: {error.strerror}") from None
    if result.returncode != 0:
        raise Error(f"{shlex.join(command)}\nfailed with status {result.returncode}:\n{result.stdout}")
    if result.stdout:
        logger().debug("%s", result.stdout)
    return result.stdout


def produce(command: Sequence[str], folder: Path, name: str, env: Mapping[str, str] | None = None) -> Output:
    """Runs a compiler in `folder` and returns the file `name` that it must write there."""
    command = [*command, "-o", name]
    log = run(command, folder, env)
    binary = (folder / name).read_bytes() if (folder / name).is_file() else b""
    if not binary:
        raise Error(f"{shlex.join(command)}\nreported success but wrote nothing:\n{log}")
    return Output(binary, log)
