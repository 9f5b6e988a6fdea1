"""How a stack of matrices is stored. Only this module infers a format, or the kind of a scale."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from itfs.abi import Dtype
from itfs.formats import FORMATS, Format, ScaleShape
from itfs.limits import BLOCK_SIZES, MAX_SIZE
from itfs.ops import checks
from itfs.ops.checks import ceil_div

_TOLD_BY_DTYPE = {dtype: row for row in FORMATS.values() if not row.named for dtype in checks.stored(row)}
_SCALE_CODES = {
    torch.float32: Dtype.FP32,
    torch.bfloat16: Dtype.BF16,
    torch.float16: Dtype.FP16,
    torch.float8_e4m3fn: Dtype.FP8,
    torch.float8_e8m0fnu: Dtype.E8M0,
}


class Parts(NamedTuple):
    """The tensors of a stack, or the names that errors call them by."""

    values: Any
    scale: Any = None
    zero_point: Any = None
    global_scale: Any = None


class Hints(NamedTuple):
    """What the tensors alone don't show."""

    format: str | None = None
    block_shape: Any = None
    interleaved: bool = False
    split_scales: bool = False


class Storage(NamedTuple):
    format: Format
    shape: tuple[int, int, int]  # experts, rows and columns of the matrices that are meant
    block: tuple[int, int] = (0, 0)  # the rows and columns that share a scale; 0 is all of them
    scale_dtype: Dtype = Dtype.NONE
    interleaved: bool = False
    split_scales: bool = False  # only where it changes which scale a row has
    split_global_scale: bool = False

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of one expert's scales."""
        (_, rows, columns), halves = self.shape, 1 + self.split_scales
        return halves * _blocks(rows // halves, self.block[0]), _blocks(columns, self.block[1])


def storage_of(names: Parts, parts: Parts, hints: Hints) -> Storage:
    """Checks a stack's metadata, and raises an error that names the part that is wrong."""
    checks.same_device(dict(zip(names, parts, strict=True)), [names.values])
    row = format_of(names.values, parts.values, hints.format)
    storage = Storage(row, _shape(names.values, parts.values, row))
    storage = storage._replace(interleaved=bool(checks.flag("interleaved", hints.interleaved)))
    split = bool(checks.flag("split_scales", hints.split_scales))
    if (split or storage.interleaved) and storage.shape[1] % 2:
        raise ValueError(
            f"{names.values} must have an even number of rows with interleaved or split_scales, "
            f"got {list(parts.values.shape)}."
        )
    for name, value, allowed in (
        (names.scale, parts.scale, row.has_scales),
        ("block_shape", hints.block_shape, row.has_scales),
        (names.zero_point, parts.zero_point, row.zero_points),
        (names.global_scale, parts.global_scale, row.global_scale),
    ):
        if value is not None and not allowed:
            raise ValueError(f"{name} must be None with {row.name} weights, which have none.")
    if not row.has_scales:
        return storage
    storage = _with_scales(storage, names.scale, parts.scale, hints.block_shape, split)
    if parts.zero_point is not None:
        checks.dtype(names.zero_point, parts.zero_point, [torch.uint8])
        checks.shape(names.zero_point, parts.zero_point, list(parts.scale.shape), why=f" as {names.scale} is")
        checks.dense(names.zero_point, parts.zero_point)
    if parts.global_scale is not None:
        experts = storage.shape[0]
        checks.dtype(names.global_scale, parts.global_scale, [torch.float32])
        checks.shape(names.global_scale, parts.global_scale, [experts], [experts, 1], [experts, 2])
        checks.dense(names.global_scale, parts.global_scale)
        storage = storage._replace(split_global_scale=parts.global_scale.shape[1:] == (2,))
    return storage


def format_named(format: object) -> Format:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format must be {checks.one_of([repr(name) for name in FORMATS])}, got {format!r}.")
    return FORMATS[format]


def format_of(name: str, values: Tensor, format: str | None = None) -> Format:
    if format is not None:
        row = format_named(format)
        checks.dtype(name, values, checks.stored(row), f" for format={format!r}")
        return row
    if values.dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        raise TypeError(
            f"{name} is {checks.one_of([values.dtype])}, which doesn't tell its format. Name that, as in "
            'itfs.Weights(values, scale, format="mxfp4") or format="nvfp4".'
        )
    checks.dtype(name, values, _TOLD_BY_DTYPE)
    return _TOLD_BY_DTYPE[values.dtype]


def checked_block_shape(
    block_shape: Any, rows: Sequence[int], columns: Sequence[int], why: str = ""
) -> tuple[int, int]:
    pair = isinstance(block_shape, tuple | list) and len(block_shape) == 2
    pair = pair and all(isinstance(size, Real) for size in block_shape)
    if not pair or block_shape[0] not in rows or block_shape[1] not in columns:
        raise ValueError(
            f"block_shape must be (rows, columns) with rows {checks.one_of(rows)} and columns "
            f"{checks.one_of(columns)}{why}, got {list(block_shape) if pair else block_shape!r}."
        )
    return int(block_shape[0]), int(block_shape[1])


def block_of(row: Format, columns: int, block_shape: Any) -> tuple[int, int]:
    """The block that `block_shape` names, if the format has it. A group of a whole row is (1, 0)."""
    if row.takes(ScaleShape.BLOCK):
        return checked_block_shape(block_shape, BLOCK_SIZES, BLOCK_SIZES)
    whole_row = [columns] * (row.takes(ScaleShape.CHANNEL) and columns not in row.groups)
    block = checked_block_shape(block_shape, [1], [*row.groups, *whole_row], f" for {row.name}")
    if columns % block[1]:
        raise ValueError(f"block_shape must be a group that divides the {columns} columns, got {block}.")
    return (1, 0) if block[1] == columns and row.takes(ScaleShape.CHANNEL) else block


def row_bytes(name: str, values: Tensor) -> tuple[int, int]:
    """The distances between rows and between experts, each 0 if it is as in a dense tensor."""
    if values.is_contiguous():
        return 0, 0
    if values.ndim == 4 and not values[:1, :1].is_contiguous():
        checks.dense(name, values)
    rows = values.flatten(2)
    expert, row = (stride * values.element_size() for stride in checks.output_strides(name, rows))
    return 0 if row == rows[0, 0].nbytes else row, 0 if expert == row * rows.shape[1] else expert


def _shape(name: str, values: Tensor, row: Format) -> tuple[int, int, int]:
    checks.not_shuffled(name, values)
    if row.name == "mxfp4" and values.ndim == 4:
        checks.shape(name, values, [*values.shape[:3], 16], why=", or else [experts, rows, columns / 2]")
        columns = 32 * values.shape[2]
    else:
        checks.rank(name, values, "experts", "rows", "columns")
        columns = values.shape[2] * checks.weights_per_element(row)
    multiple = row.size_multiple
    checks.size(f"The number of {row.name} columns of {name}", columns, multiple, MAX_SIZE, multiple)
    return values.shape[0], values.shape[1], columns


def _with_scales(storage: Storage, name: str, scale: Tensor | None, block_shape: Any, split: bool) -> Storage:
    row, (experts, rows, columns) = storage.format, storage.shape
    if scale is None:
        raise ValueError(f"{name} must be given with {row.name} weights, got None.")
    codes = {dtype: code for dtype, code in _SCALE_CODES.items() if code in row.scale_dtypes}
    if row.scale_dtypes == (Dtype.E8M0,):
        codes[torch.uint8] = Dtype.E8M0
    checks.dtype(name, scale, codes, f" with {row.name} weights")
    if block_shape is None:
        block, split = _block_by_shape(storage, name, list(scale.shape), split)
    else:
        block = block_of(row, columns, block_shape)
    split = split and (not block[0] or rows // 2 % block[0] != 0)
    storage = storage._replace(block=block, split_scales=split, scale_dtype=codes[scale.dtype])
    if block_shape is not None:
        down, across = storage.grid
        shapes = [experts, down, across], [experts, down * across], [experts * down * across]
        if list(scale.shape) not in shapes:
            raise ValueError(
                f"{name} must be {checks.one_of(shapes)} for block_shape={tuple(block_shape)}, "
                f"got {list(scale.shape)}.{_split_advice(storage, list(scale.shape))}"
            )
    if storage.interleaved and split and block[0]:
        raise ValueError("split_scales must be False with interleaved rows whose scales are by blocks.")
    checks.dense(name, scale)
    return storage


def _block_by_shape(storage: Storage, name: str, got: list[int], split: bool) -> tuple[tuple[int, int], bool]:
    """The first kind that fits, and whether it is split. Blocks come before a gate's and an up's tensors."""
    row, (experts, rows, columns) = storage.format, storage.shape
    blocks = storage._replace(block=(128, 128), split_scales=split)
    kinds: list[tuple[str, list[list[int]], tuple[int, int], bool]] = []
    if row.takes(ScaleShape.TENSOR) and not split:
        kinds.append(("by tensor", [[experts], [experts, 1], [experts, 1, 1]], (0, 0), False))
    if row.takes(ScaleShape.CHANNEL):
        kinds.append(("by channel", [[experts, rows], [experts, rows, 1]], (1, 0), False))
    if row.takes(ScaleShape.BLOCK) and not (split and blocks.grid == (2, 1)):
        kinds.append(("by blocks of 128 x 128", [[experts, *blocks.grid]], (128, 128), split))
    if row.takes(ScaleShape.TENSOR) and rows % 2 == 0:
        kinds.append(("for gate and up", [[experts, 2], [experts, 2, 1]], (0, 0), True))
    for group in row.groups:
        if columns % group == 0:
            kinds.append((f"by groups of {group}", [[experts, rows, columns // group]], (1, group), False))
    for _, shapes, block, halves in kinds:
        if got in shapes:
            return block, halves
    advice = f" A group must divide the {columns} columns."
    if row.takes(ScaleShape.BLOCK):
        advice = _split_advice(blocks, got) or " For other blocks or a flattened scale, pass block_shape."
    accepted = checks.one_of([f"{shapes[0]} {kind}" for kind, shapes, _, _ in kinds])
    raise ValueError(f"{name} must be {accepted}, got {got}.{advice}")


def _split_advice(storage: Storage, got: list[int]) -> str:
    if storage.split_scales or got[1:] != list(storage._replace(split_scales=True).grid):
        return ""
    return " If gate and up were quantised apart, pass itfs.Weights(values, scale, split_scales=True)."


def _blocks(size: int, block: int) -> int:
    return ceil_div(size, block) if block else 1
