"""Lets processes take turns at a cache entry, a bundle or a tuning file."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from itfs.log import logger

DEADLINE_SECONDS = 180.0


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds the lock of a folder, or of a file that it makes, if that lock can be had.

    The kernel drops a dead owner's flock at once. This is not the filelock package: where a file
    system has no locks, that waits or falls back to a marker file which outlives its owner, while
    here it is right to go on without one.
    """
    descriptor = None
    try:
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o644)
            _wait_for_lock(descriptor, path)
        yield
    finally:
        if descriptor is not None:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough after a fork
            os.close(descriptor)


def _wait_for_lock(descriptor: int, path: Path) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.02)
    logger().warning("another process has held %s for %g s; going on without it", path, DEADLINE_SECONDS)
