"""Gaussian matrices in each stored form, and what they mean in float64."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.cells import GROUPED_MODES

_SLAB_ELEMENTS = 1 << 27  # bounds the temporaries while weights are made
_E2M1_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E8M0_BIAS = 127


@dataclass(frozen=True)
class Operand:
    """A stack of matrices, with one scale for each `block` of rows and columns."""

    values: Tensor
    scale: Tensor | None = None  # bytes are E8M0
    block: tuple[int, int] = (1, 1)
    format: str | None = None  # as itfs.Weights names it, where the dtype doesn't tell
    global_scale: Tensor | None = None
    bias: Tensor | None = None

    @property
    def matrix_bytes(self) -> int:
        return sum(part[0].nbytes for part in (self.values, self.scale, self.bias) if part is not None)

    def exact(self, index: int) -> Tensor:
        values = self._decoded(self.values[index])
        if self.scale is None:
            return values
        scale = self.scale[index].double()
        if self.scale.dtype == torch.uint8:
            scale = (scale - _E8M0_BIAS).exp2()
        if self.global_scale is not None:
            scale = scale * self.global_scale[index]
        rows, columns = values.shape
        scale = scale.repeat_interleave(self.block[0], 0)[:rows]
        return values * scale.repeat_interleave(self.block[1], 1)[:, :columns]

    def times(self, x: Tensor, index: int) -> Tensor:
        return x @ self.exact(index).T + (0 if self.bias is None else self.bias[index].double())

    def _decoded(self, stored: Tensor) -> Tensor:
        if stored.dtype not in (torch.uint8, torch.int32):
            return stored.double()
        pairs = stored.view(torch.uint8)
        codes = torch.stack((pairs & 15, pairs >> 4), -1).flatten(1).int()
        if self.format in ("mxfp4", "nvfp4"):
            meanings = [*_E2M1_SIZES, *(-size for size in _E2M1_SIZES)]
        else:
            meanings = [*range(-8, 8)] if self.format == "uint4" else [*range(8), *range(-8, 0)]
        return torch.tensor(meanings, dtype=torch.float64, device=stored.device)[codes]


def gaussian(
    kind: str, shape: tuple[int, int, int], block: tuple[int, int], deviation: float, device: torch.device
) -> Operand:
    """Draws the stored values and their scales directly, which is much cheaper than quantising."""
    count, rows, columns = shape
    if kind == "bf16":
        return Operand(torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=deviation))
    dtype = {"int8": torch.int8, "int4": torch.int32}.get(kind) or _fp8_of(device)
    largest = {"int8": 127.0, "int4": 7.0}.get(kind) or torch.finfo(dtype).max
    spread = largest / 4  # as in a real row, whose largest element is about four deviations
    values = torch.empty(count, rows, columns // 8 if kind == "int4" else columns, dtype=dtype, device=device)
    for slab, draw in _draws(values, columns, spread, largest):
        if kind != "fp8":
            draw.round_()
        slab.copy_(_packed(draw.to(torch.int8) & 15).view(dtype) if kind == "int4" else draw)
    scale = torch.empty(count, math.ceil(rows / block[0]), math.ceil(columns / block[1]), device=device)
    return Operand(values, scale.uniform_(0.75, 1.25) * (deviation / spread), block)


def grouped_gaussian(
    mode: str, shape: tuple[int, int, int], deviation: float, device: torch.device
) -> Operand:
    """Likewise, with a scale for each group of a row's columns, in the dtypes that checkpoints have."""
    (format, group), (count, rows, columns) = GROUPED_MODES[mode], shape
    largest = {"mxfp8": 448.0, "uint4": 7.0}.get(format, _E2M1_SIZES[-1])
    spread = largest / 2.5  # the largest element of a real group is about that many deviations
    dtype = {"mxfp8": torch.float8_e4m3fn, "uint4": torch.int32}.get(format, torch.uint8)
    row_bytes = columns if format == "mxfp8" else columns // 2
    values = torch.empty(count, rows, row_bytes, dtype=torch.uint8, device=device).view(dtype)
    for slab, draw in _draws(values, columns, spread, largest):
        if format != "mxfp8":
            draw = _packed(draw.round_().add_(8) if format == "uint4" else _e2m1_codes(draw)).view(dtype)
        slab.copy_(draw)

    operand, typical = Operand(values, None, (1, group), format), deviation / spread
    factors = torch.empty(count, rows, columns // group, device=device).uniform_(0.6, 1.4)
    if format == "uint4":
        return replace(operand, scale=(factors * typical).bfloat16())
    if format == "nvfp4":
        global_scale = torch.empty(count, device=device).uniform_(0.75, 1.25) * (typical / 256)
        return replace(operand, scale=(factors * 256).to(torch.float8_e4m3fn), global_scale=global_scale)
    return replace(operand, scale=((factors * typical).log2().round() + _E8M0_BIAS).to(torch.uint8))


def _draws(values: Tensor, columns: int, spread: float, largest: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Each slab of `values`, with clipped Gaussian numbers for it."""
    rows = values.shape[1]
    for slab in values.split(max(1, _SLAB_ELEMENTS // (rows * columns))):
        draw = torch.empty(len(slab), rows, columns, dtype=torch.bfloat16, device=values.device)
        yield slab, draw.normal_(std=spread).clamp_(-largest, largest)


def _e2m1_codes(numbers: Tensor) -> Tensor:
    size = numbers.abs()
    return (
        (2 * size.clamp(max=2)).round_() + (size > 2.5) + (size > 3.5) + (size > 5) + (numbers < 0).byte() * 8
    )


def _packed(codes: Tensor) -> Tensor:
    """Two codes a byte, the first in the low nibble."""
    nibbles = codes.to(torch.uint8)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _fp8_of(device: torch.device) -> torch.dtype:
    is_amd = device.type == "cuda" and torch.version.hip is not None
    is_gfx942 = is_amd and "gfx942" in torch.cuda.get_device_properties(device).gcnArchName
    return torch.float8_e4m3fnuz if is_gfx942 else torch.float8_e4m3fn
