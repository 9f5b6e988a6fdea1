"""vLLM's fused_experts."""

from enum import Enum
from typing import Any

import torch
from torch import Tensor

from itfs.formats import FORMATS
from itfs.ops import checks
from itfs.ops.moe.gate import Gate
from itfs.ops.moe.launch import run_moe
from itfs.ops.weight_stack import Weights

__all__ = ["fused_experts"]

_NAMED_FORMATS = ("int4", "mxfp4", "mxfp8", "nvfp4")  # vLLM's names for weights that a dtype doesn't tell


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str | Enum = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
) -> Tensor:
    """`expert_map` holds each global expert's local id, or -1. `quant_config` is a FusedMoEQuantConfig."""
    for name, tensor in (("w1", w1), ("w2", w2), ("topk_ids", topk_ids)):
        checks.is_tensor(name, tensor)
    if expert_map is not None:
        topk_ids = _local_ids(topk_ids, expert_map, global_num_experts)
    name = str(getattr(activation, "value", activation)).lower()
    options = _options(quant_config)
    options["activation"] = _gate(name, quant_config)
    options |= _weights(1, w1, quant_config, name == "swigluoai") | _weights(2, w2, quant_config)
    _check_gated(name, w1, options["w2"])
    if apply_router_weight_on_input:
        if options.get("w1_bias") is not None:
            raise ValueError(
                "apply_router_weight_on_input must be False with w1_bias: vLLM weights that too."
            )
        options["weight_on_input"] = True
    return run_moe(hidden_states=hidden_states, topk_weight=topk_weights, topk_ids=topk_ids, **options)


def _gate(name: str, config: Any) -> Gate | str:
    limit, alpha, offset = (
        getattr(config, f"gemm1_{part}", None) for part in ("clamp_limit", "alpha", "beta")
    )
    if name == "swigluoai":
        return Gate(limit=limit or 7, alpha=alpha or 1.702, up_offset=1 if offset is None else offset)
    if name == "swigluoai_uninterleave":
        if limit is None:
            raise ValueError(f"activation {name!r} needs quant_config.gemm1_clamp_limit.")
        return Gate(limit=limit, alpha=alpha or 1, up_offset=offset or 0)
    if name == "situ":
        raise ValueError("activation 'situ' needs soft caps that only itfs.Gate(soft_caps=...) can give.")
    for field, is_set in (
        ("gemm1_alpha", alpha not in (None, 1)),
        ("gemm1_beta", offset not in (None, 0)),
        ("gemm1_clamp_limit", limit is not None and name not in ("silu", "swiglustep")),
    ):
        if is_set:
            raise ValueError(f"quant_config.{field} must not be set with activation {name!r}.")
    if name == "swiglustep":
        return Gate(limit=limit or 7, limit_after=True)
    return name.removesuffix("_no_mul") if limit is None else Gate(limit=limit)


def _check_gated(name: str, w1: Tensor, w2: Tensor | Weights) -> None:
    """vLLM's name says whether the layer is gated; for asm_moe the weights do."""
    rows = (1 if name.endswith("_no_mul") else 2) * w2.shape[-1]
    if w1.ndim > 2 and w1.shape[1] != rows:
        raise ValueError(
            f"activation {name!r} needs w1 to have {rows} rows, got {list(w1.shape)}. "
            "Ungated activations end in _no_mul."
        )


def _local_ids(topk_ids: Tensor, expert_map: Tensor, global_num_experts: int) -> Tensor:
    checks.same_device({"topk_ids": topk_ids, "expert_map": expert_map}, required=())
    checks.dtype("topk_ids", topk_ids, checks.INDICES)
    checks.dtype("expert_map", expert_map, checks.INDICES)
    checks.rank("expert_map", expert_map, "global experts")
    count = expert_map.shape[0] if global_num_experts == -1 else global_num_experts
    checks.size("global_num_experts (at most the length of expert_map)", count, 1, expert_map.shape[0])
    inside = topk_ids.clamp(0, count - 1)
    return torch.where(inside == topk_ids, expert_map[inside], -1)


def _options(config: Any) -> dict[str, Any]:
    if config is None:
        return {}
    if not hasattr(config, "w1_scale"):
        raise TypeError(f"quant_config must be vLLM's FusedMoEQuantConfig, got {type(config).__name__}.")
    # For 4-bit and MX activations, vLLM rearranges the weights' scales in ways that their shapes don't show.
    accepted = (None,) if _format_of(config) else (None, *checks.BYTES)
    if config.quant_dtype not in accepted:
        raise ValueError(
            "quant_config.quant_dtype must be None, or FP8 or int8 with such weights, "
            f"got {config.quant_dtype!r}."
        )
    # a1_scale, a2_scale and is_scale_transposed describe the activations' rounding, which itfs does itself.
    return {"a16": config.quant_dtype is None, "w1_bias": config.w1_bias, "w2_bias": config.w2_bias}


def _format_of(config: Any) -> str | None:
    name = getattr(config, "weight_quant_dtype", None)
    if isinstance(name, str) and name not in _NAMED_FORMATS:
        raise ValueError(
            f"quant_config.weight_quant_dtype must be a dtype or one of {_NAMED_FORMATS}, got {name!r}."
        )
    return name if isinstance(name, str) else None


def _weights(which: int, values: Tensor, config: Any, interleaved: bool = False) -> dict[str, Any]:
    """asm_moe's arguments for w1 or w2. Plain tensors are checked only once, so they go where they can."""
    name, format = f"w{which}", _format_of(config)
    checks.not_shuffled(name, values)
    scale, zeros = (getattr(config, f"{name}_{part}", None) for part in ("scale", "zp"))
    options: dict[str, Any] = {"format": format}
    if zeros is not None and format != "int4":
        raise ValueError(f"quant_config.{name}_zp must not be set: only int4 weights have zero points.")
    if format is None:
        if values.dtype in (torch.uint8, *checks.stored(FORMATS["int4"])):
            raise TypeError(f"{name} is packed ({values.dtype}), so quant_config must name its format.")
        options["block_shape"] = getattr(config, "block_shape", None)
        if not interleaved:
            return {name: values, f"fc{which}_scale": scale, "block_shape": options["block_shape"]}
    elif format == "int4":
        checks.dtype(name, values, [torch.uint8], " for int4")
        checks.size(f"The bytes in a row of {name}", values.shape[-1], 16, 2**31, multiple=16)
        values = values.view(torch.int32)
        options = {"format": "uint4", "zero_point": None if zeros is None else _unpacked_zeros(name, zeros)}
    elif format == "nvfp4":
        options["global_scale"] = getattr(config, f"g{which}_alphas")
    try:
        return {name: Weights(values, scale, interleaved=interleaved, **options)}
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} and quant_config.{name}_scale: {error}") from None


def _unpacked_zeros(name: str, zeros: Tensor) -> Tensor:
    """vLLM keeps those of an even row and of the next one in a byte, the former in its low half."""
    checks.dtype(f"quant_config.{name}_zp", zeros, [torch.uint8])
    checks.rank(f"quant_config.{name}_zp", zeros, "experts", "rows / 2", "groups")
    return torch.stack((zeros & 0xF, zeros >> 4), dim=2).flatten(1, 2)
