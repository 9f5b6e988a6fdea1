"""What the builder needs to know about an architecture beyond the catalogue."""

from types import ModuleType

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


def flags_of(defines: dict[str, int | str]) -> list[str]:
    return [f"-D{name}={value}" for name, value in defines.items()]
