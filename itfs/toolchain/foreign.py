"""Reads from a user's cubin, PTX or HSACO what it is for and which kernels it holds.

A driver reports a wrong architecture only on the GPU, and wrong parameters often not at all.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from itfs.catalogue import TARGETS

_ELF_CUDA, _ELF_AMDGPU = 190, 224


@dataclass(frozen=True)
class Contents:
    arch: str  # as the binary states it; compute_* for PTX
    kernels: dict[str, list[int]]  # the bytes of each parameter

    def serves(self, arch: str) -> bool:
        if self.arch.startswith("gfx") or TARGETS[arch].driver != "cuda":
            return self.arch == arch
        # Only the major counts: sm_80 also stands for an sm_89, whose own code has no other key.
        built, wanted = (int(re.sub(r"\D", "", name)) // 10 for name in (self.arch, arch))
        if self.arch.startswith("compute_") and self.arch[-1].isdigit():
            return built <= wanted  # the driver compiles plain PTX for any later GPU
        return built == wanted and not arch.startswith("compute_")


def read(binary: bytes) -> Contents:
    """Raises ValueError with what the bytes are instead."""
    if binary.startswith((b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")):
        raise ValueError("is an offload bundle; compile it with --no-gpu-bundle-output")
    try:
        if not binary.startswith(b"\x7fELF"):
            return _ptx(binary.decode())
        (machine,) = struct.unpack_from("<H", binary, 18)
        return {_ELF_CUDA: _cubin, _ELF_AMDGPU: _hsaco}[machine](binary, dict(_sections(binary)))
    except (struct.error, LookupError, ValueError):
        raise ValueError("is not a whole cubin, PTX or HSACO") from None


def _sections(elf: bytes) -> Iterator[tuple[str, bytes]]:
    programs, table, _, _, program_size, program_count, size, count, names = struct.unpack_from(
        "<QQI6H", elf, 32
    )
    if max(programs + program_size * program_count, table + size * count) > len(elf):
        raise ValueError("truncated")
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * size) for index in range(count)]
    for name, offset, length in headers:
        start = headers[names][1] + name
        yield elf[start : elf.index(0, start)].decode(), elf[offset : offset + length]


def _cubin(elf: bytes, sections: dict[str, bytes]) -> Contents:
    abi_version, flags = elf[8], elf[48:52]
    names = [name.removeprefix(".nv.constant0.") for name in sections if name.startswith(".nv.constant0.")]
    kernels = {name: _cubin_parameters(sections[f".nv.info.{name}"]) for name in names}
    return Contents(f"sm_{flags[0] if abi_version < 8 else flags[1]}", kernels)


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


def _hsaco(elf: bytes, sections: dict[str, bytes]) -> Contents:
    """The note is MessagePack with sorted keys, so a kernel's .args come before its .symbol."""
    note = sections[".note"]
    kernels = {}
    for fields, name in re.findall(rb"(.*?)\xa7\.symbol(?:\xd9.|\xda..|.)([\w$.]+?)\.kd", note, re.DOTALL):
        found = re.findall(
            rb"\xa5\.size(?:\xcd(..)|\xcc?(.)).*?\xab\.value_kind.(hidden)?", fields, re.DOTALL
        )
        kernels[name.decode()] = [
            int.from_bytes(two or one, "big") for two, one, hidden in found if not hidden
        ]
    return Contents(re.findall(rb"amdhsa--(gfx[0-9a-z-]+)", note)[0].decode(), kernels)


def _ptx(text: str) -> Contents:
    kernels = {}
    for name, parameters in re.findall(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?", text):
        found = re.findall(r"\.[bfsu](\d+)\b[^,\[]*(?:\[(\d+)\])?", parameters)
        kernels[name] = [int(bits) // 8 * int(count or 1) for bits, count in found]
    return Contents("compute_" + re.findall(r"\.target\s+sm_(\w+)", text)[0], kernels)
