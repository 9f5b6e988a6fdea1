"""AITER's MoE functions. Their weights are row-major: see `shuffle_weight` and `itfs.from_aiter`."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from itfs.ops import checks
from itfs.ops.moe import call as moe
from itfs.ops.moe.gate import Gate
from itfs.ops.moe.launch import run_moe
from itfs.ops.router.module import Router
from itfs.ops.sorting import call as sorting
from itfs.ops.weight_stack import Weights

__all__ = [
    "ActivationType",
    "QuantType",
    "asm_moe",
    "fused_moe",
    "fused_topk",
    "moe_sorting",
    "shuffle_weight",
]


class ActivationType(enum.IntEnum):
    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3


class QuantType(enum.IntEnum):
    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7


def shuffle_weight(
    x: Tensor,
    layout: Sequence[int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    """Returns `x` itself, since itfs reads rows as the checkpoint has them."""
    checks.not_shuffled("x", x)
    _refuse(use_int4=use_int4, pad_k_to=pad_k_to)
    return x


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
    block_shape: Sequence[int] | None = None,
    expert_mask: Tensor | None = None,
    activation: Any = ActivationType.Silu,
    local_expert_hash: Tensor | None = None,
) -> Tensor:
    """`local_expert_hash` gives each global expert's row of `fc1_smooth_scale`."""
    if local_expert_hash is not None and fc1_smooth_scale is not None:
        fc1_smooth_scale = _local_rows(fc1_smooth_scale, local_expert_hash, expert_mask, len(w1))
    # The positions up to per_tensor_quant_scale are the same in both libraries.
    return moe.asm_moe(
        *(hidden_states, w1, w2, topk_weight, topk_ids, fc1_scale, fc2_scale),
        *(fc1_smooth_scale, fc2_smooth_scale, a16, per_tensor_quant_scale),
        expert_mask=expert_mask,
        activation=_gate(activation),
        block_shape=block_shape,
    )


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: Any = ActivationType.Silu,
    quant_type: Any = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: Any = "separated",
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_w1_scale: Tensor | None = None,
    shared_w2_scale: Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: Any = None,
) -> Tensor:
    """The options that choose AITER's kernels, or let them skip zeros, are taken and not used."""
    _refuse(shared_w1=shared_w1, shared_w2=shared_w2, shared_w1_scale=shared_w1_scale)
    _refuse(shared_w2_scale=shared_w2_scale, stage2_scatter=stage2_scatter)
    if shared_expert_id != -1:
        raise ValueError(f"shared_expert_id must be -1, got {shared_expert_id!r}: itfs can't compute that.")
    if gate_mode not in (None, "separated"):
        raise ValueError(
            f"gate_mode must be 'separated', got {gate_mode!r}: w1 has the gate's rows first. "
            "itfs.from_aiter(w1, is_guinterleave=True, gate_up=True) puts them there."
        )
    for name, tensor in (("hidden_states", hidden_states), ("w1", w1), ("w2", w2)):
        checks.is_tensor(name, tensor)
    if dtype is not None and dtype not in checks.HALVES:
        raise TypeError(f"dtype must be {checks.one_of(checks.HALVES)}, got {dtype!r}.")
    is_8_bit = hidden_states.dtype in checks.BYTES
    x_scale = _input_scale(a1_scale, len(hidden_states)) if is_8_bit else None
    for name, scale in (("a1_scale", None if is_8_bit else a1_scale), ("a2_scale", a2_scale)):
        if scale is None:
            continue
        # A static scale only calibrates the activations' rounding, which itfs does for each block.
        checks.is_tensor(name, scale)
        if scale.numel() not in (1, len(w1)):
            raise ValueError(f"{name} must be a static scale, got {list(scale.shape)}. asm_moe smooths.")

    kind = _member("quant_type", quant_type, QuantType)
    output = run_moe(
        hidden_states=hidden_states,
        **_weights(1, w1, w1_scale, kind) | _weights(2, w2, w2_scale, kind),
        topk_weight=topk_weight,
        topk_ids=_first_tokens(topk_ids, num_local_tokens),
        expert_mask=expert_mask,
        activation=_gate(activation, swiglu_limit, beta, linear_beta),
        weight_on_input=bool(doweight_stage1),
        w1_bias=bias1,
        w2_bias=bias2,
        a8_scale=x_scale,
        output=hidden_states.new_empty(hidden_states.shape, dtype=dtype) if is_8_bit and dtype else None,
    )
    return output if dtype is None else output.to(dtype)


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
    num_valid_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The best `topk` of a softmax: their weights, then their ids. Buffers that are given are filled."""
    buffers = {"topk_weights": (topk_weights, torch.float32), "topk_ids": (topk_ids, torch.int32)}
    tensors = {"hidden_states": hidden_states, "gating_output": gating_output}
    checks.same_device(tensors | {name: pair[0] for name, pair in buffers.items()}, required=list(tensors))
    checks.rank("gating_output", gating_output, "tokens", "experts")
    tokens = len(hidden_states)
    checks.shape(
        "gating_output", gating_output, [tokens, gating_output.shape[1]], why=", a row for each token"
    )
    router = Router(topk, normalize=bool(renormalize))
    for name, (buffer, dtype) in buffers.items():
        if buffer is not None:
            checks.dtype(name, buffer, (dtype,))
            checks.rank(name, buffer, "tokens", "topk")
            # AITER's own buffers may have spare rows.
            checks.shape(name, buffer, [max(tokens, len(buffer)), topk])
    padding = None if num_valid_rows is None else _past("num_valid_rows", num_valid_rows, gating_output)
    weights, ids = router(gating_output, padding=padding)
    return _into(topk_weights, weights), _into(topk_ids, ids)


def moe_sorting(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    model_dim: int,
    moebuf_dtype: torch.dtype,
    block_size: int = 32,
    expert_mask: Tensor | None = None,
    num_local_tokens: Tensor | None = None,
    dispatch_policy: int = 0,
    return_local_topk_ids: bool = False,
    accumulate: bool = True,
    flat: bool = False,
    output_aux: bool = False,
) -> tuple[Tensor, ...]:
    """The four results of itfs.moe_sorting, then the zeros [M, model_dim] that AITER's kernels add to."""
    _refuse(return_local_topk_ids=return_local_topk_ids, flat=flat, output_aux=output_aux)
    ids = _first_tokens(topk_ids, num_local_tokens)
    *lists, counts = sorting.moe_sorting(ids, topk_weights, num_experts, block_size, expert_mask)
    if num_local_tokens is not None:
        counts[1:].copy_(num_local_tokens.flatten().clamp(0, len(ids)))
    shape = (len(ids), model_dim) if accumulate or expert_mask is not None else (0, 0)
    return *lists, counts, ids.new_zeros(shape, dtype=moebuf_dtype)


