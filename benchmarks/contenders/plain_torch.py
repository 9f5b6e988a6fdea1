"""A bf16 layer from torch's own operators."""

import torch
from torch.nn.functional import linear, silu

from benchmarks.contenders.base import Contender, Run
from benchmarks.data.cases import MoeCase


def _grouped(case: MoeCase) -> Run:
    sizes = case.cell.sizes
    experts = torch.arange(sizes.experts, dtype=torch.int32, device=case.device)

    def run(copy: int) -> torch.Tensor:
        w1, w2 = case.weights.copies[copy]
        sorted_ids, order = case.topk_ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
        gate, up = torch._grouped_mm(case.x[order // sizes.topk], w1.mT, offs=ends).chunk(2, -1)
        sorted_parts = torch._grouped_mm(silu(gate) * up, w2.mT, offs=ends)
        parts = torch.empty_like(sorted_parts).index_copy_(0, order, sorted_parts)
        return torch.bmm(case.topk_weight.bfloat16()[:, None], parts.view(-1, sizes.topk, sizes.hidden))[:, 0]

    return run


def _loop(case: MoeCase) -> Run:
    def run(copy: int) -> torch.Tensor:
        w1, w2 = case.weights.copies[copy]
        out = torch.zeros_like(case.x, dtype=torch.float32)
        for expert in case.topk_ids.unique().tolist():
            tokens, slots = torch.where(case.topk_ids == expert)
            gate, up = linear(case.x[tokens], w1[expert]).chunk(2, -1)
            out.index_add_(
                0, tokens, linear(silu(gate) * up, w2[expert]) * case.topk_weight[tokens, slots, None]
            )
        return out.bfloat16()

    return run


MOE = (
    Contender("torch-grouped", _grouped, ("bf16",), ("hopper",)),
    Contender("torch-loop", _loop, ("bf16",), ("cpu",)),
)
