"""Compiles a config's device code for the host. The headers in arch/ replace those of kernels/arch/."""

import ctypes
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from itfs.catalogue import Config
from itfs.toolchain import cache, sources, tools
from itfs.toolchain.targets import flags_of, switches_of


class Gpu(NamedTuple):
    processors: int


GPUS = {
    "gfx942": Gpu(304),
    "gfx950": Gpu(256),
    "sm_80": Gpu(108),
    "sm_89": Gpu(142),
    "sm_90a": Gpu(132),
    "sm_100": Gpu(148),
    "sm_120": Gpu(170),
    "compute_80": Gpu(16),
    "compute_90": Gpu(132),
}


class Edit(NamedTuple):
    """Replaces one occurrence of `old` in a file such as "kernels/staged/kernel.h"."""

    file: str
    old: str
    new: str
    occurrence: int = 0

    def apply(self, source: bytes) -> bytes:
        start = [*re.finditer(re.escape(self.old.encode()), source)][self.occurrence].start()
        return source[:start] + self.new.encode() + source[start + len(self.old) :]


_MAINLOOP_FOLDERS = {"bulk", "staged", "stream", "tile", "weight_only"}
_FLAGS = (
    *("-std=c++17", "-pipe", "-Og", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"),
    *("-fno-strict-aliasing", "-fno-exceptions", "-fno-math-errno", "-fcf-protection=none"),
    "-mno-red-zone",  # the context switch pushes on the stack
    "-U_FORTIFY_SOURCE",  # which forbids a jump from one stack to another
    # A GPU faults on a misaligned access, and an index past an array would go unnoticed there.
    *("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"),
    # The tests spend longer in these passes than the passes save them.
    *("-fdisable-rtl-combine", "-fdisable-rtl-cse1", "-fdisable-rtl-postreload", "-fno-forward-propagate"),
    *("-fno-asynchronous-unwind-tables", "--param=ggc-min-heapsize=1000000"),
)


def host_kernel(config: Config, edits: tuple[Edit, ...], name: str) -> Any:
    """A fault in a mainloop's folder is planted only in the kernels named after it, each compiled alone."""
    folders = [Path(edit.file).parent.name for edit in edits]
    if not folders or not _MAINLOOP_FOLDERS.issuperset(folders):
        return getattr(_library(config, edits, ""), name)
    is_edited = any(folder in name for folder in folders)
    return getattr(_library(config, edits, name) if is_edited else _library(config, (), ""), name)


@functools.cache
def _library(config: Config, edits: tuple[Edit, ...], only_kernel: str) -> ctypes.PyDLL:
    """As a PyDLL it keeps the interpreter's lock, so that two threads never launch at once."""
    switches, source = switches_of(config.arch), f"kernels/{config.op}.cu"
    files = sources.snapshot(source, switches=switches)
    headers = sorted(Path(__file__).with_name("arch").glob("*.h"))
    files |= {f"kernels/arch/{path.name}": path.read_bytes() for path in headers}
    for edit in edits:
        files[edit.file] = edit.apply(files[edit.file])
    defines = *flags_of(switches | config.defines), f'-DITFS_ONLY_KERNEL="{only_kernel}"'
    arguments = [*_FLAGS, *defines, "-Ikernels", "-x", "c++", source]
    return ctypes.PyDLL(str(build(config.name, files, arguments)))


def build(name: str, files: sources.Files, arguments: Sequence[str]) -> Path:
    """Runs g++ on the files, unless the disk cache has the result."""

    def compile_files() -> bytes:
        with sources.unpacked(files, f"{name}-emulated") as folder:
            return tools.produce(["g++", *arguments], folder, "emulated.so").binary

    key = sources.code_digest(files, {}, list(arguments))
    return cache.fetch(cache.entry_name(name, "emulated", key, "so"), compile_files)
