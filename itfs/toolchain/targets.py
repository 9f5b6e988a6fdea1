"""What the builder needs to know about an architecture beyond the catalogue."""

from collections.abc import Mapping
from types import ModuleType

from itfs.abi import Dtype
from itfs.catalogue import TARGETS, Target
from itfs.errors import Error
from itfs.toolchain import amd, nvidia

# As PTX, the sm_89 code can be tested on a later GPU.
_FOR_TESTS = {"compute_89": Target("compute_89", "cuda", "tests", shipped=False)}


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
    is_ampere, is_ada = arch in ("sm_80", "compute_80"), arch in ("sm_89", "compute_89")
    native_fp8 = (
        Dtype.NONE if is_ampere or driver == "cpu" else Dtype.FP8FNUZ if arch == "gfx942" else Dtype.FP8
    )
    return {
        "ITFS_CPU": int(driver == "cpu"),
        "ITFS_AMD": int(driver == "hip"),
        "ITFS_HOPPER": int(arch == "sm_90a"),
        "ITFS_OVERLAPS": int(driver == "cuda" and not is_ampere and not is_ada),
        # Hopper and B200 only imitate an FP8 mma.sync, by widening both operands each time.
        "ITFS_FP8_MMA": int(driver == "hip" or is_ada or arch == "sm_120"),
        "ITFS_NATIVE_FP8": native_fp8.value,
    }


def flags_of(defines: Mapping[str, int]) -> list[str]:
    return [f"-D{name}={value}" for name, value in defines.items()]
