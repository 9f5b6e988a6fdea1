"""moe_sorting: the token-slot pairs grouped by expert, in AITER's format."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from itfs.ops import routing
from itfs.ops.sorting.checks import BLOCK_SIZE, BUFFERS, buffer_lengths, sorting_problem
from itfs.runtime import calls, memory, tracing
from itfs.runtime.call_cache import CallCache
from itfs.runtime.problem import DEFAULT
from itfs.runtime.shortcuts import mark_written

_NAMES = ("topk_ids", "topk_weight", "expert_mask", *BUFFERS)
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
    compiling = is_dynamo_compiling()
    key, call = (None, None) if compiling else _cache.find(inputs, options)
    if call is None:
        if compiling or tracing.needs_operator(*inputs):
            from itfs.ops import torch_ops  # registers operators, so only when they are needed

            return torch_ops.moe_sorting(buffers, topk_ids, topk_weight, num_experts, block_size, expert_mask)
        problem = sorting_problem(topk_ids, topk_weight, num_experts, expert_mask, block_size, counts)
        call = _cache.add(key, inputs, calls.prepare(problem, DEFAULT))
    if expert_mask is not None and call.on_cpu_target:
        routing.check_mask_values(expert_mask)
    filled = allocate(buffers, topk_ids, num_experts, block_size)
    named = zip(_NAMES, (*inputs, *filled), strict=True)
    addresses = [0 if tensor is None else memory.address(name, tensor) for name, tensor in named]
    if given := [buffer for buffer in buffers if buffer is not None]:
        mark_written(given)
    call.launch(call.pack(call.stream(), *addresses))
    return filled


def allocate(
    buffers: Sequence[Tensor | None], topk_ids: Tensor, num_experts: int, block_size: int
) -> tuple[Tensor, ...]:
    """`buffers`, with a new tensor in place of each None."""
    lengths = (*buffer_lengths(topk_ids, num_experts, block_size), 2)
    return tuple(
        topk_ids.new_empty(length, dtype=dtype) if buffer is None else buffer
        for buffer, length, dtype in zip(buffers, lengths, BUFFERS.values(), strict=True)
    )
