"""asm_moe: a whole mixture-of-experts layer in one library call."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from itfs.ops import checks, routing
from itfs.ops.moe.checks import REQUIRED, Arguments, moe_problem, output_dtype
from itfs.ops.sorting import call as sorting
from itfs.ops.sorting.checks import BUFFERS, check_buffers
from itfs.runtime import calls, memory, tracing
from itfs.runtime.call_cache import CallCache
from itfs.runtime.memory import SUSPECT_BELOW, address
from itfs.runtime.shortcuts import allocator, lender, mark_written
from itfs.tuning import choices


@dataclass(frozen=True, slots=True)
class _Prepared:
    call: calls.Call
    new_output: Callable[[], Tensor]
    take_workspace: Callable[[int], int]
    give_workspace: Callable[[int], object]
    workspace_bytes: int
    input_bytes: int
    output_bytes: int
    has_8_bit_input: bool
    sorts: bool
    requires_grad: bool


_cache: CallCache[_Prepared] = CallCache()


def asm_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    fc1_scale: Tensor | None = None,
    fc2_scale: Tensor | None = None,
    fc1_smooth_scale: Tensor | None = None,
    fc2_smooth_scale: Tensor | None = None,
    a16: bool = False,
    per_tensor_quant_scale: Tensor | None = None,
    expert_mask: Tensor | None = None,
    activation: str | Enum = "silu",
    output: Tensor | None = None,
    sorted_token_ids: Tensor | None = None,
    sorted_weights: Tensor | None = None,
    sorted_expert_ids: Tensor | None = None,
    num_valid_ids: Tensor | None = None,
    a8: Tensor | None = None,
    a8_scale: Tensor | None = None,
    workspace: Tensor | None = None,
    *,
    block_shape: Sequence[int] | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Sends each token through its experts and returns the weighted sum, [M, H].

    hidden_states is [M, H], w1 [E, 2I, H] (gate rows first) or [E, I, H] (ungated), w2 [E, H, I],
    and topk_weight and topk_ids are [M, k]. An id outside the experts is skipped. Quantised weights
    need fc1_scale and fc2_scale. docs/api.md describes every argument.
    """
    tensors: tuple[Tensor | None, ...] = (
        hidden_states, w1, w2, topk_weight, topk_ids, output, workspace, fc1_scale, fc2_scale, expert_mask,
    )  # fmt: skip
    if not (  # most calls give none of these, and a shorter key is found sooner
        None is fc1_smooth_scale is fc2_smooth_scale is per_tensor_quant_scale is a8 is a8_scale is w1_bias
        is w2_bias is sorted_token_ids is sorted_weights is sorted_expert_ids is num_valid_ids
    ):  # fmt: skip
        tensors += (
            fc1_smooth_scale, fc2_smooth_scale, per_tensor_quant_scale, a8, a8_scale, w1_bias,
            w2_bias, sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids,
        )  # fmt: skip
    compiling, prepared = is_dynamo_compiling(), None
    if not compiling:
        key, prepared = _cache.find(
            tensors,
            a16,
            batch_invariant,
            activation,
            type(activation),  # members of two integer enums can be equal
            tuple(block_shape) if type(block_shape) is list else block_shape,
            getattr(w1, "is_shuffled", False),
            getattr(w2, "is_shuffled", False),
        )
    if prepared is None or prepared.requires_grad:
        traced = compiling or (prepared is None and tracing.needs_operator(*tensors))
        if traced or (is_grad_enabled() and calls.need_grad(*tensors)):
            from itfs.ops import torch_ops  # registers operators, so only when they are needed

            return torch_ops.asm_moe(
                traced,
                hidden_states, w1, w2, topk_weight, topk_ids, fc1_scale, fc2_scale, fc1_smooth_scale,
                fc2_smooth_scale, a16, per_tensor_quant_scale, expert_mask, activation, output,
                sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids, a8, a8_scale, workspace,
                block_shape=block_shape, w1_bias=w1_bias, w2_bias=w2_bias, batch_invariant=batch_invariant,
            )  # fmt: skip
        prepared = prepared or _cache.add(key, tensors, _prepare(locals()))

    x_at, w1_at, w2_at = hidden_states.data_ptr(), w1.data_ptr(), w2.data_ptr()
    weight_at, ids_at, low = topk_weight.data_ptr(), topk_ids.data_ptr(), SUSPECT_BELOW
    if x_at < low or w1_at < low or w2_at < low or weight_at < low or ids_at < low:
        memory.require_all(dict(zip(REQUIRED, tensors, strict=False)))
    if output is None:
        output = prepared.new_output()
        output_at = output.data_ptr()
    else:
        output_at = address("output", output)
        mark_written((output,))
        if output is not hidden_states and -prepared.output_bytes < output_at - x_at < prepared.input_bytes:
            checks.in_place_or_apart(hidden_states, output)
    workspace_at = 0
    if workspace is not None:
        workspace_at = address("workspace", workspace)
        _check_apart(prepared, workspace_at, x_at, output_at)
        mark_written((workspace,))
    smooth_at = 0 if fc1_smooth_scale is None else address("fc1_smooth_scale", fc1_smooth_scale)
    if (x_at | w1_at | w2_at | smooth_at | output_at | workspace_at) % checks.ALIGNMENT:
        checks.aligned(hidden_states=hidden_states, output=output, workspace=workspace)
        checks.aligned(fc1_smooth_scale=fc1_smooth_scale)
        if not prepared.call.on_cpu_target:  # there, weights may lie anywhere in a mapped checkpoint
            checks.aligned(w1=w1, w2=w2)
    if expert_mask is not None and prepared.call.on_cpu_target:
        routing.check_mask_values(expert_mask, w1.shape[0])

    if prepared.sorts:
        buffers = (sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids)
        sorting.sort_into(buffers, topk_ids, topk_weight, _global_experts(w1, expert_mask), expert_mask)
    if not prepared.output_bytes:
        return output
    call = prepared.call
    stream = call.stream()
    if workspace is None:
        workspace_at = prepared.take_workspace(stream)
    try:
        addresses = call.pack(
            stream,
            x_at,
            w1_at,
            w2_at,
            weight_at,
            ids_at,
            output_at,
            workspace_at,
            0 if fc1_scale is None else address("fc1_scale", fc1_scale),
            0 if fc2_scale is None else address("fc2_scale", fc2_scale),
            smooth_at,
            0 if fc2_smooth_scale is None else address("fc2_smooth_scale", fc2_smooth_scale),
            0
            if per_tensor_quant_scale is None
            else address("per_tensor_quant_scale", per_tensor_quant_scale),
            0 if expert_mask is None else address("expert_mask", expert_mask),
            address("a8_scale", a8_scale) if a8_scale is not None and prepared.has_8_bit_input else 0,
            0 if w1_bias is None else address("w1_bias", w1_bias),
            0 if w2_bias is None else address("w2_bias", w2_bias),
        )
        if status := call.library.launch(addresses + call.sizes):  # Call.launch, without a Python call
            call.library.raise_for(status)
    finally:
        if workspace is None:
            prepared.give_workspace(workspace_at)
    return output


