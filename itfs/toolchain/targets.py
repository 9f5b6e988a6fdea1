"""What the builder needs to know about an architecture beyond the catalogue."""

from collections.abc import Mapping
from types import ModuleType

from itfs.abi import Dtype
from itfs.catalogue import TARGETS, Target
from itfs.errors import Error
from itfs.toolchain import amd, nvidia

# Never shipped: as PTX, the sm_80 code can be tested on a later GPU.
_FOR_TESTS = {"compute_80": Target("compute_80", "cuda", "tests")}


def target_of(arch: str) -> Target:
    if target := TARGETS.get(arch) or _FOR_TESTS.get(arch):
        return target
    raise Error(f"there are no kernels for {arch}; the supported architectures are {', '.join(TARGETS)}")


def vendor_of(arch: str) -> ModuleType:
    """The module with a GPU architecture's compilers."""
    return {"cuda": nvidia, "hip": amd}[target_of(arch).driver]


def switches_of(arch: str) -> dict[str, int]:
    """The macros that describe an architecture to its kernels and launchers. See kernels/arch/target.h."""
    driver = target_of(arch).driver
    is_ampere = arch in ("sm_80", "compute_80")
    native_fp8 = (
        Dtype.NONE if is_ampere or driver == "cpu" else Dtype.FP8FNUZ if arch == "gfx942" else Dtype.FP8
    )
    return {
        "ITFS_CPU": int(driver == "cpu"),
        "ITFS_AMD": int(driver == "hip"),
        "ITFS_HOPPER": int(arch == "sm_90a"),
        "ITFS_OVERLAPS": int(driver == "cuda" and not is_ampere),
        "ITFS_NATIVE_FP8": native_fp8.value,
    }


def flags_of(defines: Mapping[str, int]) -> list[str]:
    return [f"-D{name}={value}" for name, value in defines.items()]
