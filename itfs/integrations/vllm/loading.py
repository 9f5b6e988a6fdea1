"""What takes the place of vLLM's conversions of loaded weights. The arguments have vLLM's names.

vLLM stores each result as the layer's parameter, so it is what is moved between ranks and updated in place.
"""

from typing import Any

import torch
from torch import Tensor

import itfs
from itfs.integrations.serving import refusal
from itfs.integrations.vllm import internals

Converted = tuple[Tensor | None, ...]


def fp8_by_tensor(weight: Tensor, weight_scales: Tensor, **_: Any) -> Converted:
    """Keeps the gate's and up's scales apart, where vLLM would round both halves again to the larger."""
    return weight, weight_scales


def mxfp4(**loaded: Any) -> Converted:
    names = ("w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale", "w13_bias", "w2_bias")
    return tuple(loaded[name] for name in names)


def nvfp4(layer: Any, **loaded: Any) -> Converted:
    """Keeps up's global scale too, where vLLM passes on only the gate's."""
    if hasattr(layer, "w13_weight_global_scale"):  # compressed-tensors stores a divisor
        both = 1 / layer.w13_weight_global_scale
    else:
        both = layer.w13_weight_scale_2.data
    global_scale = both if both.shape[1:] == (2,) else loaded["w13_scale_2"]
    w2 = loaded["w2"], loaded["w2_scale"], loaded["w2_scale_2"]
    return loaded["w13"], loaded["w13_scale"], global_scale, None, *w2, None


def integers(layer: Any, quant_config: Any, **loaded: Any) -> Converted:
    """GPTQ, AWQ and compressed-tensors: 4 bits become "uint4", and 8 bits become int8."""
    w13, w2 = ([loaded[w], loaded[f"{w}_scale"], loaded[f"{w}_qzeros"]] for w in ("w13", "w2"))
    if isinstance(quant_config, internals.AwqConfig):
        w13, w2 = _from_awq(*w13), _from_awq(*w2)
    else:
        if getattr(quant_config, "is_sym", False):  # GPTQ stores zero points even then
            w13[2] = w2[2] = None
        bits = 8 * w13[0][0, 0].nbytes // layer.moe_config.hidden_dim
        if bits == 4:
            w13, w2 = _four_bits(*w13), _four_bits(*w2)
        elif bits == 8 and w13[2] is None:
            w13, w2 = _eight_bits(*w13[:2]), _eight_bits(*w2[:2])
        else:
            raise refusal(
                layer.layer_name, f"its weights are {bits}-bit integers{' with zero points' * (bits == 8)}"
            )
    return w13[0], w2[0], w13[1], w2[1], w13[2], w2[2], loaded["w13_bias"], loaded["w2_bias"]


def _from_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> list[Any]:
    weights = itfs.Weights.from_awq(qweight, scales, qzeros)
    return [weights.values, weights.scale, weights.zero_point]


def _four_bits(values: Tensor, scale: Tensor, zeros: Tensor | None) -> list[Any]:
    if zeros is not None:  # each element packs the zero points of consecutive rows
        nibbles = [zeros >> shift & 15 for shift in range(0, 8 * zeros.itemsize, 4)]
        zeros = torch.stack(nibbles, 2).flatten(1, 2).to(torch.uint8)
    return [values.view(torch.int32), scale, zeros]


def _eight_bits(values: Tensor, scale: Tensor) -> list[Any]:
    """The bytes are stored with an offset of 128."""
    return [(values.view(torch.uint8) ^ 128).view(torch.int8), scale, None]
