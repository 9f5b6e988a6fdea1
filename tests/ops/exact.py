"""Cases whose results are exact in every kernel, whatever it rounds or quantises on the way."""

from typing import Any

import torch
from torch import Tensor

from itfs import reference
from itfs.formats import FORMATS
from itfs.modes import MODES, Mode
from itfs.ops import checks, packing, weights
from itfs.ops.checks import ceil_div
from itfs.ops.weight_stack import Weights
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
    interleaved: bool = False,
) -> tuple[Case, Tensor]:
    """A case and its result. The sizes are rounded up to the mode's groups.

    Each row of w1 picks one column, so that x and h are both 0 or +-c in any scaled block, with c a
    power of two: quantising by the block's maximum loses nothing. Sums stay within bf16's 8 bits.
    """
    mode = MODES[mode] if isinstance(mode, str) else mode
    hidden, inter = mode.fitted(hidden), mode.fitted(inter)
    draw, rows = Draw("cpu", seed=tokens), inter * (1 + gated)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mode.weights, dtype)
    case: Case = {"activation": "relu2", "a16": mode.a16 if mode.a16 or mode.a8 else None}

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

    halves = torch.arange(rows) % 2 if interleaved else torch.arange(rows) // inter
    case["w1"] = _stored(
        draw, mode, w1, halves if gated and mode.split else None, interleaved, undo_scales=True
    )
    case["w2"] = _stored(draw, mode, w2, None, interleaved=False, undo_scales=False)
    if cases.fits_plain_tensors(mode, interleaved):
        case = cases.plain(case)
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


def _stored(
    draw: Draw, mode: Mode, w: Tensor, halves: Tensor | None, interleaved: bool, undo_scales: bool
) -> Weights:
    """Weights with scales of 1 and 1/2. `halves` tells the gate's rows from up's, if they are split."""
    row, (experts, rows, columns) = FORMATS[mode.weights], w.shape
    if not row.has_scales:
        return Weights(w.to(checks.stored(row)[0]), interleaved=interleaved)
    height, width = {"tensor": (rows, columns), "channel": (1, columns)}.get(mode.scales, mode.scales)
    scale_rows, split = torch.arange(rows) // height, halves is not None and height > 1
    if split:
        scale_rows = halves * ceil_div(rows // 2, height) + torch.arange(rows) % (rows // 2) // height

    def for_each_weight(grid: Tensor) -> Tensor:
        return weights.spread(grid[:, scale_rows], (1, width), rows, columns)

    scale = 0.5 ** draw.integers(0, 1, experts, int(scale_rows.max()) + 1, ceil_div(columns, width))
    values = w / for_each_weight(scale) if undo_scales else w
    options = {"format": row.name, "interleaved": interleaved, "split_scales": split}
    options["block_shape"] = mode.scales if isinstance(mode.scales, tuple) else None
    if not row.named:
        return Weights(weights.round_to(values, QUANTIZED[row.name]), scale, **options)
    if row.zero_points:
        zeros = draw.integers(4, 11, *scale.shape) if mode.zero_point else torch.full_like(scale, 8)
        words = packing.pack_nibbles(values + for_each_weight(zeros)).view(torch.int32)
        return Weights(
            words, scale.bfloat16(), zero_point=zeros.byte() if mode.zero_point else None, **options
        )
    values = packing.to_e2m1(values) if row.is_packed else values.to(cases.FP8)
    if not row.global_scale:
        return Weights(values, packing.to_e8m0(scale), **options)
    overall = 2.0 ** draw.integers(-3, 3, experts, 1 if halves is None else 2)
    scale = scale / (overall if halves is None else overall[:, halves])[..., None]
    return Weights(values, scale.to(cases.FP8), global_scale=overall, **options)


def unscaled(format: str, values: Tensor) -> Weights:
    """Weights of a format with groups that mean exactly `values`, each of which is -1, 0 or 1."""
    return _stored(Draw("cpu", seed=0), MODES[format], values, None, interleaved=False, undo_scales=True)


def _representable(want: Tensor) -> Tensor:
    assert torch.equal(want.bfloat16().double(), want), "the case's sums have outgrown bf16"
    return want
