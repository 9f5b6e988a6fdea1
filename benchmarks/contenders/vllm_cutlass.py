"""vLLM's CUTLASS kernels."""

import torch

from benchmarks.contenders import vllm_parts
from benchmarks.contenders.base import Contender, Run
from benchmarks.data.cases import GemmCase, MoeCase, column_major


def _moe(case: MoeCase) -> Run:
    ops, weights, x = vllm_parts.ops(), case.weights, case.x
    tokens, sizes, mode = case.cell.tokens, case.cell.sizes, case.cell.mode
    experts, hidden, inter, pairs = sizes.experts, sizes.hidden, sizes.inter, tokens * sizes.topk
    strides = {size: x.new_full((experts,), size, dtype=torch.int64) for size in (hidden, inter, 2 * inter)}
    strides1 = strides[hidden], strides[hidden], strides[2 * inter]
    strides2 = strides[inter], strides[inter], strides[hidden]

    def run(copy: int) -> torch.Tensor:
        ids, (w1, w2) = case.topk_ids, weights.copies[copy]
        values, scale = vllm_parts.quantise(x, mode)
        offsets, sizes1, sizes2 = (
            ids.new_empty(experts + 1),
            ids.new_empty(experts, 3),
            ids.new_empty(experts, 3),
        )
        gather, scatter = ids.new_empty(pairs), ids.new_empty(pairs)
        ops.core.get_cutlass_moe_mm_data(
            ids, offsets, sizes1, sizes2, gather, scatter, experts, inter, hidden, None, True
        )
        starts = offsets[:-1].long()
        rows, gate_up = values.new_empty(pairs, hidden), x.new_empty(pairs, 2 * inter)
        parts, out = x.new_empty(pairs, hidden), torch.empty_like(x)
        ops.moe.shuffle_rows(values, gather, rows)
        row_scale = scale.index_select(0, gather)
        ops.core.cutlass_moe_mm(
            gate_up, rows, w1, row_scale, weights.w1.scale, starts, sizes1, *strides1, True, True
        )
        h, h_scale = vllm_parts.activate(gate_up, mode)
        ops.core.cutlass_moe_mm(
            parts, h, w2, h_scale, weights.w2.scale, starts, sizes2, *strides2, True, True
        )
        ops.moe.moe_unpermute(
            parts, case.topk_weight, scatter.view(tokens, sizes.topk), None, sizes.topk, out
        )
        return out

    return run


def _gemm(case: GemmCase) -> Run:
    scaled_mm, out = vllm_parts.ops().core.cutlass_scaled_mm, case.new_output()[0]
    a, a_scale, b_scale = case.a[0], column_major(case.a_scale[0]), case.b_scale[0].T
    b_copies = [b[0].T for b in case.b_copies]

    def run(copy: int) -> torch.Tensor:
        scaled_mm(out, a, b_copies[copy], a_scale, b_scale, None)
        return out

    return run


MOE = (Contender("vllm-cutlass", _moe, ("fp8-channel",), ("vllm", "hopper")),)
GEMM = (Contender("vllm-cutlass", _gemm, ("low-latency", "normal"), ("vllm", "hopper")),)
