"""Every environment variable that the package reads. Each is read when needed; empty means unset."""

import functools
import logging
import os
import shlex
from pathlib import Path

from itfs.errors import Error


def cache_dir() -> Path | None:
    """None when nothing names a folder and the user has no home."""
    if folder := _path("ITFS_CACHE_DIR"):
        return folder
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "itfs")
    return None


def bundles() -> list[str]:
    folders = os.environ.get("ITFS_BUNDLE", "").split(os.pathsep)
    return [_anchored("ITFS_BUNDLE", folder) for folder in folders if folder]


def no_jit() -> bool:
    yes, no = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
    return _choice("ITFS_NO_JIT", *yes, *no) in yes


def tuning_file() -> Path | None:
    return _path("ITFS_TUNING_FILE")


def log_level(variable: str = "ITFS_LOG_LEVEL") -> int | None:
    name = _choice(variable, "debug", "info", "warning", "error", "critical")
    return getattr(logging, name.upper()) if name else None


def cxx() -> list[str]:
    """A program's path as it stands, or a command such as "ccache g++"."""
    command = os.environ.get("CXX", "").strip() or "g++"
    if os.path.isfile(whole := _program("CXX", command)):
        return [whole]
    program, *arguments = _words("CXX") or [command]
    return [_program("CXX", program), *arguments]


def nvcc() -> str | None:
    return _program("ITFS_NVCC", os.environ.get("ITFS_NVCC", "")) or None


def cuda_home() -> Path | None:
    return _path("CUDA_HOME")


def rocm_path() -> Path | None:
    return _path("ROCM_PATH")


def cuda_compiler() -> str:
    return _choice("ITFS_CUDA_COMPILER", "nvrtc", "nvcc") or "nvrtc"


def dump_dir() -> Path | None:
    return _path("ITFS_DUMP_DIR")


def kernel_flags() -> list[str]:
    """For work on the kernels: extra flags for their compiler. The launcher's gets those with -D."""
    return _words("ITFS_KERNEL_FLAGS")


def check() -> None:
    """Raises Error for a value that would otherwise be refused only when some step needs it."""
    for read in (no_jit, log_level, cxx, cuda_compiler, kernel_flags):
        read()


def _path(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(_anchored(variable, value)) if value else None


def _program(variable: str, name: str) -> str:
    """A bare name is left to be found on PATH."""
    return _anchored(variable, name) if os.sep in name else name


def _anchored(variable: str, path: str) -> str:
    path = os.path.expanduser(path)
    return path if os.path.isabs(path) else _from_first_folder(variable, path)


@functools.cache
def _from_first_folder(variable: str, path: str) -> str:
    """Remembered, so that a relative path keeps its meaning when the process changes its folder."""
    return os.path.join(os.getcwd(), path)


def _choice(variable: str, *choices: str) -> str:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in choices:
        raise Error(f"{variable} must be one of {', '.join(choices)}; got {os.environ[variable]!r}")
    return value


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise Error(f"{variable}={os.environ[variable]!r} can't be split into words: {error}") from None