_SIGNATURE = inspect.signature(asm_moe)


def moe_workspace_size(*args: Any, **kwargs: Any) -> int:
    """The bytes of workspace that asm_moe needs for these arguments, or for fewer tokens."""
    return moe_problem(_SIGNATURE.bind(*args, **kwargs).arguments).plan().workspace_bytes


moe_workspace_size.__signature__ = _SIGNATURE.replace(return_annotation=int)  # type: ignore[attr-defined]


def _prepare(scope: Arguments) -> _Prepared:
    arguments = {name: scope[name] for name in _SIGNATURE.parameters}
    problem = moe_problem(arguments)
    x, w1, output, workspace = (arguments[name] for name in ("hidden_states", "w1", "output", "workspace"))
    memory.require_all(arguments)
    buffers = [arguments[name] for name in BUFFERS]
    check_buffers(buffers, arguments["topk_ids"], _global_experts(w1, arguments["expert_mask"]))
    choice = calls.choose(problem, choices.lookup)
    needed = problem.plan(choice).workspace_bytes
    if workspace is not None:
        checks.dense("workspace", workspace)
        if workspace.nbytes < needed and x.numel():
            raise ValueError(
                f"workspace must hold at least {needed} bytes, got {workspace.nbytes}. "
                "itfs.moe_workspace_size gives the size."
            )
    take_workspace, give_workspace = lender(needed, problem.device)
    return _Prepared(
        call=calls.prepare(problem, choice, workspace_bytes=needed),
        new_output=allocator(x.shape, output_dtype(x, output), problem.device),
        take_workspace=take_workspace,
        give_workspace=give_workspace,
        workspace_bytes=needed,
        input_bytes=checks.span_bytes(x),
        output_bytes=2 * x.numel() if output is None else checks.span_bytes(output),
        has_8_bit_input=x.dtype in checks.BYTES,
        sorts=any(buffer is not None for buffer in buffers),
        requires_grad=calls.need_grad(*arguments.values()),
    )


def _check_apart(prepared: _Prepared, workspace_at: int, x_at: int, output_at: int) -> None:
    if -prepared.input_bytes < x_at - workspace_at < prepared.workspace_bytes and prepared.input_bytes:
        raise ValueError("workspace must not overlap hidden_states: give it memory of its own.")
    if -prepared.output_bytes < output_at - workspace_at < prepared.workspace_bytes and prepared.output_bytes:
        raise ValueError("workspace must not overlap output: give it memory of its own.")


def _global_experts(w1: Tensor, expert_mask: Tensor | None) -> int:
    return w1.shape[0] if expert_mask is None else expert_mask.shape[0]
