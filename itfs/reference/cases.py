"""Seeded Gaussian arguments for every mode, for the commands, the benchmarks and the tests."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from itfs.abi import Dtype
from itfs.formats import FORMATS
from itfs.modes import MODES, Mode
from itfs.ops import checks, weights
from itfs.ops.checks import ceil_div
from itfs.ops.moe.gate import Gate
from itfs.ops.weight_stack import Weights
from itfs.ops.weights import QUANTIZED

FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
GEMM_LAYOUTS = ("normal", "batched", "contiguous", "masked", "offsets")
_CHUNK_ELEMENTS = 2**24


class Draw:
    """Seeded random tensors, made on their device."""

    def __init__(self, device: torch.device | str, seed: int) -> None:
        self._options: dict[str, Any] = {
            "device": device,
            "generator": torch.Generator(device).manual_seed(seed),
        }

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, **self._options)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float32, **self._options) * (high - low) + low

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """From `low` to `high`, both included."""
        return torch.randint(low, high + 1, shape, **self._options)


def moe_case(
    mode: str | Mode = "bf16",
    *,
    tokens: int = 16,
    experts: int = 8,
    topk: int = 2,
    hidden: int = 256,
    inter: int = 128,
    gated: bool = True,
    activation: str | Gate = "silu",
    interleaved: bool = False,
    bias: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> dict[str, Any]:
    """Keyword arguments for asm_moe. `dtype` is that of the activations, with quantised weights.

    The weights are plain tensors, unless only `Weights` can say what they mean.
    """
    mode = MODES[mode] if isinstance(mode, str) else mode
    draw, rows = Draw(device, seed), inter * (1 + gated)
    row = FORMATS[mode.weights]
    dtype = dtype if row.has_scales else checks.stored(row)[0]
    case: dict[str, Any] = {"activation": activation}
    for layer, shape in ((1, (experts, rows, hidden)), (2, (experts, hidden, inter))):
        halves = layer == 1 and gated
        stack = _weights(draw, mode, *shape, split=halves and mode.split)
        case[f"w{layer}"] = interleave(stack) if halves and interleaved else stack
        if mode.smooth:
            case[f"fc{layer}_smooth_scale"] = draw.uniform(0.5, 1.5, experts, 1, shape[2])
        if bias:
            case[f"w{layer}_bias"] = draw.normal(experts, shape[1]) / 4
    if fits_plain_tensors(mode, interleaved):
        case = plain(case)
    if mode.a16 or mode.a8:
        case["a16"] = mode.a16
    if mode.fixed_scale:
        step = 2.0**-4 if row.narrow_input == Dtype.INT8 else 2.0**-5  # room for 7 standard deviations
        case["per_tensor_quant_scale"] = torch.tensor([step], device=device)
    case["hidden_states"] = draw.normal(tokens, hidden).to(dtype)
    if mode.input is not None:
        block = (1, 128) if isinstance(mode.scales, tuple) else None
        quantized = weights.quantize(case["hidden_states"], QUANTIZED[mode.input], block)
        case["hidden_states"], case["a8_scale"] = quantized
    return case | routing(tokens, experts, topk, device=device, seed=seed)


def fits_plain_tensors(mode: Mode, interleaved: bool = False) -> bool:
    return not (FORMATS[mode.weights].named or interleaved or (mode.split and mode.scales != "tensor"))


def plain(case: dict[str, Any]) -> dict[str, Any]:
    """A case whose `Weights` are given as asm_moe's separate tensors."""
    w1, w2 = case["w1"], case["w2"]
    case = case | {"w1": w1.values, "w2": w2.values}
    if w1.scale is not None:
        case |= {"fc1_scale": w1.scale, "fc2_scale": w2.scale}
    return case if w1.block_shape in (None, (128, 128)) else case | {"block_shape": w1.block_shape}


def interleave(w1: Weights) -> Weights:
    """Alternates the gate's rows with up's. Blocks of several rows keep their scales in place."""

    def alternated(part: Tensor) -> Tensor:
        if part.shape[1:2] != w1.shape[1:2]:
            return part
        return part.view(torch.uint8).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).view(part.dtype)

    mixed = w1._map(alternated)
    return Weights(**mixed._parts._asdict(), **mixed._hints._replace(interleaved=True)._asdict())


