"""Snapshots of the source files that one build reads.

A build hashes a snapshot and compiles that same snapshot. So a cache key can't miss a file, and an
edit made during a compile can't land under the old key.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from itfs import settings
from itfs.errors import Error
from itfs.log import logger

Files = Mapping[str, bytes]  # by path below the root, such as "kernels/moe.cu"

INCLUDE_FOLDERS = ("templates", "kernels")
_INCLUDE = re.compile(rb"""(?:#|\{%-?)\s*(?:include|extends|import|from)\s*["']([^"'\n]+)["']""")
_PLACEHOLDER = re.compile(r"\{\{.*?\}\}")


def root() -> Path:
    """The folder that holds kernels/, templates/, cubins/ and hsa/: in the wheel, or the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "data" if (package / "data").is_dir() else package.parent


def snapshot(*names: str) -> dict[str, bytes]:
    """Reads these files and all that they may include, whatever the conditions around an #include."""
    base = root()
    files: dict[str, bytes] = {}
    pending, resolved = list(names), set[tuple[str, bytes]]()
    while pending:
        name = pending.pop()
        if name in files:
            continue
        try:
            files[name] = (base / name).read_bytes()
        except OSError as error:
            raise Error(f"can't read the package's source {base / name}: {error.strerror}") from None
        includes = {(os.path.dirname(name), included) for included in _INCLUDE.findall(files[name])}
        for folder, included in includes - resolved:
            pending += _resolve(base, folder, included.decode())
        resolved |= includes
    return dict(sorted(files.items()))


def _resolve(base: Path, includer_folder: str, included: str) -> list[str]:
    pattern = _PLACEHOLDER.sub("*", included)
    folders = dict.fromkeys((includer_folder, *INCLUDE_FOLDERS))
    names = [os.path.normpath(f"{folder}/{pattern}") for folder in folders]
    if pattern != included:
        return [str(path.relative_to(base)) for name in names for path in base.glob(name)]
    return [name for name in names if not name.startswith("..") and os.path.isfile(f"{base}/{name}")]


def digest(files: Files, *values: object) -> str:
    """A hash of the files' names and contents, and of values that have a stable repr."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return hashlib.sha256(ascii((hashes, values)).encode()).hexdigest()


@contextmanager
def unpacked(files: Files, label: str) -> Iterator[Path]:
    """A temporary folder that holds the files. Under ITFS_DUMP_DIR it is kept, after a failure too."""
    logger().debug("sources of %s: %s", label, ", ".join(files))
    try:
        with tempfile.TemporaryDirectory(prefix="itfs-") as temporary:
            folder = Path(temporary)
            for name, content in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            try:
                yield folder
            finally:
                _dump(folder, label)
    except OSError as error:
        raise Error(f"can't build {label}: {error}. Set TMPDIR to a writable folder with room.") from None


def _dump(folder: Path, label: str) -> None:
    if dump_dir := settings.dump_dir():
        try:
            shutil.copytree(folder, dump_dir / label, dirs_exist_ok=True)
        except OSError as error:
            logger().warning("can't write to ITFS_DUMP_DIR: %s", error)
