"""The whole build of one library: binary, render, link, through the disk cache."""

import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

from itfs import abi, settings
from itfs.catalogue import WEIGHTS, Config
from itfs.errors import Error
from itfs.toolchain import cache, render, sources
from itfs.toolchain.kernels import Binary, Kernels
from itfs.toolchain.link import Linker
from itfs.toolchain.targets import flags_of, switches_of, target_of

_EMBED_TEMPLATE = "templates/binary.h.jinja"
_ID_TEMPLATE = "templates/build_id.h.jinja"


class Launcher:
    """All that goes into one library. Making one starts no process and writes nothing."""

    def __init__(
        self,
        name: str,
        arch: str,
        template: str,
        values: Mapping[str, object],
        flags: Sequence[str] = (),
        binary: Binary | None = None,
    ) -> None:
        target, switches = target_of(arch), switches_of(arch)
        flags = [
            *flags_of(switches),
            *flags,
            *(flag for flag in settings.kernel_flags() if flag.startswith("-D")),
        ]
        self.name, self.arch, self._template, self._binary = name, arch, template, binary
        self._files = sources.snapshot(
            template, render.HEADER_TEMPLATE, _EMBED_TEMPLATE, _ID_TEMPLATE, switches=switches
        )
        self._values = {**values, **render.header_values(), "target": target}
        self._linker = Linker()
        self._command = self._linker.command(target, "launcher.cpp", flags)
        # The id leaves the compilers out, so that tactics tuned on one machine fit a bundle from another.
        structs = [struct.layout for struct in abi.STRUCTS.values()]
        settled = values, arch, structs, self._values["enums"], flags, binary and binary.source_hash
        self.build_id = sources.code_digest(self._files, switches, *settled)[:16]
        compiler = self._command, self._linker.identity(), platform.machine()
        self.key = sources.digest({}, self.build_id, binary and binary.key, compiler)

    @classmethod
    def of(cls, config: Config) -> "Launcher":
        # A config's fields become file names and source code, so only the catalogue's may pass.
        sizes_are_numbers = all(type(size) is int and size > 0 for size in config.fixed_n_k or ())
        if config.weights not in WEIGHTS.get(config.op, ()) or not sizes_are_numbers:
            raise Error(f"{config} is not in the catalogue")
        binary = None if config.arch == "cpu" else Kernels(config).binary()
        template = f"templates/{config.op}.cpp.jinja"
        return cls(config.name, config.arch, template, {"config": config}, flags_of(config.defines), binary)

    def build(self) -> Path:
        """The library's path in the disk cache. Threads and processes may race here."""
        return cache.fetch(cache.entry_name(self.name, self.arch, self.key, "so"), self._link)

    def _link(self) -> bytes:
        files, embedding = dict(self._files), ""
        if self._binary:
            files["binary.bin"] = self._binary.read()
            embedding = self._render(_EMBED_TEMPLATE, size=len(files["binary.bin"]))
        source = self._render(self._template, header=self._render(render.HEADER_TEMPLATE), binary=embedding)
        files["launcher.cpp"] = (source + self._render(_ID_TEMPLATE, build_id=self.build_id)).encode()
        with sources.unpacked(files, f"{self.name}-{self.arch}") as folder:
            return self._linker.link(self._command, folder)

    def _render(self, template: str, **more: object) -> str:
        return render.render(self._files, template, {**self._values, **more})
