"""Linear layers in FP8 by 128 x 128 blocks, on `fp8_gemm` where that is the faster."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import itfs
from itfs.integrations.sglang import engine

_BLOCK = 128
MOST_ROWS = 128  # with more, DeepGEMM is level with fp8_gemm or ahead


def speed_up(layer: Any) -> None:
    """Only on Hopper, where both were measured, and where the user has left the choice to SGLang."""
    method = getattr(layer, "quant_method", None)
    if (
        isinstance(method, engine.Fp8LinearMethod)
        and method.weight_block_size == [_BLOCK, _BLOCK]
        and getattr(method.quant_config, "scale_fmt", None) is None
        and layer.weight.shape[0] % 8 == layer.weight.shape[1] % _BLOCK == 0
        and engine.is_hopper()
        and engine.dense_backend_is_auto()
        and not engine.deterministic()
    ):
        method.w8a8_block_fp8_linear = partial(_linear, method.w8a8_block_fp8_linear)


def _linear(sglangs: Callable[..., Tensor], input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    rows = input.numel() // input.shape[-1]
    if not 0 < rows <= MOST_ROWS or options.get("input_scale") is not None:
        return sglangs(input=input, weight=weight, **options)
    x = engine.per_token_group_quant_fp8(input.reshape(rows, -1).contiguous(), _BLOCK)
    y = torch.empty((rows, len(weight)), dtype=input.dtype, device=input.device)
    itfs.fp8_gemm(x, (weight, options["weight_scale"]), y)
    if options.get("bias") is not None:
        y += options["bias"]
    return y.view(*input.shape[:-1], -1)
