"""A user's own GPU kernel, launched through the same pipeline as ours."""

import os
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from itfs.bundle import manifest, writer
from itfs.catalogue import TARGETS
from itfs.runtime import devices, library, memo, memory, shortcuts, tracing
from itfs.toolchain import cache, foreign, sources
from itfs.toolchain.kernels import Binary
from itfs.toolchain.launcher import Launcher

# By a ctypes type's own code, which is also struct's. A tensor is its address.
_C_TYPES = {
    **{"?": "bool", "f": "float", "d": "double", "P": "void*"},
    **{code: f"int{8 * struct.calcsize(code)}_t" for code in "bhilq"},
    **{code: f"uint{8 * struct.calcsize(code)}_t" for code in "BHILQ"},
}
_LAUNCH_CODES = "qPi7I"  # the struct's size, stream, device, grid, block and shared bytes
_MAX_GRID, _MAX_THREADS = (2**31 - 1, 65535, 65535), 1024


@dataclass(frozen=True)
class _Variant:
    """A kernel for one architecture. Like a catalogue's config, it names one library."""

    symbol: str
    arch: str
    codes: str
    binary: bytes = field(repr=False)

    @property
    def name(self) -> str:
        """A bundle finds a library by name, so the name changes with the binary and the arguments."""
        digest = sources.digest({"binary": self.binary}, self.symbol, self.codes)
        return f"kernel_{self.symbol[:64]}_{digest[:16]}"

    def launcher(self) -> Launcher:
        types, size = [_C_TYPES[code] for code in self.codes], struct.calcsize(self.codes)
        values = {"symbol": self.symbol, "parameters": types, "parameter_bytes": size}
        binary = Binary(self.name, self.name, lambda: self.binary)
        return Launcher(self.name, self.arch, "templates/kernel.cpp.jinja", values, binary=binary)


_prepared: dict[tuple["Kernel", torch.device], tuple[library.Library, Callable[[], int], int]]
_prepared = memo.call_cache()


