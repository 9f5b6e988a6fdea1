"""Cases whose results are exact in every kernel, whatever it rounds or quantises on the way."""

from typing import Any

import torch
from torch import Tensor

from itfs import reference
from itfs.modes import MODES, Mode
from itfs.ops import weights
from itfs.ops.checks import ceil_div
from itfs.ops.weights import QUANTIZED
from itfs.reference import cases
from itfs.reference.cases import Draw

Case = dict[str, Any]


def moe_case(
    mode: str | Mode,
    *,
    tokens: int,
    experts: int = 3,
    topk: int = 2,
    hidden: int = 160,
    inter: int = 160,
    gated: bool = True,
    bias: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> tuple[Case, Tensor]:
    """A case and its result.

    Each row of w1 picks one column, so that x and h are both 0 or +-c in any scaled block, with c a
    power of two: quantising by the block's maximum loses nothing. Sums stay within bf16's 8 bits.
    """
    mode = MODES[mode] if isinstance(mode, str) else mode
    draw, rows = Draw("cpu", seed=tokens), inter * (1 + gated)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mode.weights, dtype)
    case: Case = {"activation": "relu2", "a16": mode.a16}

    # Tokens and blocks of x differ in size, so that a scale from the wrong place shows. w1 undoes
    # the blocks' factors; a bias can't follow the tokens'.
    block = 256 if mode.weights == "int8" and not isinstance(mode.scales, tuple) else 128
    block_factor = (0.5 ** (torch.arange(hidden) // block % 2)).float()
    token_factor = 1 if bias else 2.0 ** draw.integers(0, 1, tokens, 1)
    x = _signs(draw, 0.9, tokens, hidden) * block_factor * token_factor
    picks = draw.integers(0, hidden - 1, experts, rows, 1) == torch.arange(hidden)
    w1 = picks * _signs(draw, 1.0, experts, rows, 1) / block_factor
    w2 = _signs(draw, min(1.0, 48 / inter / topk), experts, hidden, inter)
    if bias:
        case["w1_bias"] = _signs(draw, 0.25, experts, rows)
        case["w2_bias"] = draw.integers(-3, 3, experts, hidden).to(dtype)
        w1 *= (case["w1_bias"] == 0)[..., None]

    if mode.weights in QUANTIZED:
        case["fc1_scale"], scale = _scales(draw, mode, w1.shape)
        case["fc2_scale"], _ = _scales(draw, mode, w2.shape)
        case["w1"], case["w2"] = (weights.round_to(w, QUANTIZED[mode.weights]) for w in (w1 / scale, w2))
        case["block_shape"] = mode.scales if isinstance(mode.scales, tuple) else None
    else:
        case["w1"], case["w2"] = w1.to(dtype), w2.to(dtype)
    if mode.smooth:
        case["fc1_smooth_scale"] = _signs(draw, 1.0, experts, hidden)
        case["fc2_smooth_scale"] = _signs(draw, 1.0, experts, inter)
    if mode.fixed_scale:
        case["per_tensor_quant_scale"] = torch.tensor([0.25])
    case["hidden_states"] = x.to(dtype)
    if mode.input:
        blocks = ceil_div(hidden, 128) if isinstance(mode.scales, tuple) else 1
        case["a8_scale"] = 0.5 ** draw.integers(1, 3, tokens, blocks).float()
        x = x / weights.spread(case["a8_scale"], (1, 128), tokens, hidden)
        case["hidden_states"], case["output"] = x.to(QUANTIZED[mode.input]), torch.empty(x.shape, dtype=dtype)
    case["topk_ids"] = draw.integers(0, experts - 1, tokens, topk).int()
    case["topk_weight"] = _signs(draw, 1.0, tokens, topk) * 2.0 ** draw.integers(0, 1, tokens, topk)
    return case, _representable(reference.moe(**case))


def gemm_case(layout: str, *, k: int, dtype: torch.dtype = cases.FP8, **sizes: int) -> Case:
    """Small integers, and scales that differ from block to block. The caller may change the selector."""
    case, draw = cases.gemm_case(layout, k=k, dtype=dtype, **sizes), Draw("cpu", seed=k)
    for name, density in (("lhs", 0.9), ("rhs", min(1.0, 64 / k))):
        values, scale = case[name]
        case[name] = _signs(draw, density, *values.shape).to(dtype), 2.0 ** draw.integers(0, 1, *scale.shape)
    return case


def gemm_result(case: Case) -> Tensor:
    return _representable(reference.gemm(**case))


def mm_case(*, m: int, n: int, k: int, prepared: bool) -> tuple[Case, Tensor]:
    draw = Draw("cpu", seed=k)
    a, b = _signs(draw, 0.9, m, k), _signs(draw, min(1.0, 256 / k), n, k)
    case = {"a": a.to(cases.FP8), "b": b.to(cases.FP8), "alpha": torch.tensor([0.5])}
    if prepared:
        case["b"] = weights.prepare_low_latency_gemm_weights(case["b"])
    return case, _representable(0.5 * a.double() @ b.double().T)


def _signs(draw: Draw, density: float, *shape: int) -> Tensor:
    return (2.0 * draw.integers(0, 1, *shape) - 1) * (draw.uniform(0, 1, *shape) < density)


def _scales(draw: Draw, mode: Mode, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Scales of 1 and 1/2, as asm_moe takes them and for each weight."""
    experts, rows, columns = shape
    block = {"tensor": (rows, columns), "channel": (1, columns)}.get(mode.scales, mode.scales)
    scale = 0.5 ** draw.integers(0, 1, experts, ceil_div(rows, block[0]), ceil_div(columns, block[1]))
    return scale, weights.spread(scale, block, rows, columns)


def _representable(want: Tensor) -> Tensor:
    assert torch.equal(want.bfloat16().double(), want), "the case's sums have outgrown bf16"
    return want
