"""asm_moe: a whole mixture-of-experts layer in one library call."""

import inspect
from collections.abc import Sequence
from enum import Enum
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from itfs.ops.moe.arguments import STACKS, taken_apart
from itfs.ops.moe.checks import moe_problem
from itfs.ops.moe.gate import Gate
from itfs.ops.moe.launch import Tensors, find, launch, run
from itfs.ops.sorting.checks import BUFFERS
from itfs.ops.weight_stack import Weights

_TENSORS = (
    *(
        "hidden_states",
        "w1",
        "output",
        "workspace",
        "w2",
        "topk_weight",
        "topk_ids",
        "fc1_scale",
        "fc2_scale",
    ),
    *("expert_mask", "fc1_smooth_scale", "fc2_smooth_scale", "per_tensor_quant_scale", "a8", "a8_scale"),
    *("w1_bias", "w2_bias", *BUFFERS, *STACKS[1][2:], *STACKS[2][2:]),
)
_OPTIONS = ("a16", "batch_invariant", "activation", "block_shape", "w1_hints", "w2_hints")


def asm_moe(
    hidden_states: Tensor,
    w1: Tensor | Weights,
    w2: Tensor | Weights,
    topk_weight: Tensor,
    topk_ids: Tensor,
    fc1_scale: Tensor | None = None,
    fc2_scale: Tensor | None = None,
    fc1_smooth_scale: Tensor | None = None,
    fc2_smooth_scale: Tensor | None = None,
    a16: bool | None = None,
    per_tensor_quant_scale: Tensor | None = None,
    expert_mask: Tensor | None = None,
    activation: str | Enum | Gate = "silu",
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
    are Weights, or need fc1_scale and fc2_scale. docs/api/moe.md describes every argument.
    """
    w1_hints = w2_hints = zero1 = global1 = zero2 = global2 = None
    if isinstance(w1, Weights) or isinstance(w2, Weights):
        (w1, fc1_scale, zero1, global1), w1_hints = taken_apart(STACKS[1], w1, fc1_scale)
        (w2, fc2_scale, zero2, global2), w2_hints = taken_apart(STACKS[2], w2, fc2_scale)
    tensors: tuple[Any, ...] = (
        hidden_states, w1, output, workspace, w2, topk_weight, topk_ids, fc1_scale, fc2_scale, expert_mask,
    )  # fmt: skip
    if not (  # most calls give none of these, and a shorter key is found sooner
        None is fc1_smooth_scale is fc2_smooth_scale is per_tensor_quant_scale is a8 is a8_scale is w1_bias
        is w2_bias is sorted_token_ids is sorted_weights is sorted_expert_ids is num_valid_ids
        is zero1 is global1 is zero2 is global2
    ):  # fmt: skip
        tensors += (
            fc1_smooth_scale, fc2_smooth_scale, per_tensor_quant_scale, a8, a8_scale, w1_bias,
            w2_bias, sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids,
            zero1, global1, zero2, global2,
        )  # fmt: skip
    key = (
        a16,
        batch_invariant,
        activation,
        tuple(block_shape) if type(block_shape) is list else block_shape,
        w1_hints,
        w2_hints,
        type(activation),  # members of two integer enums can be equal
        getattr(w1, "is_shuffled", False),
        getattr(w2, "is_shuffled", False),
    )
    if not is_dynamo_compiling():
        given, prepared = find(tensors, key)
        if prepared is not None and not prepared.requires_grad:
            return run(prepared, tensors, given)
    return launch(tensors, key, _named, "asm_moe")


def _named(tensors: Tensors, key: tuple) -> dict[str, Any]:
    return dict(zip(_TENSORS, tensors, strict=False)) | dict(zip(_OPTIONS, key, strict=False))


_SIGNATURE = inspect.signature(asm_moe)


def moe_workspace_size(*args: Any, **kwargs: Any) -> int:
    """The bytes of workspace that asm_moe needs for these arguments, or for fewer tokens."""
    return moe_problem(_SIGNATURE.bind(*args, **kwargs).arguments).plan().workspace_bytes


moe_workspace_size.__signature__ = _SIGNATURE.replace(return_annotation=int)  # type: ignore[attr-defined]