def batched(case: dict[str, Any], counts: Sequence[int]) -> dict[str, Any]:
    """run_moe's arguments for the batched form. Each expert gets a case's tokens, in an order of its own."""
    x = case["hidden_states"]
    order = (torch.arange(len(x)) + torch.arange(len(counts))[:, None]) % max(1, len(x))
    rest = {name: value for name, value in case.items() if name not in ("topk_ids", "topk_weight")}
    for name in {"hidden_states", "a8_scale", "output"} & case.keys():
        rest[name] = case[name].view(torch.uint8)[order].view(case[name].dtype)
    return rest | {"counts": torch.tensor(counts, dtype=torch.int32, device=x.device)}


def routing(
    tokens: int, experts: int, topk: int, *, device: torch.device | str = "cpu", seed: int = 0
) -> dict[str, Tensor]:
    """Uniform topk_ids and their topk_weight. Ids repeat in a row only if topk > experts."""
    logits = Draw(device, seed + 1).normal(tokens, experts * ceil_div(topk, experts))
    chosen, ids = logits.topk(topk, dim=1)
    return {"topk_weight": chosen.softmax(dim=1), "topk_ids": (ids % experts).int()}


def token_rows(case: dict[str, Any], rows: slice) -> dict[str, Any]:
    """asm_moe's arguments for some of a case's tokens."""
    by_token = ("hidden_states", "a8_scale", "topk_ids", "topk_weight")
    return {name: value[rows] if name in by_token else value for name, value in case.items()}


def gemm_case(
    layout: str = "normal",
    *,
    m: int = 16,
    n: int = 256,
    k: int = 256,
    groups: int = 4,
    dtype: torch.dtype = FP8,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> dict[str, Any]:
    """Keyword arguments for fp8_gemm ("normal", "batched") or fp8_grouped_gemm; `m` rows a group."""
    draw, padded = Draw(device, seed), ceil_div(m, 128) * 128
    leading = {"normal": (m,), "contiguous": (groups * padded,), "offsets": (groups * m,)}
    mode = Mode("fp8" if dtype == FP8 else "fp8fnuz", (128, 128))
    stack = _weights(draw, mode, 1 if layout == "normal" else groups, n, k)
    b: Any = stack.values, stack.scale
    case: dict[str, Any] = {
        "lhs": weights.quantize(draw.normal(*leading.get(layout, (groups, m)), k), dtype, (1, 128)),
        "rhs": (b[0][0], b[1][0]) if layout == "normal" else b,
    }
    group = torch.arange(groups + 1, dtype=torch.int32, device=device)
    if layout == "contiguous":
        live = torch.arange(padded, device=device) < m
        case["m_indices"] = torch.where(live, group[:-1, None], -1).flatten()
    elif layout == "masked":
        case["masked_m"] = torch.full_like(group[:-1], m)
    elif layout == "offsets":
        case["offsets"] = group * m
    return case


def mm_case(
    *,
    m: int = 16,
    n: int = 256,
    k: int = 256,
    prepared: bool = True,
    dtype: torch.dtype = FP8,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> dict[str, Any]:
    """Keyword arguments for mm_fp8."""
    draw = Draw(device, seed)
    a, b = (weights.round_to(32 * draw.normal(rows, k), dtype) for rows in (m, n))
    return {
        "a": a,
        "b": weights.prepare_low_latency_gemm_weights(b) if prepared else b,
        "alpha": torch.tensor([k**-0.5 / 32**2], device=device),
    }


def _weights(draw: Draw, mode: Mode, experts: int, rows: int, columns: int, split: bool = False) -> Weights:
    """Made a few experts at a time, so that a model's layer needs little more than its own memory."""
    step = max(1, _CHUNK_ELEMENTS // (rows * columns))
    for start in range(0, experts, step):
        values = draw.normal(min(step, experts - start), rows, columns) * columns**-0.5
        if split:  # the halves differ in size, so that a scale from the wrong one shows
            gate, up = values.chunk(2, dim=1)
            some = Weights.join(_quantized(gate * 1.5, mode), _quantized(up / 1.5, mode))
        else:
            some = _quantized(values, mode)
        if not start:
            whole = some._map(lambda part: part.new_zeros(experts, *part.shape[1:]))
        for tensor, part in zip(whole._parts, some._parts, strict=True):
            if part is not None:
                tensor[start : start + step] = part
    return whole


def _quantized(values: Tensor, mode: Mode) -> Weights:
    if mode.scales == "tensor":
        q, scale = weights.quantize(values.flatten(1), QUANTIZED[mode.weights])
        return Weights(q.view(*values.shape[:2], -1), scale.flatten())
    if mode.weights == "uint4":
        values = values.bfloat16()  # its scales take this dtype, as in checkpoints
    block = mode.scales if isinstance(mode.scales, tuple) else None
    return Weights.quantize(values, mode.weights, block, mode.zero_point)