class Kernel:
    """One `extern "C"` kernel, in a cubin, PTX or HSACO for each architecture.

    `binaries` holds paths or bytes. `args` names the kernel's parameters in order, each with
    torch.Tensor for a pointer, or with a ctypes number type.
    """

    def __init__(
        self, name: str, binaries: Mapping[str, str | os.PathLike[str] | bytes], args: Mapping[str, type]
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"name must be the kernel's C symbol, got {name!r}")
        for argument, value in (("binaries", binaries), ("args", args)):
            if not isinstance(value, Mapping):
                raise TypeError(f"{argument} must be a dict, got {type(value).__name__}")
        if not binaries:
            raise ValueError('binaries is empty; pass one such as {"sm_90a": "kernel.cubin"}')
        self.name, self._args = name, dict(args)
        self._codes = "".join(_code_of(argument, kind) for argument, kind in args.items())
        self._packer = struct.Struct(_LAUNCH_CODES + self._codes)
        self._variants = {arch: self._variant(arch, source) for arch, source in binaries.items()}

    def __call__(
        self, *values: Any, grid: Sequence[int], block: Sequence[int], shared_bytes: int = 0
    ) -> None:
        """Launches on the current stream of the tensors' device. A grid with a zero in it does nothing."""
        if len(values) != len(self._args):
            raise TypeError(
                f"{self.name} takes {len(self._args)} arguments {list(self._args)}, got {len(values)}"
            )
        grid, block = _sizes("grid", grid, 0, _MAX_GRID), _sizes("block", block, 1, (_MAX_THREADS,) * 3)
        if block[0] * block[1] * block[2] > _MAX_THREADS:
            raise ValueError(f"block may hold at most {_MAX_THREADS} threads, got {block}")
        if not isinstance(shared_bytes, int) or not 0 <= shared_bytes < 2**31:
            raise ValueError(f"shared_bytes must be a number of bytes, got {shared_bytes!r}")
        tracing.refuse_recording("An itfs.Kernel")
        parameters = [_checked(*each) for each in zip(self._args, self._codes, values, strict=True)]
        device = self._device_of(values)
        parameters = [
            memory.address(name, value) if isinstance(value, torch.Tensor) else value
            for name, value in zip(self._args, parameters, strict=True)
        ]
        found, stream, ordinal = _prepared.get((self, device)) or self._prepare(device)
        packed = self._packer.pack(
            self._packer.size, stream(), ordinal, *grid, *block, shared_bytes, *parameters
        )
        found.raise_for(found.launch(packed))

    def build(self, folder: str | os.PathLike[str]) -> None:
        """Adds a library for each binary to the bundle in `folder`, which is made if it is missing."""
        contents = {}
        for variant in self._variants.values():
            launcher = variant.launcher()
            content = writer.Content(cache.read(launcher.build()), launcher.build_id)
            contents[manifest.library_role(variant.arch, variant.name)] = content
        writer.add(Path(folder).expanduser(), contents)

    def _variant(self, arch: str, source: str | os.PathLike[str] | bytes) -> _Variant:
        if arch not in TARGETS or arch == "cpu":
            gpus = ", ".join(name for name in TARGETS if name != "cpu")
            raise ValueError(f"the keys of binaries must be among {gpus}; got {arch!r}")
        label = f"binaries[{arch!r}]"
        binary = _read(label, source)
        try:
            contents = foreign.read(binary)
        except ValueError as error:
            raise ValueError(f"{label} {error}") from None
        if not contents.serves(arch):
            raise ValueError(f"{label} was compiled for {contents.arch}, which does not run on {arch}")
        if self.name not in contents.kernels:
            raise ValueError(
                f"{label} has no kernel {self.name!r}; it has {sorted(contents.kernels)}. "
                'A kernel that is not extern "C" has a mangled name.'
            )
        sizes = [struct.calcsize(code) for code in self._codes]
        if sizes != contents.kernels[self.name]:
            raise ValueError(
                f"args {list(self._args)} have sizes {sizes} in bytes, but the parameters of {self.name} "
                f"in {label} have {contents.kernels[self.name]}"
            )
        return _Variant(self.name, arch, self._codes, binary)

    def _device_of(self, values: Sequence[Any]) -> torch.device:
        found = {
            name: v.device for name, v in zip(self._args, values, strict=True) if isinstance(v, torch.Tensor)
        }
        if len(set(found.values())) != 1:
            places = ", ".join(f"{name} on {device}" for name, device in found.items()) or "no tensor"
            raise ValueError(
                f"{self.name} needs tensors on one device, to choose where it runs; got {places}"
            )
        return next(iter(found.values()))

    def _prepare(self, device: torch.device) -> tuple[library.Library, Callable[[], int], int]:
        arch = devices.arch_of(device)
        if arch in ("sm_89", "compute_80") and arch not in self._variants:
            arch = "sm_80"  # which stands for any 8.x
        if arch not in self._variants:
            raise ValueError(
                f"{self.name} has binaries for {', '.join(self._variants)}, "
                f"but its tensors are on {device}, which needs {arch}"
            )
        variant = self._variants[arch]
        found = library.locate(
            variant, "kernel", lambda: variant.launcher().build(), "Call this Kernel's build(DIR)"
        )
        _prepared[self, device] = prepared = found, shortcuts.stream_getter(device), devices.ordinal(device)
        return prepared


def _code_of(name: str, kind: type) -> str:
    if kind is torch.Tensor:
        return "P"
    code = getattr(kind, "_type_", None) if isinstance(kind, type) else None
    if code == "P" or code not in _C_TYPES:
        raise TypeError(f"args[{name!r}] must be torch.Tensor or a ctypes number type, got {kind!r}")
    return str(code)


def _read(label: str, source: str | os.PathLike[str] | bytes) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"{label} must be a path or bytes, got {type(source).__name__}")
    try:
        return Path(os.path.expanduser(source)).read_bytes()
    except OSError as error:
        raise ValueError(f"{label}: can't read {str(source)[:200]!r}: {error.strerror}") from None


def _sizes(name: str, sizes: Sequence[int], least: int, most: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(sizes, tuple | list) or not 1 <= len(sizes) <= 3:
        raise TypeError(f"{name} must be a tuple of one to three integers, got {sizes!r}")
    if not all(isinstance(n, int) and least <= n <= limit for n, limit in zip(sizes, most, strict=False)):
        raise ValueError(f"{name} must hold integers from {least} up to {tuple(most)}, got {sizes!r}")
    return (*sizes, 1, 1)[:3]


def _checked(name: str, code: str, value: Any) -> Any:
    if code == "P":
        if value is not None and not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor or None, got {type(value).__name__}")
        return 0 if value is None else tracing.waited(value)
    # A tensor would pass for a number, at the cost of a hidden wait for the GPU.
    if not isinstance(value, (int, float) if code in "fd" else int):
        raise TypeError(
            f"{name} must be a Python number that fits {_C_TYPES[code]}, got {type(value).__name__}"
        )
    try:
        struct.pack("<f" if code == "f" else code, value)  # only the standard "f" reports an overflow
    except (struct.error, OverflowError):
        raise ValueError(f"{name} must fit {_C_TYPES[code]}, got {value}") from None
    return value
