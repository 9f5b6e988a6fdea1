"""Reads from a user's cubin, PTX or HSACO what it is for and which kernels it holds.

A driver reports a wrong architecture only on the GPU, and wrong parameters often not at all.
"""

import io
import re
import struct
from dataclasses import dataclass
from typing import Any

from itfs.catalogue import TARGETS


@dataclass(frozen=True)
class Contents:
    arch: str  # as the binary states it; compute_* for PTX
    kernels: dict[str, list[int]]  # the bytes of each parameter

    def serves(self, arch: str) -> bool:
        if self.arch.startswith("gfx") or TARGETS[arch].driver != "cuda":
            return self.arch == arch
        # Only the major counts: sm_80 also stands for every other 8.x.
        built, wanted = (int(re.sub(r"\D", "", name)) // 10 for name in (self.arch, arch))
        if self.arch.startswith("compute_") and self.arch[-1].isdigit():
            return built <= wanted  # the driver compiles plain PTX for any later GPU
        return built == wanted and not arch.startswith("compute_")


def read(binary: bytes) -> Contents:
    """Raises ValueError with what the bytes are instead."""
    if binary.startswith((b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")):
        raise ValueError("is an offload bundle; compile it with --no-gpu-bundle-output")
    try:
        return _elf(binary) if binary.startswith(b"\x7fELF") else _ptx(binary.decode())
    except (struct.error, LookupError, ValueError):
        raise ValueError("is not a whole cubin, PTX or HSACO") from None


def _elf(binary: bytes) -> Contents:
    from elftools.common.exceptions import ELFError  # only a user's kernel needs this package
    from elftools.elf.elffile import ELFFile

    try:
        elf = ELFFile(io.BytesIO(binary))
        if any(
            elf[f"e_{t}off"] + elf[f"e_{t}entsize"] * elf[f"e_{t}num"] > len(binary) for t in ("ph", "sh")
        ):
            raise ValueError("a table of headers is cut short")
        return {"EM_CUDA": _cubin, "EM_AMDGPU": _hsaco}[elf["e_machine"]](elf)
    except (ELFError, OverflowError, TypeError) as error:
        raise ValueError(error) from None


def _cubin(elf: Any) -> Contents:
    sections = {section.name: section for section in elf.iter_sections()}
    names = [name.removeprefix(".nv.constant0.") for name in sections if name.startswith(".nv.constant0.")]
    kernels = {name: _cubin_parameters(sections[f".nv.info.{name}"].data()) for name in names}
    flags = elf["e_flags"] if elf["e_ident"]["EI_ABIVERSION"] < 8 else elf["e_flags"] >> 8
    return Contents(f"sm_{flags & 0xFF}", kernels)


def _cubin_parameters(info: bytes) -> list[int]:
    """`info` is a run of attributes: a form, a kind, and a value or the length of one."""
    sized_form, parameter_kind, wide_parameter_kind = 4, 0x17, 0x45
    sizes, at = {}, 0
    while at < len(info):
        form, kind, length = struct.unpack_from("<BBH", info, at)
        if kind in (parameter_kind, wide_parameter_kind):
            ordinal, bits = struct.unpack_from("<4xH2xI", info, at + 4)
            sizes[ordinal] = bits >> 18 if kind == parameter_kind else bits & 0xFFFF
        at += 4 + (length if form == sized_form else 0)
    return [sizes[ordinal] for ordinal in sorted(sizes)]


def _hsaco(elf: Any) -> Contents:
    import msgpack

    notes = (note for section in elf.iter_sections("SHT_NOTE") for note in section.iter_notes())
    parts = [msgpack.unpackb(note["n_descdata"]) for note in notes if note["n_name"] == "AMDGPU"]
    kernels = {
        kernel[".symbol"].removesuffix(".kd"): [
            arg[".size"] for arg in kernel.get(".args", ()) if not arg[".value_kind"].startswith("hidden")
        ]
        for part in parts  # a note for each object file that was linked
        for kernel in part["amdhsa.kernels"]
    }
    return Contents(re.findall(r"amdhsa--(gfx[0-9a-z-]+)", parts[0]["amdhsa.target"])[0], kernels)


def _ptx(text: str) -> Contents:
    kernels = {}
    for name, parameters in re.findall(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?", text):
        found = re.findall(r"\.[bfsu](\d+)\b[^,\[]*(?:\[(\d+)\])?", parameters)
        kernels[name] = [int(bits) // 8 * int(count or 1) for bits, count in found]
    return Contents("compute_" + re.findall(r"\.target\s+sm_(\w+)", text)[0], kernels)
