"""Snapshots of the source files that one build reads.

A build hashes a snapshot and compiles that same snapshot. So a cache key can't miss a file, and an
edit made during a compile can't land under the old key.
"""

import functools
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
from itfs.toolchain import constants

Files = Mapping[str, bytes]  # by path below the root, such as "kernels/moe.cu"

INCLUDE_FOLDERS = ("templates", "launcher", "kernels")
_INCLUDE = re.compile(rb"""(?:#|\{%-?)\s*(?:include|extends|import|from)\s*["']([^"'\n]+)["']""")
_PLACEHOLDER = re.compile(r"\{\{.*?\}\}")
_LITERAL_OR_COMMENT = re.compile(
    rb"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|//[^\n]*|/\*.*?\*/""", re.DOTALL
)


def root() -> Path:
    """The folder that holds the C++ sources and the shipped binaries: in the wheel, or the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "data" if (package / "data").is_dir() else package.parent


def snapshot(*names: str, switches: Mapping[str, int] | None = None) -> dict[str, bytes]:
    """Reads these files and all that they may include, given the values of some macros."""
    base = root()
    files: dict[str, bytes] = {}
    pending, resolved = list(names), set[tuple[str, bytes]]()
    while pending:
        name = pending.pop()
        if name in files:
            continue
        try:
            files[name] = constants.header() if name == constants.NAME else (base / name).read_bytes()
        except OSError as error:
            raise Error(f"can't read the package's source {base / name}: {error.strerror}") from None
        code = live_code(files[name], switches or {})
        includes = {(os.path.dirname(name), included) for included in _INCLUDE.findall(code)}
        for folder, included in includes - resolved:
            pending += _resolve(base, folder, included.decode())
        resolved |= includes
    return dict(sorted(files.items()))


def live_code(source: bytes, switches: Mapping[str, int]) -> bytes:
    """C++ without its comments, its blank lines and the branches of `#if SWITCH` that are not compiled."""
    return _live_code(source, tuple(switches.items()))


@functools.lru_cache(maxsize=256)  # a build reads most files several times
def _live_code(source: bytes, switches: tuple[tuple[str, int], ...]) -> bytes:
    conditions = {f"#if {name}".encode(): bool(value) for name, value in switches}
    lines = []
    branches: list[bool | None] = []  # whether each open #if is compiled; None if no switch decides that
    for line in map(bytes.strip, _LITERAL_OR_COMMENT.sub(rb"\1", source).splitlines()):
        if line.startswith(b"#if"):
            branches.append(conditions.get(line))
        elif line.startswith(b"#el") and branches[-1] is not None:
            branches[-1] = not branches[-1] if line == b"#else" else None
        elif line.startswith(b"#endif"):
            branches.pop()
        if line and False not in branches:
            lines.append(line)
    return b"\n".join(lines)


def _resolve(base: Path, includer_folder: str, included: str) -> list[str]:
    pattern = _PLACEHOLDER.sub("*", included)
    folders = dict.fromkeys((includer_folder, *INCLUDE_FOLDERS))
    names = [os.path.normpath(f"{folder}/{pattern}") for folder in folders]
    if pattern != included:
        return [str(path.relative_to(base)) for name in names for path in base.glob(name)]
    inside = (name for name in names if not name.startswith(".."))
    return [name for name in inside if name == constants.NAME or os.path.isfile(f"{base}/{name}")]


def code_digest(files: Files, switches: Mapping[str, int], *values: object) -> str:
    """Like digest(), of the code that is compiled: a comment or another GPU's branch does not change it."""
    return digest({name: live_code(content, switches) for name, content in files.items()}, *values)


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
