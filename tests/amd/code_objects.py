"""Reads the AMD code objects. `python -m tests.amd.code_objects` prints what each kernel uses."""

import functools
import io
from dataclasses import dataclass

import msgpack
from elftools.elf.elffile import ELFFile

from itfs.catalogue import Config, configs
from itfs.toolchain.kernels import Kernels

LDS_BYTES = {"gfx942": 64 * 1024, "gfx950": 160 * 1024}  # of a CU
CONFIGS = [config for arch in LDS_BYTES for config in configs(arch)]
_SIMDS, _REGISTERS, _MOST_WAVES = 4, 512, 8  # of a CU; of a SIMD's lane; of a SIMD


@dataclass(frozen=True)
class Kernel:
    name: str
    arch: str
    argument_bytes: tuple[int, ...]
    threads: int
    registers: int  # vector and accumulator registers together
    lds_bytes: int
    uses_scratch: bool

    @property
    def waves(self) -> float:
        """On each SIMD, when as many whole blocks are resident as fit."""
        block_waves = self.threads // 64
        by_registers = min(_REGISTERS // (-(-max(self.registers, 1) // 8) * 8), _MOST_WAVES)
        blocks = min(by_registers * _SIMDS // block_waves, LDS_BYTES[self.arch] // max(self.lds_bytes, 1))
        return blocks * block_waves / _SIMDS


@functools.cache
def binary_of(config: Config) -> bytes:
    return Kernels(config).binary().read()


def metadata_of(config: Config) -> dict:
    (note,) = ELFFile(io.BytesIO(binary_of(config))).get_section_by_name(".note").iter_notes()
    return msgpack.unpackb(note["n_descdata"])


def kernels_of(config: Config) -> list[Kernel]:
    return [
        Kernel(
            entry[".name"],
            config.arch,
            tuple(arg[".size"] for arg in entry[".args"] if not arg[".value_kind"].startswith("hidden")),
            entry[".max_flat_workgroup_size"],
            entry[".vgpr_count"],
            entry[".group_segment_fixed_size"],
            any(
                entry[key]
                for key in (".private_segment_fixed_size", ".vgpr_spill_count", ".uses_dynamic_stack")
            ),
        )
        for entry in metadata_of(config)["amdhsa.kernels"]
    ]


def table() -> str:
    found: dict[str, list[Kernel]] = {}
    for config in CONFIGS:
        for kernel in kernels_of(config):
            found.setdefault(f"{config.op}: `{kernel.name}`", []).append(kernel)
    rows = [["Kernel", "Threads", "LDS bytes"]]
    rows[0] += [f"{arch} {what}" for arch in LDS_BYTES for what in ("registers", "waves")]
    rows.append(["---"] * len(rows[0]))
    for name, kernels in found.items():
        rows.append([name, _range(kernels, "threads"), _range(kernels, "lds_bytes")])
        for arch in LDS_BYTES:
            here = [kernel for kernel in kernels if kernel.arch == arch]
            rows[-1] += [_range(here, "registers"), _range(here, "waves")]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _range(kernels: list[Kernel], field: str) -> str:
    values = [getattr(kernel, field) for kernel in kernels]
    return " to ".join(f"{value:g}" for value in sorted({min(values), max(values)}))


if __name__ == "__main__":
    print(table())
