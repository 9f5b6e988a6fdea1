"""Finds a config's library (memory, bundles, disk cache, build) and calls it through ctypes."""

import copy
import ctypes
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from itfs import bundle, settings
from itfs.abi import Status
from itfs.bundle.search import Named
from itfs.catalogue import Config, config_for
from itfs.errors import Error
from itfs.log import timed
from itfs.runtime.memo import call_cache

stand_in_drivers: dict[str, str] = {}  # by arch; set through devices.override
_found: dict[Config, "Library"] = call_cache()
_bundled: dict[Config, Config] = call_cache()
_opened: dict[Path, list[int]] = {}  # the inodes that each path has had
_MAX_TACTICS = 1024


class Plan(NamedTuple):
    tactic: int
    workspace_bytes: int
    description: str


class _CPlan(ctypes.Structure):
    _fields_ = (
        ("tactic", ctypes.c_int64),
        ("workspace_bytes", ctypes.c_int64),
        ("description", ctypes.c_char * 240),
    )


class Library:
    """A loaded launcher. `packed` is always the operation's C struct."""

    def __init__(self, path: Path, op: str, driver_path: str | None = None) -> None:
        self.path, self._op = path, op
        try:
            self._dll = _open_with_driver(path, driver_path) if driver_path else _open(path)
            launch = self._dll[f"itfs_{op}"]
            self._dll.itfs_last_error.restype = self._dll.itfs_build_id.restype = ctypes.c_char_p
        except (OSError, AttributeError) as error:
            raise Error(f"can't load {path}: {error}") from None
        self.launch: Callable[[bytes], int] = launch  # bytes pass as a pointer; argtypes would only add time
        self.build_id: str = self._dll.itfs_build_id().decode()

    def has(self, op: str) -> bool:
        return hasattr(self._dll, f"itfs_{op}")

    def for_op(self, op: str) -> "Library":
        """The same file, launching another of its operations."""
        if not self.has(op):
            raise Error(f"{self.path} was built by a release that has no {op}. Build its bundle again.")
        other = copy.copy(self)
        other._op, other.launch = op, self._dll[f"itfs_{op}"]
        return other

    def raise_for(self, status: int) -> None:
        if status != Status.OK:
            message = self._dll.itfs_last_error().decode(errors="replace")
            raise ValueError(message) if status == Status.BAD_ARGUMENT else Error(message)

    def plan(self, packed: bytes, processors: int = 0) -> Plan:
        plan = _CPlan()
        self.raise_for(getattr(self._dll, f"itfs_{self._op}_plan")(packed, processors, ctypes.byref(plan)))
        return Plan(plan.tactic, plan.workspace_bytes, plan.description.decode())

    def tactics(self, packed: bytes, processors: int = 0) -> list[int]:
        tactics, count = (ctypes.c_int64 * _MAX_TACTICS)(), ctypes.c_int32(_MAX_TACTICS)
        function = getattr(self._dll, f"itfs_{self._op}_tactics")
        self.raise_for(function(packed, processors, tactics, ctypes.byref(count)))
        return tactics[: count.value]


def serving(op: str, weights: str, arch: str) -> Config:
    """The config that an architecture's calls use. A bundle for sm_80 goes on serving sm_89."""
    config = config_for(op, weights, arch)
    if config.arch == "sm_89" and config not in _bundled:
        older = Config(op, weights, "sm_80")
        _bundled[config] = older if bundle.lookup(config) is None and bundle.lookup(older) else config
    return _bundled.get(config, config)


def find(config: Config) -> Library:
    library = _found.get(config)
    if library is None:
        what = "--tuning FILE" if config.fixed_n_k else f"--config {config.name} --arch {config.arch}"
        command = f"Run `itfs build {what} -o DIR`"
        library = _found[config] = locate(config, config.op, lambda: _build(config), command)
    return library


def locate(wanted: Named, op: str, build: Callable[[], Path], how_to_bundle: str) -> Library:
    """Loads a library from a bundle, or else from where `build` finds or puts it."""
    with timed(f"finding {wanted.name} for {wanted.arch}"):
        path = bundle.lookup(wanted)
        if path is None and settings.no_jit():
            raise Error(
                f"{wanted.name} for {wanted.arch} is in no bundle, and ITFS_NO_JIT forbids building it. "
                f"{how_to_bundle} and set ITFS_BUNDLE=DIR."
            )
        path = path or build()
        return _load(path, path.stat().st_ino, op, stand_in_drivers.get(wanted.arch))


def _build(config: Config) -> Path:
    from itfs.toolchain.launcher import Launcher  # 15 ms that serving from a bundle need not pay

    return Launcher.of(config).build()


@functools.cache
def _load(path: Path, inode: int, op: str, driver_path: str | None) -> Library:
    """Keeps a library, and so the module that it loaded on the GPU, when calls are forgotten."""
    return Library(path, op, driver_path)


def _open(path: Path) -> ctypes.CDLL:
    """dlopen knows a library by its name, so a file that was replaced needs another spelling."""
    inodes, inode = _opened.setdefault(path, []), path.stat().st_ino
    if inode not in inodes:
        inodes.append(inode)
    return ctypes.CDLL(f"{path.parent}/{'./' * inodes.index(inode)}{path.name}")


def _open_with_driver(path: Path, driver_path: str) -> ctypes.CDLL:
    """A library binds its driver once, so each driver gets its own copy of the library."""
    with tempfile.TemporaryDirectory(prefix="itfs-") as folder:
        dll = ctypes.CDLL(shutil.copy(path, folder))
    dll.itfs_use_driver(os.fsencode(driver_path))
    return dll
