"""Each format's bytes from real numbers, and back. Plain torch, on any device."""

from collections.abc import Callable

import torch
from torch import Tensor

from itfs.abi import Dtype
from itfs.formats import Format
from itfs.ops import checks, weights
from itfs.ops.storage import Parts, Storage

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bit 3 is the sign
_FP8 = torch.float8_e4m3fn
_LARGEST_FP8 = torch.finfo(_FP8).max
_E8M0_BIAS = 127
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """Bytes that hold column 2i in their low half, and column 2i + 1 in their high one."""
    nibbles = nibbles.to(torch.uint8)
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()


def unpack_nibbles(packed: Tensor) -> Tensor:
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack((pairs & 0xF, pairs >> 4), dim=-1).flatten(-2)


def unpack_awq(words: Tensor) -> Tensor:
    """AWQ's [..., K, N / 8] words as nibbles [..., N, K]."""
    return unpack_nibbles(words).unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2).mT


def to_e2m1(values: Tensor) -> Tensor:
    """Rounds to the nearest FP4 number, ties to even, saturating, and packs them."""
    size = values.abs().clamp(max=E2M1[-1])
    # The codes count halves up to 2, ones up to 4, and twos from there.
    codes = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4)).round()
    return pack_nibbles(codes.nan_to_num() + 8 * values.signbit())


def to_e8m0(least: Tensor) -> Tensor:
    """The smallest power of two that is no less than `least`."""
    fraction, exponent = least.frexp()
    exponent = (exponent - (fraction == 0.5).int()).clamp(-_E8M0_BIAS, _E8M0_BIAS)
    return torch.where(least.isfinite(), exponent + _E8M0_BIAS, 0xFF).to(torch.uint8)


def decoded(storage: Storage, parts: Parts, expert: int, dtype: torch.dtype) -> Tensor:
    """One expert's matrix, in float32 or float64."""
    row, (experts, rows, columns) = storage.format, storage.shape
    numbers = _NUMBERS[row.name](parts.values[expert].flatten(1)).to(dtype)
    if not row.has_scales:
        return numbers

    def for_each_weight(tensor: Tensor) -> Tensor:
        grid = tensor.view(experts, *storage.grid)[expert]
        if tensor is parts.scale and storage.scale_dtype == Dtype.E8M0:
            grid = grid.view(torch.float8_e8m0fnu)
        by_row = grid.to(dtype)[_scale_rows(storage, grid.device)]
        return weights.spread(by_row, storage.block, rows, columns)

    if row.zero_points:
        numbers = numbers - (8 if parts.zero_point is None else for_each_weight(parts.zero_point))
    numbers = numbers * for_each_weight(parts.scale)
    if parts.global_scale is not None:
        gate_and_up = parts.global_scale[expert].to(dtype).expand(2)
        numbers *= gate_and_up[_halves(storage, numbers.device), None]
    return numbers


def encoded(w: Tensor, row: Format, block: tuple[int, int], zero_point: bool) -> Parts:
    """Quantises [experts, rows, columns]. `block` is (1, 0) for a scale by channel."""
    if not row.has_scales:
        return Parts(w.to(checks.stored(row)[0]))
    if not row.named:
        return Parts(*weights.quantize(w, weights.QUANTIZED[row.name], block if block[1] else None))
    groups = w.float().unflatten(2, (-1, block[1] or w.shape[2]))
    if row.name == "uint4":
        return _uint4(groups, torch.float32 if w.dtype == torch.float64 else w.dtype, zero_point)
    return {"mxfp4": _mxfp4, "mxfp8": _mxfp8, "nvfp4": _nvfp4}[row.name](groups)


def _mxfp4(groups: Tensor) -> Parts:
    scale = to_e8m0(groups.abs().amax(3) / E2M1[-1])
    return Parts(to_e2m1(_divided(groups, scale.view(torch.float8_e8m0fnu).float())), scale)


def _mxfp8(groups: Tensor) -> Parts:
    scale = to_e8m0(groups.abs().amax(3) / _LARGEST_FP8)
    return Parts(weights.round_to(_divided(groups, scale.view(torch.float8_e8m0fnu).float()), _FP8), scale)


def _nvfp4(groups: Tensor) -> Parts:
    wanted = groups.abs().amax(3) / E2M1[-1]
    overall = wanted.amax((1, 2), keepdim=True) / _LARGEST_FP8
    overall = torch.where(overall == 0, 1.0, overall)
    scale = weights.round_to(wanted / overall, _FP8)
    return Parts(to_e2m1(_divided(groups, scale.float() * overall)), scale, None, overall.flatten())


def _uint4(groups: Tensor, dtype: torch.dtype, zero_point: bool) -> Parts:
    low, high = groups.amin(3).clamp(max=0), groups.amax(3).clamp(min=0)
    scale = ((high - low) / 15 if zero_point else torch.maximum(high, -low) / 7).to(dtype)
    zero = (-low / scale.float()).nan_to_num().round().clamp(0, 15) if zero_point else torch.full_like(low, 8)
    steps = _divided(groups, scale.float()).round() + zero.repeat_interleave(groups.shape[3], dim=2)
    words = pack_nibbles(steps.nan_to_num().clamp(0, 15)).view(torch.int32)
    return Parts(words, scale, zero.to(torch.uint8) if zero_point else None)


def _divided(groups: Tensor, scale: Tensor) -> Tensor:
    return (groups / torch.where(scale == 0, 1.0, scale)[..., None]).flatten(2)


def _from_e2m1(packed: Tensor) -> Tensor:
    table = torch.tensor([*E2M1, *(-size for size in E2M1)], device=packed.device)
    return table[unpack_nibbles(packed.view(torch.uint8)).int()]


def _halves(storage: Storage, device: torch.device) -> Tensor:
    """0 for each of the gate's rows, and 1 for each of up's."""
    rows = torch.arange(storage.shape[1], device=device)
    return rows % 2 if storage.interleaved else 2 * rows // len(rows)


def _scale_rows(storage: Storage, device: torch.device) -> Tensor:
    rows, height = torch.arange(storage.shape[1], device=device), storage.block[0] or storage.shape[1]
    if not storage.split_scales:
        return rows // height
    return _halves(storage, device) * (storage.grid[0] // 2) + rows % (len(rows) // 2) // height


_NUMBERS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("bf16", "fp16", "fp8", "fp8fnuz", "int8", "mxfp8"), lambda values: values),
    "int4": weights.unpack_int4,
    "uint4": unpack_nibbles,
    "mxfp4": _from_e2m1,
    "nvfp4": _from_e2m1,
}
