"""The "itfs" logger. Unless ITFS_LOG_LEVEL is set, it is the application's to configure."""

import functools
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from itfs import settings


@functools.cache
def logger() -> logging.Logger:
    log = logging.getLogger("itfs")
    if (level := settings.log_level()) is not None:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("itfs %(levelname)s: %(message)s"))
        log.addHandler(handler)
        log.setLevel(level)
        log.propagate = False
    return log


@contextmanager
def timed(step: str, level: int = logging.DEBUG) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logger().log(level, "%s took %.1f ms", step, 1e3 * (time.perf_counter() - start))
