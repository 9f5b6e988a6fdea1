"""Adds files to a bundle. Whenever it is interrupted, the manifest on disk names whole, matching files."""

import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from itfs.bundle import hosts, manifest
from itfs.bundle.manifest import Entry, Manifest
from itfs.errors import Error
from itfs.locks import locked

_STAGED = ".staged"
_PARTIAL = ".partial"


@dataclass(frozen=True)
class Content:
    data: bytes
    build_id: str = ""


def existing(folder: Path) -> Manifest:
    """The bundle that is in `folder`, or an empty one."""
    if not os.path.lexists(folder / manifest.FILE_NAME):
        return Manifest(Path(os.path.realpath(folder)), platform.machine(), {})
    bundle = manifest.read(folder)
    headers = []
    for role in bundle.libraries:
        with suppress(Error), bundle.checked_path(role).open("rb") as file:
            headers.append(file.read(hosts.HEADER_BYTES))
    # Release 0.1 wrote the builder's processor into the manifest, so the libraries have the last word.
    return bundle._replace(host=min(hosts.of_libraries(headers), default=bundle.host))


def require_host(bundle: Manifest, host: str) -> None:
    """One bundle serves one kind of processor."""
    if bundle.libraries and bundle.host != host:
        raise Error(
            f"bundle {bundle.folder} is for {bundle.host} hosts, and the C++ compiler builds for {host}. "
            "Build into another folder, or set CXX to the compiler that made the bundle."
        )


def add(folder: Path, contents: Mapping[str, Content]) -> Manifest:
    """Puts each role's content in the bundle, which keeps its other files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):  # a lock file would be shipped
            return _add(existing(folder), contents)
    except OSError as error:
        raise Error(f"cannot write the bundle {folder}: {error}") from None


def _add(bundle: Manifest, contents: Mapping[str, Content]) -> Manifest:
    for host in hosts.of_libraries(content.data for content in contents.values()):
        require_host(bundle, host)
        bundle = bundle._replace(host=host)
    # C programs rely on fixed file names, yet a file that the manifest names must not change.
    # So one manifest switches to copies under other names, and a second switches back.
    staged, final = dict(bundle.entries), dict(bundle.entries)
    for role, content in contents.items():
        final[role] = staged[role] = Entry(path_of(role), manifest.sha256(content.data), content.build_id)
        if role in bundle.entries and bundle.entries[role].sha256 != final[role].sha256:
            staged[role] = final[role]._replace(path=final[role].sha256 + _STAGED)
    for entries in (staged, final):
        for role, content in contents.items():
            _write(bundle.folder / entries[role].path, content.data)
        bundle = bundle._replace(entries=entries)
        _write(bundle.folder / manifest.FILE_NAME, bundle.encode())
    for path in bundle.folder.glob("?" * 64 + _STAGED):
        if all(entry.path != path.name for entry in final.values()):
            path.unlink()
    return bundle


def path_of(role: str) -> str:
    return {manifest.HEADER: "itfs.h", manifest.TUNING: "tuning.json"}.get(role, f"{role}.so")


def _write(path: Path, data: bytes) -> None:
    """Replaces the file by a rename, since a running process may have the old one mapped."""
    if path.is_file() and not path.is_symlink() and path.read_bytes() == data:
        return
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(_PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
