"""DeepGEMM, in the copy that vLLM ships."""

from functools import partial

import torch

from benchmarks.cells import SCALE_BLOCK
from benchmarks.contenders import vllm_parts
from benchmarks.contenders.base import Contender, Run
from benchmarks.data.cases import GemmCase, MoeCase, column_major


def _moe(case: MoeCase) -> Run:
    """The steps of vLLM's DeepGemmExperts."""
    deep_gemm, steps = vllm_parts.third_party("deep_gemm"), vllm_parts.deep_gemm_steps()
    deep_gemm.set_pdl(False)
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    grouped = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, use_psum_layout=True)
    x, ids, weights, sizes = case.x, case.topk_ids, case.weights, case.cell.sizes

    def run(copy: int) -> torch.Tensor:
        w1, w2 = weights.copies[copy]
        rows, row_scale, ends, positions, alignment = steps.permute(
            *vllm_parts.quantise(x, case.cell.mode), ids, sizes.experts, None, None, use_psum_layout=True
        )
        gate_up, parts = x.new_empty(len(rows), 2 * sizes.inter), x.new_empty(len(rows), sizes.hidden)
        out = torch.empty_like(x)
        grouped((rows, row_scale), (w1, weights.w1.scale), gate_up, ends)
        h = steps.activate(gate_up, use_ue8m0=False, expert_ends=ends, expert_alignment=alignment)
        grouped(h, (w2, weights.w2.scale), parts, ends)
        steps.combine(parts, ids, case.topk_weight, positions, None, out)
        return out

    return run


def _gemm(case: GemmCase, dependent_launch: bool) -> Run:
    deep_gemm, cell, out = vllm_parts.third_party("deep_gemm"), case.cell, case.new_output()
    deep_gemm.set_pdl(dependent_launch)
    a_scale, b_scale = case.a_scale, case.b_scale
    if cell.mode == "low-latency":  # it has only block scales
        a_scale = a_scale.expand(1, cell.tokens, cell.k // SCALE_BLOCK).contiguous()
        b_scale = b_scale.expand(1, cell.n // SCALE_BLOCK, cell.k // SCALE_BLOCK).contiguous()

    rhs = [(b, b_scale) if cell.groups > 1 else (b[0], b_scale[0]) for b in case.b_copies]
    rest: tuple[object, ...]
    if cell.mode == "masked":
        lhs = case.a, column_major(a_scale)
        gemm, rest = deep_gemm.m_grouped_fp8_gemm_nt_masked, (case.selector(), cell.tokens)
    else:
        lhs = case.a.flatten(0, 1), deep_gemm.get_mn_major_tma_aligned_tensor(a_scale.flatten(0, 1))
        out = out.flatten(0, 1)
        gemm, rest = deep_gemm.fp8_gemm_nt, ()
        if cell.mode == "contiguous":
            gemm, rest = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (case.selector(),)

    def run(copy: int) -> torch.Tensor:
        gemm(lhs, rhs[copy], out, *rest)
        return out

    return run


_NEEDS = ("vllm", "hopper")
MOE = (Contender("deepgemm", _moe, ("fp8-block",), _NEEDS),)
GEMM = (
    Contender("deepgemm", partial(_gemm, dependent_launch=False), needs=_NEEDS),
    Contender("deepgemm-pdl", partial(_gemm, dependent_launch=True), needs=_NEEDS),
)
