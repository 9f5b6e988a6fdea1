"""Conversions that are made once, when weights are loaded. They are plain torch, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from itfs.formats import FORMATS, Format
from itfs.limits import BLOCK_SIZES
from itfs.ops import checks
from itfs.ops.checks import ceil_div
from itfs.ops.storage import checked_block_shape

# What `quantize` takes for each format that it makes: its dtype, or its name if that is packed.
QUANTIZED: dict[str, torch.dtype | str] = {
    name: name if row.is_packed else checks.stored(row)[0]
    for name, row in FORMATS.items()
    if row.has_scales and not row.named
}
_ROWS = {dtype: FORMATS[name] for name, dtype in QUANTIZED.items()}
_HEIGHTS = (1, *BLOCK_SIZES)  # one row, for activations
_CHUNK_ELEMENTS = 2**24  # bounds the float32 temporaries, whatever the number of experts


@torch.no_grad()
def quantize(
    w: Tensor, dtype: torch.dtype | str, block_shape: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Quantises [..., rows, columns] symmetrically, and returns (q, scale) with w close to q * scale.

    The float32 scale is [..., rows, 1], or has one entry for each block. `dtype` is float8_e4m3fn,
    float8_e4m3fnuz, int8 or "int4", which packs eight columns into each int32.
    """
    checks.is_tensor("w", w)
    checks.dtype("w", w, (*checks.FLOATS, torch.float64))
    checks.not_shuffled("w", w)
    if not isinstance(dtype, torch.dtype | str) or dtype not in _ROWS:
        dtypes = checks.one_of([known for known in _ROWS if isinstance(known, torch.dtype)])
        names = checks.one_of([f'"{known}"' for known in _ROWS if isinstance(known, str)])
        raise ValueError(f"dtype must be torch.{dtypes}, or {names}, got {dtype!r}.")
    if w.ndim < 2 or not w.shape[-1]:
        raise ValueError(f"w must be [..., rows, columns] with at least one column, got {list(w.shape)}.")
    *leading, rows, columns = w.shape
    row = _ROWS[dtype]
    if columns % (packing := checks.weights_per_element(row)):
        raise ValueError(f"w must have a multiple of {packing} columns for {row.name}, got {list(w.shape)}.")
    block = (1, columns) if block_shape is None else checked_block_shape(block_shape, _HEIGHTS, BLOCK_SIZES)

    matrices = w.unsqueeze(0).flatten(0, -3)
    stored, width = checks.stored(row)[0], columns // packing
    q = w.new_empty(len(matrices), rows, width, dtype=stored)
    grid = (ceil_div(rows, block[0]), ceil_div(columns, block[1]))
    scale = w.new_empty(len(matrices), *grid, dtype=torch.float32)
    step = max(1, _CHUNK_ELEMENTS // max(1, rows * columns))
    for start in range(0, len(matrices), step):
        part = slice(start, start + step)
        values = matrices[part].float()
        fitted = _block_maxima(values, block) / _largest(row)
        scale[part] = torch.where(fitted == 0, 1.0, fitted)
        q[part] = round_to(values / spread(scale[part], block, rows, columns), dtype)
    return q.view(*leading, rows, width), scale.view(*leading, *grid)


def round_to(values: Tensor, dtype: torch.dtype | str) -> Tensor:
    """Rounds to the nearest value of a quantised type, ties to even, saturating."""
    row = _ROWS[dtype]
    values = values.clamp(-_largest(row), _largest(row))
    if row.is_packed:
        return pack_int4(values)
    stored = checks.stored(row)[0]
    return (values if stored.is_floating_point else values.round()).to(stored)


def spread(scale: Tensor, block: Sequence[int], rows: int, columns: int) -> Tensor:
    """Repeats each block's scale, so that the result broadcasts against [..., rows, columns]."""
    if scale.shape[-2] not in (1, rows):
        scale = scale.repeat_interleave(block[0], dim=-2)[..., :rows, :]
    if scale.shape[-1] != 1:
        scale = scale.repeat_interleave(block[1], dim=-1)[..., :columns]
    return scale


def pack_int4(values: Tensor) -> Tensor:
    nibbles = values.round().to(torch.int8).contiguous() & 0xF
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.int32)


def unpack_int4(words: Tensor) -> Tensor:
    pairs = words.contiguous().view(torch.int8)
    return torch.stack((pairs << 4 >> 4, pairs >> 4), dim=-1).flatten(-2)


@torch.no_grad()
def prepare_low_latency_gemm_weights(w: Tensor, permutation_indices_cache: object = None) -> Tensor:
    """Rearranges FP8 [N, K] into FlashInfer's low-latency layout, [K / 128, N, 128], for mm_fp8.

    `permutation_indices_cache` is there for FlashInfer's callers; no indices are needed here.
    """
    checks.is_tensor("w", w)
    checks.dtype("w", w, checks.FP8S)
    checks.rank("w", w, "n", "k")
    checks.not_shuffled("w", w)
    n, k = w.shape
    if n % 32 or k % 128:
        raise ValueError(f"w must be [a multiple of 32, a multiple of 128], got {[n, k]}.")
    tiles = w.view(torch.uint8).reshape(n // 32, 8, 4, k // 128, 128).permute(3, 0, 2, 1, 4)
    return tiles.contiguous().view(k // 128, n, 128).view(w.dtype)


def _largest(row: Format) -> float:
    assert row.largest is not None, "a format with scales states it"
    return float(row.largest)


def _block_maxima(values: Tensor, block: Sequence[int]) -> Tensor:
    rows, columns = values.shape[-2:]
    padded = torch.nn.functional.pad(values.abs(), (0, -columns % block[1], 0, -rows % block[0]))
    grid = (ceil_div(rows, block[0]), block[0], ceil_div(columns, block[1]), block[1])
    return padded.reshape(len(values), *grid).amax(dim=(2, 4))
