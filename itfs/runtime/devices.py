"""What a torch device means to a launcher: an architecture and an ordinal."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from itfs.catalogue import TARGETS, configs
from itfs.errors import Error
from itfs.runtime import library, memo

_NVIDIA_ARCHS = {8: "sm_80", 9: "sm_90a", 10: "sm_100", 12: "sm_120"}  # by major compute capability
# A cubin runs on the later minor versions too, but not on the Jetson modules among them.
_NVIDIA_EXCEPTIONS = {(8, 7): "compute_80", (8, 9): "sm_89", (10, 1): "compute_90"}
_overrides: dict[torch.device, str] = {}


def arch_of(device: torch.device) -> str:
    device = _resolved(device)
    return _overrides.get(device) or _native_arch(device)


def ordinal(device: torch.device) -> int:
    """The `device` field of a call's struct: for the CPU target, the number of threads."""
    if device.type == "cpu":
        return torch.get_num_threads() if arch_of(device) == "cpu" else 0
    return _resolved(device).index


@contextmanager
def override(
    device: torch.device | str, arch: str, driver_path: str | os.PathLike[str] | None = None
) -> Iterator[None]:
    """For tests: calls on `device` use the libraries of `arch`, and those use a stand-in driver."""
    before = dict(_overrides), dict(library.stand_in_drivers)
    _overrides[_resolved(torch.device(device))] = arch
    for used in {config.arch for config in configs(arch)}:
        library.stand_in_drivers.pop(used, None)
        if driver_path:
            library.stand_in_drivers[used] = os.fspath(driver_path)
    memo.clear()
    try:
        yield
    finally:
        _overrides.clear()
        _overrides.update(before[0])
        library.stand_in_drivers.clear()
        library.stand_in_drivers.update(before[1])
        memo.clear()


def _resolved(device: torch.device) -> torch.device:
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device


@functools.cache
def _native_arch(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    found = f"the device type {device.type!r}"
    if device.type == "cuda":  # also what a ROCm torch calls an AMD GPU
        gpu = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            arch = gpu.gcnArchName.partition(":")[0]  # as in gfx942:sramecc+:xnack-
        elif gpu.major >= min(_NVIDIA_ARCHS):
            arch = _NVIDIA_EXCEPTIONS.get((gpu.major, gpu.minor)) or _NVIDIA_ARCHS.get(
                gpu.major, "compute_90"
            )
        else:
            arch = f"sm_{gpu.major}{gpu.minor}"
        if arch in TARGETS:
            return arch
        found = f"{gpu.name} ({arch})"
    raise Error(f"there are no kernels for {found}; the supported architectures are {', '.join(TARGETS)}")
