"""Argument checks that the operations share. Each reads only a tensor's metadata."""

from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from itfs.abi import Dtype
from itfs.formats import Format

ALIGNMENT = 16  # bytes: the kernels load rows as 16-byte vectors
_SMALLEST, _LARGEST = 2.0**-126, 2.0**127  # the kernels take these numbers as float32

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES)
FP8S = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
BYTES = (*FP8S, torch.int8)
INDICES = (torch.int32, torch.int64)

_CODES = {
    torch.bfloat16: Dtype.BF16,
    torch.float16: Dtype.FP16,
    torch.float8_e4m3fn: Dtype.FP8,
    torch.float8_e4m3fnuz: Dtype.FP8FNUZ,
    torch.int8: Dtype.INT8,
    torch.uint8: Dtype.INT8,
    torch.bool: Dtype.INT8,
    torch.float32: Dtype.FP32,
    torch.int32: Dtype.INT32,
    torch.uint32: Dtype.INT32,  # an id that then reads as negative is no expert's either way
    torch.int64: Dtype.INT64,
}


def dtype_code(tensor: Tensor | None) -> Dtype:
    return Dtype.NONE if tensor is None else _CODES[tensor.dtype]


def torch_dtype(code: Dtype) -> torch.dtype:
    return next(dtype for dtype, known in _CODES.items() if known == code)


def stored(row: Format) -> list[torch.dtype]:
    """The dtypes that hold weights of this format, the usual one first."""
    return [getattr(torch, name) for name in row.stored]


def weights_per_element(row: Format) -> int:
    return 8 * stored(row)[0].itemsize // row.bits


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def one_of(choices: Collection[object]) -> str:
    *others, last = (str(choice).removeprefix("torch.") for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last


def is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}.")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a plain strided tensor, got a sparse or nested one.")


def same_device(tensors: Mapping[str, Any], required: Collection[str]) -> torch.device:
    """Checks that all are tensors, or None if they are optional, on the device of the first."""
    first = next(iter(tensors))
    for name, tensor in tensors.items():
        if tensor is None and name not in required:
            continue
        is_tensor(name, tensor)
        if tensor.device != tensors[first].device:
            raise ValueError(f"{name} must be on {tensors[first].device} as {first} is, got {tensor.device}.")
    return tensors[first].device


def dtype(name: str, tensor: Tensor, accepted: Collection[torch.dtype], why: str = "") -> None:
    if tensor.dtype not in accepted:
        raise TypeError(f"{name} must be {one_of(accepted)}{why}, got {one_of([tensor.dtype])}.")


def rank(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], got {list(tensor.shape)}.")


def shape(name: str, tensor: Tensor, *accepted: list[int], why: str = "") -> None:
    if list(tensor.shape) not in accepted:
        raise ValueError(f"{name} must be {one_of(accepted)}{why}, got {list(tensor.shape)}.")


def at_least(name: str, tensor: Tensor, count: int) -> None:
    if tensor.numel() < count:
        raise ValueError(f"{name} must have at least {count} elements, got {list(tensor.shape)}.")


def size(what: str, value: int, low: int, high: int, multiple: int = 1) -> None:
    if not isinstance(value, int | torch.SymInt) or isinstance(value, bool):
        raise TypeError(f"{what} must be an int, got {type(value).__name__}.")
    if not low <= value <= high or value % multiple:
        kind = f"a multiple of {multiple} " if multiple > 1 else ""
        raise ValueError(f"{what} must be {kind}from {low} to {high}, got {value}.")


def flag(name: str, value: object) -> int:
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return int(value)


def finite(name: str, value: object) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python number, got {value!r}.")
    if not -_LARGEST <= float(value) <= _LARGEST:
        raise ValueError(f"{name} must be finite in float32, got {value!r}.")
    return float(value)


def positive(name: str, value: object) -> float:
    if (number := finite(name, value)) < _SMALLEST:
        raise ValueError(f"{name} must be positive, got {value!r}.")
    return number


def dense(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous, got shape {list(tensor.shape)} with strides "
            f"{list(tensor.stride())}. Pass {name}.contiguous()."
        )


def row_strides(name: str, tensor: Tensor, *, aligned: bool = True) -> list[int]:
    """The strides of all axes but the last, which must be dense.

    torch leaves the stride of an axis of one element arbitrary, so that is given its dense value.
    """
    if tensor.numel() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
        raise ValueError(
            f"{name} must have a last stride of 1, got strides {list(tensor.stride())}. "
            f"Pass {name}.contiguous()."
        )
    strides, extent = [], tensor.shape[-1]
    for axis in reversed(range(tensor.ndim - 1)):
        strides.append(tensor.stride(axis) if tensor.shape[axis] > 1 and tensor.numel() else extent)
        extent = strides[-1] * tensor.shape[axis]
    if aligned and any(stride * tensor.element_size() % ALIGNMENT for stride in strides):
        raise ValueError(
            f"{name} must have rows that are {ALIGNMENT}-byte aligned, got strides "
            f"{list(tensor.stride())} of {tensor.element_size()}-byte elements. Pass {name}.contiguous()."
        )
    return strides[::-1]


def output_strides(name: str, tensor: Tensor) -> list[int]:
    """As `row_strides`, for a tensor that is written: no two elements may share an address."""
    extent = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and tensor.numel():
            if stride < extent:
                raise ValueError(
                    f"{name} must not overlap itself, got shape {list(tensor.shape)} with strides "
                    f"{list(tensor.stride())}."
                )
            extent = stride * length
    return row_strides(name, tensor)


def span_bytes(tensor: Tensor) -> int:
    """The distance from a tensor's first byte to the end of its last element."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def spans_overlap(first: Tensor, second: Tensor) -> bool:
    shift = second.data_ptr() - first.data_ptr()
    return max(shift, 0) < min(shift + span_bytes(second), span_bytes(first))


def in_place_or_apart(x: Tensor, output: Tensor) -> None:
    """A row of the output may not lie on a later or earlier row of the input."""
    if x.shape[:-1].numel() == 1 or not spans_overlap(x, output):
        return
    if x.ndim > 2:
        if (x.data_ptr(), x.stride(), x.element_size()) != (output.data_ptr(), output.stride(), 2):
            raise ValueError("output must be hidden_states itself, or lie apart from it.")
        return
    x_pitch, pitch = (tensor.stride(0) * tensor.element_size() for tensor in (x, output))
    shift = output.data_ptr() - x.data_ptr()
    if x_pitch != pitch or (shift and not x[0].nbytes <= shift % pitch <= pitch - output[0].nbytes):
        raise ValueError(
            "output lies among the rows of hidden_states, so it must have the same row stride, and be "
            "either those rows themselves or the columns between them."
        )


def aligned(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and (offset := tensor.data_ptr() % ALIGNMENT):
            raise ValueError(
                f"{name} must start at a {ALIGNMENT}-byte aligned address, got one {offset} bytes past. "
                f"Pass {name}.clone()."
            )


def not_shuffled(name: str, weights: Tensor) -> None:
    if getattr(weights, "is_shuffled", False):
        raise ValueError(
            f"{name} must be row-major, got weights that AITER has shuffled (is_shuffled is set). "
            f"Convert them once with itfs.from_aiter({name})."
        )
