"""Compiles a config's device code for the host. The headers here join those in kernels/, or replace them."""

import ctypes
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from itfs.catalogue import Config
from itfs.toolchain import cache, sources, tools
from itfs.toolchain.targets import flags_of


class Gpu(NamedTuple):
    lanes: int
    native_fp8: str
    processors: int


GPUS = {
    "gfx942": Gpu(64, "kFp8fnuz", 304),
    "gfx950": Gpu(64, "kFp8", 256),
    "sm_80": Gpu(32, "kNoDtype", 108),
    "sm_90a": Gpu(32, "kFp8", 132),
    "sm_100": Gpu(32, "kFp8", 148),
    "sm_120": Gpu(32, "kFp8", 170),
    "compute_90": Gpu(32, "kFp8", 132),
}


class Edit(NamedTuple):
    """Replaces one occurrence of `old` in a file such as "kernels/staged.h"."""

    file: str
    old: str
    new: str
    occurrence: int = 0

    def apply(self, source: bytes) -> bytes:
        start = [*re.finditer(re.escape(self.old.encode()), source)][self.occurrence].start()
        return source[:start] + self.new.encode() + source[start + len(self.old) :]


_FLAGS = (
    *("-std=c++17", "-pipe", "-Og", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"),
    *("-fno-strict-aliasing", "-fno-exceptions", "-fno-math-errno", "-fcf-protection=none"),
    "-U_FORTIFY_SOURCE",  # which forbids a jump from one stack to another
    # A GPU faults on a misaligned access, and an index past an array would go unnoticed there.
    *("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"),
)


@functools.cache
def host_library(config: Config, edits: tuple[Edit, ...]) -> ctypes.PyDLL:
    """As a PyDLL it keeps the interpreter's lock, so that two threads never launch at once."""
    gpu, source = GPUS[config.arch], f"kernels/{config.op}.cu"
    files = sources.snapshot(source)
    files.update(
        {f"kernels/{path.name}": path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.h"))}
    )
    for edit in edits:
        files[edit.file] = edit.apply(files[edit.file])
    defines = {"ITFS_EMULATED": 1, "ITFS_EMULATED_LANES": gpu.lanes, "ITFS_EMULATED_FP8": gpu.native_fp8}
    if config.arch == "sm_90a":
        defines["ITFS_HOPPER"] = 1
    arguments = [*_FLAGS, *flags_of({**config.defines, **defines}), "-Ikernels", "-x", "c++", source]
    return ctypes.PyDLL(str(build(config.name, files, arguments)))


def build(name: str, files: sources.Files, arguments: Sequence[str]) -> Path:
    """Runs g++ on the files, unless the disk cache has the result."""

    def compile_files() -> bytes:
        with sources.unpacked(files, f"{name}-emulated") as folder:
            return tools.produce(["g++", *arguments], folder, "emulated.so").binary

    key = sources.digest(files, list(arguments))
    return cache.fetch(cache.entry_name(name, "emulated", key, "so"), compile_files)
