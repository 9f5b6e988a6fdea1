"""moe_sorting's contract: turns its arguments into a Problem, or raises an error that names one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from itfs.limits import MAX_GLOBAL_EXPERTS
from itfs.ops import checks, routing
from itfs.runtime import memory
from itfs.runtime.problem import Problem

BLOCK_SIZE = 32
MAX_BLOCK_SIZE = 1024
BUFFERS = {
    "sorted_token_ids": torch.int32,
    "sorted_weights": torch.float32,
    "sorted_expert_ids": torch.int32,
    "num_valid_ids": torch.int32,
}


def check_buffers(buffers: Sequence[Tensor | None], topk_ids: Tensor, num_experts: int) -> None:
    needed = (*buffer_lengths(topk_ids, num_experts, BLOCK_SIZE), 1)
    for (name, dtype), buffer, length in zip(BUFFERS.items(), buffers, needed, strict=True):
        if buffer is not None:
            checks.dtype(name, buffer, [dtype])
            checks.dense(name, buffer)
            checks.at_least(name, buffer, length)


def buffer_lengths(topk_ids: Tensor, num_experts: int, block_size: int) -> tuple[int, int, int]:
    tokens, topk = topk_ids.shape
    # AITER subtracts topk, which leaves too little room for the padding when topk > num_experts.
    entries = tokens * topk + num_experts * block_size - min(topk, num_experts)
    return entries, entries, checks.ceil_div(entries, block_size)


def sorting_problem(
    topk_ids: Tensor,
    topk_weight: Tensor,
    num_experts: int,
    expert_mask: Tensor | None,
    block_size: int,
    counts: int,
) -> Problem:
    tensors = {"topk_ids": topk_ids, "topk_weight": topk_weight, "expert_mask": expert_mask}
    device = checks.same_device(tensors, required=("topk_ids", "topk_weight"))
    sizes = routing.routing_sizes(topk_ids, topk_weight) | routing.mask_sizes(expert_mask)
    checks.size("num_experts", num_experts, 1, MAX_GLOBAL_EXPERTS)
    checks.size("block_size", block_size, 1, MAX_BLOCK_SIZE)
    if expert_mask is not None:
        checks.shape("expert_mask", expert_mask, [num_experts], why=" to match num_experts")
    memory.require_all(tensors)
    sizes |= {"experts": num_experts, "block_size": block_size, "num_valid_count": counts}
    return Problem("sorting", "", device, tensors, sizes)
