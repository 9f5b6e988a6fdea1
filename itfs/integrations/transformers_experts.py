"""`experts_implementation="itfs"` for transformers."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from itfs import reference
from itfs.ops.moe.call import asm_moe

_ACTIVATIONS = {code.name.lower(): function for code, function in reference.ACTIVATIONS.items()}


def register_transformers() -> None:
    """Makes `experts_implementation="itfs"` work in transformers 5.17 and later."""
    try:
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise ImportError(f"register_transformers needs transformers 5.17 or later: {error}") from error

    torch.compiler.assume_constant_result(_probe_while_tracing)
    for registry in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
        registry.register("itfs", experts_forward)


def experts_forward(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if layer.is_transposed or not layer.is_concatenated:
        raise _refusal(layer, "its weights are stored transposed or with gate and up rows interleaved")
    if getattr(layer, "has_post_expert_norm", False):
        raise _refusal(layer, "it normalises each expert's output")
    activation = _activation_of(layer)
    if activation is None:
        raise _refusal(layer, f"its gate or activation is not one of {', '.join(_ACTIVATIONS)}, unclamped")

    up = "gate_up_proj" if layer.has_gate else "up_proj"
    w1, w2 = getattr(layer, up), layer.down_proj
    if w1.dtype in (torch.float32, torch.float64):
        raise _refusal(layer, f"its weights are {w1.dtype}; load the model with dtype=torch.bfloat16")
    if w1.dtype == torch.int8 and 2 * w1.shape[-1] == hidden_states.shape[-1]:
        raise _refusal(layer, "its weights are FP4")
    options: dict[str, Any] = {}
    if layer.has_bias:
        options.update(w1_bias=getattr(layer, f"{up}_bias"), w2_bias=layer.down_proj_bias)
    if w1.dtype in (torch.bfloat16, torch.float16):
        if getattr(layer, "down_proj_scale_inv", None) is not None:  # Module.to(dtype) casts FP8 too
            raise _refusal(layer, f"its weights have scales but are {w1.dtype}; quantise after the last cast")
        states = hidden_states.to(w1.dtype)  # autocast leaves a norm's output in float32
    else:
        states = hidden_states.bfloat16() if hidden_states.dtype == torch.float32 else hidden_states
        options.update(
            fc1_scale=_scale_of(layer, up),
            fc2_scale=_scale_of(layer, "down_proj"),
            block_shape=getattr(layer, "block_size", None),
        )
    try:
        result = asm_moe(states, w1, w2, top_k_weights, top_k_index, activation=activation, **options)
    except (TypeError, ValueError) as error:
        raise _refusal(layer, str(error)) from error
    return result.to(hidden_states.dtype)


def _refusal(layer: Any, reason: str) -> ValueError:
    return ValueError(f'experts_implementation="itfs" cannot compute {type(layer).__name__}: {reason}')


def _scale_of(layer: Any, weight: str) -> Tensor:
    scale = getattr(layer, f"{weight}_scale_inv", None)
    if scale is None:
        raise _refusal(layer, f"{weight} is quantised and there is no {weight}_scale_inv")
    return scale.float() if scale.dtype == torch.float8_e8m0fnu else scale


def _activation_of(layer: Any) -> str | None:
    """Names the layer's activation by what it computes, since models add clamps under many names."""
    act_fn = getattr(layer, "act_fn", None)
    known = getattr(layer, "_itfs_activation", None)
    if known is None or known[0] is not act_fn:
        if torch.compiler.is_dynamo_compiling():
            return _probe_while_tracing(id(layer))
        known = layer._itfs_activation = (act_fn, _probe(layer))
    return known[1]


def _probe_while_tracing(layer_id: int) -> str | None:
    # torch 2.11 passes only constants to a function that it runs at trace time. The caller holds the layer.
    return _probe(ctypes.cast(layer_id, ctypes.py_object).value)


def _probe(layer: Any) -> str | None:
    sizes = torch.logspace(-2, 5, 32, dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    try:
        got = (
            layer._apply_gate(torch.cat([gate, up], 1)) / up if layer.has_gate else layer.act_fn(gate.clone())
        )
    except RuntimeError:  # it has parameters of its own, of another size or on another device
        return None
    for name, function in _ACTIVATIONS.items():
        if torch.allclose(got, function(gate), rtol=1e-5, atol=1e-5):
            return name
    return None
