"""A config's device binary: the shipped one while it is fresh, else one compiled through the cache."""

import hashlib
import json
import lzma
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from itfs import settings
from itfs.catalogue import Config
from itfs.log import logger, timed
from itfs.toolchain import cache, sources, tools
from itfs.toolchain.targets import flags_of, switches_of, target_of, vendor_of

SHIPPED_FOLDERS = {"cuda": "cubins", "hip": "hsa"}


class Binary(NamedTuple):
    """Known by its key, and read only if its launcher has to be built."""

    source_hash: str
    key: str  # changes with the bytes
    read: Callable[[], bytes]


class Kernels:
    """A config's device code, as its sources are now."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.vendor = vendor_of(config.arch)
        self.source = f"kernels/{config.op}.cu"
        switches = switches_of(config.arch)
        self.files = sources.snapshot(self.source, switches=switches)
        self.flags = [*flags_of(switches | config.defines), *settings.kernel_flags()]
        self.source_hash = sources.code_digest(
            self.files, switches, config.arch, self.vendor.FLAGS, self.flags
        )

    @cached_property
    def shipped_path(self) -> Path:
        arch = self.config.arch
        folder = sources.root() / SHIPPED_FOLDERS[target_of(arch).driver] / arch
        return folder / f"{self.config.name}.{self.vendor.suffix(arch)}.xz"

    def compile(self, compiler: tools.KernelCompiler) -> tools.Output:
        label = f"{self.config.name}-{self.config.arch}"
        with timed(f"compiling {label}"), sources.unpacked(self.files, label) as folder:
            return compiler.compile(folder, self.source, self.config.arch, self.flags)

    def shipped_fault(self) -> str | None:
        """Why the shipped binary can't be used, if it can't."""
        entry = read_manifest(self.shipped_path.parent).get(self.config.name)
        if entry is None or not self.shipped_path.is_file():
            return "missing"
        if entry["source_hash"] != self.source_hash:
            return "stale"
        if entry["sha256"] != hashlib.sha256(self.shipped_path.read_bytes()).hexdigest():
            return "damaged"
        return None

    def binary(self) -> Binary:
        name, arch = self.config.name, self.config.arch
        fault = self.shipped_fault()
        if fault is None:
            packed = self.shipped_path.read_bytes()
            return Binary(
                self.source_hash, hashlib.sha256(packed).hexdigest(), lambda: lzma.decompress(packed)
            )
        logger().info("the shipped binary of %s for %s is %s; using the run-time compiler", name, arch, fault)
        compiler = self.vendor.compiler()
        key = sources.digest({}, self.source_hash, compiler.identity())
        entry = cache.entry_name(name, arch, key, self.vendor.suffix(arch))

        def read() -> bytes:
            return cache.read(cache.fetch(entry, lambda: self.compile(compiler).binary))

        return Binary(self.source_hash, key, read)


def read_manifest(folder: Path) -> dict[str, Any]:
    """The entries of a folder of shipped binaries, by config name."""
    try:
        return json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError):
        return {}
