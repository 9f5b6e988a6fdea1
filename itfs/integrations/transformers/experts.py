"""The forward pass of a transformers experts module."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from itfs.integrations.transformers.gates import gate_of
from itfs.integrations.transformers.layers import matrices, projections, refusal
from itfs.ops import checks
from itfs.ops.moe.call import asm_moe
from itfs.ops.moe.gate import Gate
from itfs.ops.weight_stack import Weights


def experts_forward(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        gate = Gate(**dict(prepare_while_tracing(id(layer))))
    else:
        gate = _prepare(layer)
    try:
        arguments = _arguments(layer, gate)
        dtype = layer.down_proj.dtype if "a16" not in arguments else hidden_states.dtype
        states = hidden_states.to(
            dtype if dtype in checks.HALVES else torch.bfloat16
        )  # autocast leaves float32
        if getattr(layer, "has_post_expert_norm", False):
            result = _with_norm(layer, states, top_k_index, top_k_weights, arguments)
        else:
            result = asm_moe(states, topk_weight=top_k_weights, topk_ids=top_k_index, **arguments)
    except (TypeError, ValueError) as error:
        raise refusal(layer, str(error)) from error
    return result.to(hidden_states.dtype)


def prepare_while_tracing(layer_id: int) -> tuple[tuple[str, Any], ...]:
    # torch 2.11 passes only constants to a function that it runs at trace time. The caller holds the layer.
    return tuple(vars(_prepare(ctypes.cast(layer_id, ctypes.py_object).value)).items())


def _prepare(layer: Any) -> Gate:
    """What can't be traced: the probe of the gate, and the move of transposed weights."""
    gate = gate_of(layer)
    if layer.is_transposed and not hasattr(layer, "itfs_packing"):
        for stored in (getattr(layer, name) for name in projections(layer)):
            if stored.stride(1) != 1:
                # Only the strides change, so the model's other code and its checkpoints see the same tensor.
                with torch.inference_mode(stored.is_inference()):
                    stored.data = stored.data.mT.contiguous().mT
    return gate


def _arguments(layer: Any, gate: Gate) -> dict[str, Any]:
    """asm_moe's arguments for the layer. Quantised weights, and only those, have `a16`."""
    arguments: dict[str, Any] = {"activation": gate}
    packing = getattr(layer, "itfs_packing", None)
    for number, name in enumerate(projections(layer), 1):
        interleaved = name == "gate_up_proj" and not layer.is_concatenated
        if packing is None:
            arguments |= _own_weights(layer, name, number, interleaved)
        else:
            arguments |= {f"w{number}": packing.weights(layer, name, interleaved), "a16": packing.a16}
        if layer.has_bias:
            arguments[f"w{number}_bias"] = getattr(layer, f"{name}_bias")
    return arguments


def _own_weights(layer: Any, name: str, number: int, interleaved: bool) -> dict[str, Any]:
    """One projection as transformers holds it: 16-bit, or quantised with a `_scale_inv` beside it."""
    values, scale = matrices(layer, name), getattr(layer, f"{name}_scale_inv", None)
    if values.dtype in (torch.float32, torch.float64):
        raise TypeError(f"its weights are {values.dtype}; load the model with dtype=torch.bfloat16")
    if values.dtype in checks.HALVES:
        if scale is not None:  # Module.to(dtype) casts FP8 too
            raise TypeError(f"its weights have scales but are {values.dtype}; quantise after the last cast")
        return {f"w{number}": Weights(values, interleaved=True) if interleaved else values}
    if scale is None:
        raise ValueError(f"{name} is quantised and there is no {name}_scale_inv")

    # Only transformers' FP8 layers say that the checkpoint quantises activations too.
    is_fp8_layer, block = hasattr(layer, "activation_scheme"), getattr(layer, "block_size", None)
    if is_fp8_layer and (values.dtype == torch.int8 or (block is not None and tuple(block) == (1, 32))):
        format = "mxfp4" if values.dtype == torch.int8 else "mxfp8"
        return {f"w{number}": Weights(values, scale, format=format), "a16": True}
    scale = scale.float() if scale.dtype == torch.float8_e8m0fnu else scale
    # A checkpoint's separate gate and up come with more rows of scales than one matrix would have.
    extra_rows = (
        0 if block is None or scale.ndim != 3 else scale.shape[1] - checks.ceil_div(values.shape[1], block[0])
    )
    split = name == "gate_up_proj" and extra_rows == 1
    arguments = {f"w{number}": values, f"fc{number}_scale": scale, "block_shape": block}
    if interleaved or split:
        arguments = {
            "w1": Weights(values, scale, block_shape=block, interleaved=interleaved, split_scales=split)
        }
    return arguments | {"a16": not is_fp8_layer}


def _with_norm(layer: Any, states: Tensor, ids: Tensor, weights: Tensor, arguments: dict[str, Any]) -> Tensor:
    """The norm needs each slot's own result, so each runs as a token, and torch takes the weighted sum."""
    slots = ids.reshape(-1, 1)
    rows = states.repeat_interleave(ids.shape[1], dim=0)
    results = asm_moe(
        rows, topk_weight=torch.ones_like(slots, dtype=torch.float32), topk_ids=slots, **arguments
    )
    present = ids < layer.down_proj.shape[0]  # expert parallelism gives other ranks' slots a larger id
    results = layer._apply_post_expert_norm(results, torch.where(present, ids, 0).flatten())
    weighted = results.unflatten(0, ids.shape).float() * weights[..., None]
    return torch.where(present[..., None], weighted, 0).sum(1)
