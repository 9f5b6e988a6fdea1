"""Finds a library among the bundles of this process. Nothing here writes, compiles or imports torch."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from itfs import settings
from itfs.bundle import manifest
from itfs.bundle.manifest import Manifest
from itfs.errors import Error


class Named(Protocol):
    """A catalogue config, or a user's kernel."""

    @property
    def name(self) -> str: ...

    @property
    def arch(self) -> str: ...


_folders: list[str] = []
_listeners: list[Callable[[], None]] = []


def load_bundle(path: str | os.PathLike[str]) -> None:
    """Serves later calls from this bundle, ahead of those loaded before and of ITFS_BUNDLE's."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be the path of a bundle's folder, got {type(path).__name__}.")
    _folders.insert(0, str(manifest.read_for_this_host(os.path.expanduser(path)).folder))
    for listener in _listeners:
        listener()


def on_load(listener: Callable[[], None]) -> None:
    """Has `listener` called after each load_bundle, so that it can forget what it found before."""
    _listeners.append(listener)


def loaded() -> list[Manifest]:
    """The bundles in the order of search. Read afresh, since a running server's may be rebuilt."""
    return [manifest.read_for_this_host(folder) for folder in dict.fromkeys([*_folders, *settings.bundles()])]


def lookup(config: Named) -> Path | None:
    """The config's library in the first bundle that has it.

    Only the name and the architecture count, so a bundle outlives the release that built it.
    """
    role = manifest.library_role(config.arch, config.name)
    return next((bundle.checked_path(role) for bundle in loaded() if role in bundle.entries), None)


def tuning_files() -> list[Path]:
    """A damaged one costs only speed, so it is left out with a warning."""
    paths = []
    for bundle in (bundle for bundle in loaded() if manifest.TUNING in bundle.entries):
        try:
            paths.append(bundle.checked_path(manifest.TUNING))
        except Error as error:
            warnings.warn(f"Ignoring a tuning file: {error}", stacklevel=1)
    return paths
