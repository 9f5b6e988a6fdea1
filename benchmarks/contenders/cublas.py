"""cuBLASLt, through torch."""

from functools import partial

import torch

from benchmarks.contenders.base import Contender, Run
from benchmarks.data.cases import GemmCase, column_major


def _one_scale(case: GemmCase, fast_accumulation: bool) -> Run:
    a, a_scale, b_scale = case.a[0], case.a_scale[0], case.b_scale[0]
    b_copies = [b[0].T for b in case.b_copies]
    return lambda copy: torch._scaled_mm(
        a, b_copies[copy], a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=fast_accumulation
    )


def _block_scales(case: GemmCase) -> Run:
    """One call for each group: it has no grouped form."""
    out = case.new_output()
    groups = [
        (case.a[g], [b[g].T for b in case.b_copies], column_major(case.a_scale[g]), case.b_scale[g].T, out[g])
        for g in range(case.cell.groups)
    ]

    def run(copy: int) -> torch.Tensor:
        for a, b_copies, a_scale, b_scale, part in groups:
            torch._scaled_mm(a, b_copies[copy], a_scale, b_scale, out_dtype=torch.bfloat16, out=part)
        return out

    return run


GEMM = (
    Contender("cublaslt", partial(_one_scale, fast_accumulation=False), ("low-latency",), ("nvidia",)),
    Contender("cublaslt-fast", partial(_one_scale, fast_accumulation=True), ("low-latency",), ("nvidia",)),
    Contender("cublaslt", _block_scales, ("normal", "contiguous", "masked"), ("hopper",)),
)
