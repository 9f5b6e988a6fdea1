"""Everything that can be timed, by name."""

from benchmarks.cells import Cell, MoeCell
from benchmarks.contenders import (
    aiter,
    cublas,
    deepgemm,
    humming,
    marlin,
    other_gpus,
    ours,
    plain_torch,
    triton_kernels,
    vllm_cutlass,
    vllm_triton,
)
from benchmarks.contenders.base import Contender, Machine
from benchmarks.contenders.flashinfer import colonels, cute_dsl

_MOE = (
    *(*ours.MOE, *other_gpus.MOE, *vllm_triton.MOE, *deepgemm.MOE, *vllm_cutlass.MOE, *plain_torch.MOE),
    *(*humming.MOE, *marlin.MOE, *triton_kernels.MOE, *cute_dsl.MOE, *colonels.MOE, *aiter.MOE),
)
_GEMM = (*ours.GEMM, *deepgemm.GEMM, *vllm_cutlass.GEMM, *cublas.GEMM)
PEERS = sorted({contender.name for contender in (*_MOE, *_GEMM) if not contender.name.startswith("itfs")})


def _of_its_kind(cell: Cell) -> tuple[Contender, ...]:
    return _MOE if isinstance(cell, MoeCell) else _GEMM


def _has_mode(contender: Contender, cell: Cell) -> bool:
    return not contender.modes or cell.mode in contender.modes


def named(name: str, cell: Cell) -> Contender:
    """Two contenders may have one name, for different modes."""
    return next(c for c in _of_its_kind(cell) if c.name == name and _has_mode(c, cell))


def serving(cell: Cell, machine: Machine) -> list[Contender]:
    """Those that take the cell and can run here; ours come first."""
    return [
        c
        for c in _of_its_kind(cell)
        if _has_mode(c, cell) and c.takes(cell) and machine.has.issuperset(c.needs)
    ]