def _refuse(**options: Any) -> None:
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            raise ValueError(f"{name} must not be set: itfs can't compute that.")


def _member(name: str, value: Any, kind: type[enum.IntEnum]) -> str:
    """AITER's own enums are C++ ones, so a member is told by its name, or by its number."""
    for member in kind:
        if value == member.value if type(value) is int else getattr(value, "name", None) == member.name:
            return member.name
    raise ValueError(
        f"{name} must be a member of {kind.__name__} ({', '.join(kind.__members__)}), got {value!r}."
    )


def _gate(
    activation: Any, limit: float | None = None, beta: float | None = None, linear_beta: float | None = None
) -> Gate | str:
    name = activation if isinstance(activation, str) else _member("activation", activation, ActivationType)
    if name == "Swiglu":
        return Gate(limit=7 if limit is None else limit, alpha=1.702, up_offset=1)
    if name == "Situv2":
        if beta is None or linear_beta is None:
            raise ValueError(
                "activation Situv2 needs fused_moe's beta and linear_beta: AITER's defaults differ by kernel."
            )
        return Gate(soft_caps=(beta, linear_beta))
    return Gate(name, limit=limit) if limit else name


def _weights(which: int, values: Tensor, scale: Tensor | None, quant_type: str) -> dict[str, Any]:
    """asm_moe's arguments for w1 or w2."""
    name = f"w{which}"
    checks.not_shuffled(name, values)
    if (scale is None) != (quant_type == "No"):
        raise ValueError(f"{name}_scale must be given unless quant_type is No, and got {quant_type}.")
    if quant_type in ("per_256x128", "per_1024x128"):
        raise ValueError(f"quant_type {quant_type} has larger blocks than itfs takes.")
    if quant_type == "per_1x32":
        return {name: Weights(values, scale, format="mxfp8" if values.dtype in checks.FP8S else "mxfp4")}
    by_blocks = quant_type in ("per_1x128", "per_128x128")  # the first name describes the activations
    return {name: values, f"fc{which}_scale": scale, "block_shape": (128, 128) if by_blocks else None}


def _input_scale(scale: Any, tokens: int) -> Tensor:
    checks.is_tensor("a1_scale (of 8-bit hidden_states)", scale)
    return scale.reshape(-1, 1).expand(tokens, 1) if scale.numel() in (1, tokens) else scale


def _first_tokens(topk_ids: Tensor, count: Tensor | None) -> Tensor:
    """Routes the tokens from `count` on to no expert."""
    if count is None:
        return topk_ids
    checks.is_tensor("topk_ids", topk_ids)
    return torch.where(_past("num_local_tokens", count, topk_ids)[:, None], -1, topk_ids)


def _past(name: str, count: Tensor, rows: Tensor) -> Tensor:
    """True for the rows from `count` on. The count is read on the device."""
    checks.same_device({"the routing": rows, name: count}, required=())
    checks.dtype(name, count, checks.INDICES)
    checks.shape(name, count, [], [1])
    return torch.arange(len(rows), device=rows.device) >= count


def _into(buffer: Tensor | None, result: Tensor) -> Tensor:
    return result if buffer is None else buffer[: len(result)].copy_(result)


def _local_rows(smooth: Tensor, rows: Tensor, mask: Tensor | None, experts: int) -> Tensor:
    checks.same_device({"fc1_smooth_scale": smooth, "local_expert_hash": rows, "expert_mask": mask}, ())
    checks.dtype("local_expert_hash", rows, checks.INDICES)
    checks.shape("local_expert_hash", rows, [experts if mask is None else mask.numel()])
    if mask is not None:
        rows = rows[(mask != 1).byte().argsort(stable=True)[:experts]]
    return smooth.index_select(0, rows)
