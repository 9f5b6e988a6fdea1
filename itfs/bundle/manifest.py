"""A bundle's manifest.json, format 1: which file plays which role, and its hash.

Every later release must go on reading this format. It may gain keys, which older readers ignore.
"""

import hashlib
import json
import os
import platform
import re
import stat
from pathlib import Path
from typing import NamedTuple

from itfs.errors import Error

FORMAT = 1
FILE_NAME = "manifest.json"
MAX_BYTES = 4 << 20

# An entry's role is one of these two, or library_role(...).
HEADER = "header"
TUNING = "tuning"

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}"  # no leading dot, so never ".."
_RELATIVE_PATH = re.compile(f"{_PART}(/{_PART})?")


class Damaged(Error):
    """The manifest is there, and is no manifest of any release."""


def library_role(arch: str, name: str) -> str:
    return f"{arch}/{name}"


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Entry(NamedTuple):
    path: str
    sha256: str
    build_id: str = ""  # a hash of a library's sources: read by a rebuild, never by a lookup


class Manifest(NamedTuple):
    folder: Path
    host: str  # the processor that the libraries' host code is for
    entries: dict[str, Entry]

    @property
    def libraries(self) -> list[str]:
        return [role for role in self.entries if "/" in role]

    def checked_path(self, role: str) -> Path:
        """The role's file, once it is known to lie in the folder and to have its hash."""
        entry = self.entries[role]
        path = Path(os.path.realpath(self.folder / entry.path))
        if not path.is_relative_to(self.folder):
            problem = f"is a link to {path}, outside the bundle"
        elif not _is_file(path):
            problem = "is missing"
        elif sha256(_read(path)) != entry.sha256:
            problem = f"does not have the hash that {FILE_NAME} records"
        else:
            return path
        raise Error(f"bundle {self.folder}: {entry.path} {problem}. Copy or build the bundle again.")

    def encode(self) -> bytes:
        files = {role: entry._asdict() for role, entry in sorted(self.entries.items())}
        return (json.dumps({"format": FORMAT, "host": self.host, "files": files}, indent=2) + "\n").encode()


def read(folder: str | os.PathLike[str]) -> Manifest:
    folder = Path(os.path.realpath(folder))
    path = folder / FILE_NAME
    if not _is_file(path):
        raise Error(f"{folder} is not a bundle: it has no {FILE_NAME}. `itfs build -o DIR` makes one.")
    if path.stat().st_size > MAX_BYTES:
        raise Error(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        match json.loads(_read(path)):
            case {"format": int(version)} if version != FORMAT:
                raise Error(
                    f"bundle {folder} has format {version}, and this itfs reads format {FORMAT}. "
                    "Upgrade itfs, or build the bundle with this version."
                )
            case {"format": int(), "host": str(host), "files": dict(files)}:
                return Manifest(folder, host, {role: _entry(role, value) for role, value in files.items()})
        raise ValueError('expected an object with "format", "host" and "files"')
    except (ValueError, RecursionError) as error:
        raise Damaged(
            f"{path} is not a valid bundle manifest: {error}. If the folder is a bundle, copy it again, "
            "or delete that file and build again."
        ) from None


def read_for_this_host(folder: str | os.PathLike[str]) -> Manifest:
    bundle, host = read(folder), platform.machine()
    if bundle.host != host:
        raise Error(
            f"bundle {bundle.folder} is for {bundle.host} hosts, and this one is {host}. "
            f"Build a separate bundle on a {host} machine, or with a CXX that compiles for one."
        )
    return bundle


def _entry(role: str, value: object) -> Entry:
    match value:
        case {"path": str(path), "sha256": str(digest), **rest}:
            for text in (role, path):
                if not _RELATIVE_PATH.fullmatch(text):
                    raise ValueError(f"{text!r} is not a plain name inside the bundle's folder")
            return Entry(path, digest, str(rest.get("build_id", "")))
    raise ValueError(f'{role!r} needs a "path" and a "sha256"')


def _is_file(path: Path) -> bool:
    """A file in a folder that this user may not enter must not pass for a missing one."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
