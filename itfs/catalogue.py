"""Every library that can be built: the targets, and the configs of each."""

from dataclasses import dataclass
from typing import NamedTuple

from itfs.formats import FORMATS


class Target(NamedTuple):
    arch: str
    driver: str  # "cuda", "hip" or "cpu": the launcher's driver layer
    serves: str
    shipped: bool = True  # or else its kernels are compiled where they are first needed


TARGETS = {
    target.arch: target
    for target in (
        Target("sm_80", "cuda", "A100, A10, RTX 30"),
        Target("sm_89", "cuda", "L4, L40S, RTX 40"),
        Target("sm_90a", "cuda", "H100, H200, H20"),
        Target("sm_100", "cuda", "B200, B300"),
        Target("sm_120", "cuda", "RTX 50, RTX PRO 6000"),
        Target("compute_80", "cuda", "Jetson Orin, as PTX", shipped=False),
        Target("compute_90", "cuda", "later NVIDIA GPUs, as PTX"),
        Target("gfx942", "hip", "MI300X, MI325X"),
        Target("gfx950", "hip", "MI350X, MI355X"),
        Target("cpu", "cpu", "any CPU", shipped=False),
    )
}

# The weight types of each operation. Sizes, scales, activations and the dtypes of the other
# tensors are run-time arguments, so one library serves a model at any token count.
WEIGHTS = {
    "moe": tuple(FORMATS),
    "gemm": ("fp8", "fp8fnuz"),
    "sorting": ("",),
}


@dataclass(frozen=True)
class Config:
    """One library: an operation on one weight type, for one architecture."""

    op: str
    weights: str
    arch: str
    fixed_n_k: tuple[int, int] | None = None  # only the tuner builds a GEMM for fixed sizes

    @property
    def name(self) -> str:
        sizes = "x".join(map(str, self.fixed_n_k or ()))
        return "_".join(filter(None, (self.op, self.weights, sizes)))

    @property
    def defines(self) -> dict[str, int]:
        """The macros that the kernels and the launcher are both compiled with."""
        defines = FORMATS[self.weights].defines if self.weights else {}
        if self.fixed_n_k:
            defines["ITFS_FIXED_N"], defines["ITFS_FIXED_K"] = self.fixed_n_k
        return defines


def config_for(op: str, weights: str, arch: str) -> Config:
    """sm_89 has libraries of its own only for what its FP8 tensor cores speed up."""
    return Config(op, weights, "sm_80" if arch == "sm_89" and weights != "fp8" else arch)


def shipped_configs() -> list[Config]:
    return [*dict.fromkeys(each for arch in TARGETS if TARGETS[arch].shipped for each in configs(arch))]


def configs(arch: str) -> list[Config]:
    return [config_for(op, weights, arch) for op, types in WEIGHTS.items() for weights in types]
