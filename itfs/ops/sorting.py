"""moe_sorting: the token-slot pairs grouped by expert, in AITER's format."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from itfs.limits import MAX_GLOBAL_EXPERTS
from itfs.ops import calls, checks, routing
from itfs.ops.cache import CallCache
from itfs.ops.problem import DEFAULT, Problem

BLOCK_SIZE = 32
MAX_BLOCK_SIZE = 1024
BUFFERS = {
    "sorted_token_ids": torch.int32,
    "sorted_weights": torch.float32,
    "sorted_expert_ids": torch.int32,
    "num_valid_ids": torch.int32,
}

_cache: CallCache[calls.Call] = CallCache()


def moe_sorting(
    topk_ids: Tensor,
    topk_weight: Tensor,
    num_experts: int,
    block_size: int = BLOCK_SIZE,
    expert_mask: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Returns (sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids).

    An entry is (slot << 24) | token, and each expert's run is padded to a multiple of `block_size`
    with (k << 24) | M. num_valid_ids is [padded length, M]; entries past that length mean nothing.
    """
    if is_dynamo_compiling():
        from itfs.integrations import torch_ops  # registers operators, so only when they are needed

        return torch_ops.moe_sorting(topk_ids, topk_weight, num_experts, block_size, expert_mask)
    return sort_into([None] * len(BUFFERS), topk_ids, topk_weight, num_experts, expert_mask, block_size)


def sort_into(
    buffers: Sequence[Tensor | None],
    topk_ids: Tensor,
    topk_weight: Tensor,
    num_experts: int,
    expert_mask: Tensor | None,
    block_size: int = BLOCK_SIZE,
) -> tuple[Tensor, ...]:
    """Fills `buffers`, which have passed `check_buffers`, and allocates those that are None."""
    inputs = (topk_ids, topk_weight, expert_mask)
    counts = 2 if buffers[-1] is None else min(2, buffers[-1].numel())
    options = (num_experts, type(num_experts), block_size, type(block_size), counts)
    key, call = _cache.find(inputs, *options)
    if call is None:
        problem = _problem(topk_ids, topk_weight, num_experts, expert_mask, block_size, counts)
        call = _cache.add(key, inputs, calls.prepare(problem, DEFAULT))
    if expert_mask is not None and call.on_cpu_target:
        routing.check_mask_values(expert_mask)
    filled = allocate(buffers, topk_ids, num_experts, block_size)
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (*inputs, *filled))
    call.launch(call.pack(call.stream(), *addresses))
    return filled


def allocate(
    buffers: Sequence[Tensor | None], topk_ids: Tensor, num_experts: int, block_size: int
) -> tuple[Tensor, ...]:
    """`buffers`, with a new tensor in place of each None."""
    lengths = (*_lengths(topk_ids, num_experts, block_size), 2)
    return tuple(
        topk_ids.new_empty(length, dtype=dtype) if buffer is None else buffer
        for buffer, length, dtype in zip(buffers, lengths, BUFFERS.values(), strict=True)
    )


def check_buffers(buffers: Sequence[Tensor | None], topk_ids: Tensor, num_experts: int) -> None:
    lengths = (*_lengths(topk_ids, num_experts, BLOCK_SIZE), 1)
    for (name, dtype), buffer, length in zip(BUFFERS.items(), buffers, lengths, strict=True):
        if buffer is not None:
            checks.dtype(name, buffer, [dtype])
            checks.dense(name, buffer)
            checks.at_least(name, buffer, length)


def _lengths(topk_ids: Tensor, num_experts: int, block_size: int) -> tuple[int, int, int]:
    tokens, topk = topk_ids.shape
    # AITER subtracts topk, which leaves too little room for the padding when topk > num_experts.
    entries = tokens * topk + num_experts * block_size - min(topk, num_experts)
    return entries, entries, checks.ceil_div(entries, block_size)


def _problem(
    topk_ids: Tensor,
    topk_weight: Tensor,
    num_experts: int,
    expert_mask: Tensor | None,
    block_size: int,
    counts: int,
) -> Problem:
    tensors = {"topk_ids": topk_ids, "topk_weight": topk_weight, "expert_mask": expert_mask}
    device = checks.same_device(tensors, required=("topk_ids", "topk_weight"))
    sizes = routing.routing_sizes(topk_ids, topk_weight, expert_mask)
    checks.size("num_experts", num_experts, 1, MAX_GLOBAL_EXPERTS)
    checks.size("block_size", block_size, 1, MAX_BLOCK_SIZE)
    if expert_mask is not None:
        checks.shape("expert_mask", expert_mask, [num_experts], why=" to match num_experts")
    checks.addressable(tensors)
    sizes |= {"experts": num_experts, "block_size": block_size, "num_valid_count": counts}
    return Problem("sorting", "", device, tensors, sizes)
