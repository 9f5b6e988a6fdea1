"""The disk cache.

An entry is one file, published by a rename and ending in the SHA-256 of what comes before, which
loaders ignore. That alone makes it correct; the locks only save repeated work.
"""

import atexit
import functools
import hashlib
import logging
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from itfs import settings
from itfs.errors import Error
from itfs.locks import locked
from itfs.log import logger, timed

_CHECKSUM_BYTES = 32
_OURS = re.compile(r"\w+-\w+-[0-9a-f]{24}\.(?:so|ptx|cubin|hsaco)(?P<leftover>\.lock|\.\w+\.tmp)?")


def entry_name(name: str, arch: str, key: str, suffix: str) -> str:
    return f"{name}-{arch}-{key[:24]}.{suffix}"


def fetch(name: str, make: Callable[[], bytes]) -> Path:
    """The path of a sound entry, which `make` provides if the cache lacks it."""
    folder = settings.cache_dir()
    if folder and _is_trusted(folder) and _is_sound(folder / name):
        logger().debug("found %s", folder / name)
        return folder / name
    path = _writable(folder) / name
    with locked(path.with_name(f"{name}.lock")):
        if not _is_sound(path):
            if path.exists():
                logger().warning("%s is damaged or writable by others; rebuilding it", path)
            with timed(f"building {path}", logging.INFO):
                content = make()
                try:
                    write_atomically(path, content + hashlib.sha256(content).digest())
                except OSError as error:
                    raise Error(f"can't write {path}: {error.strerror}") from None
    return path


def read(path: Path) -> bytes:
    return path.read_bytes()[:-_CHECKSUM_BYTES]


def entries() -> list[Path]:
    return [path for path, finished in _files() if finished]


def clear() -> int:
    """Removes our files and no others. Returns the number of entries."""
    files = _files()
    for path, _ in files:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise Error(f"can't remove {path}: {error.strerror}") from None
    return sum(finished for _, finished in files)


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Replaces the file in one step, so that a reader never sees half of it. Raises OSError."""
    temporary = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def _files() -> list[tuple[Path, bool]]:
    folder = settings.cache_dir()
    paths = sorted(folder.glob("*")) if folder else []
    return [(path, not match["leftover"]) for path in paths if (match := _OURS.fullmatch(path.name))]


def _is_trusted(path: Path) -> bool:
    """Whether only this user, or root, can have written it."""
    try:
        status = path.stat()
    except OSError:
        return False
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_sound(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    checksum = hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest()
    return content[-_CHECKSUM_BYTES:] == checksum and _is_trusted(path)


def _writable(folder: Path | None) -> Path:
    if folder is None:
        return _private_folder("there is no home folder for the cache")
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return _private_folder(f"the cache {folder} can't be written ({error.strerror})")
    if not _is_trusted(folder):
        return _private_folder(f"the cache {folder} is not used, because another user can write to it")
    return folder


@functools.cache
def _private_folder(reason: str) -> Path:
    advice = "Set ITFS_CACHE_DIR to a folder that only you can write, or use a bundle."
    try:
        folder = tempfile.mkdtemp(prefix="itfs-cache-")
    except OSError:
        raise Error(f"{reason}, and there is no temporary folder. {advice}") from None
    logger().warning("%s; building in %s for this process alone. %s", reason, folder, advice)
    atexit.register(_remove_at_exit, folder, os.getpid())
    return Path(folder)


def _remove_at_exit(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not remove its parent's folder
        shutil.rmtree(folder, ignore_errors=True)
