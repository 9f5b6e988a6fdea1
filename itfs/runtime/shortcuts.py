"""Quick ways to do what every call does. They are torch's private ones, so each has a public stand-by."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from itfs.runtime.tracing import is_watched


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """A function that gives a new dense tensor, as torch.empty does but without the dispatcher."""
    public = partial(torch.empty, tuple(shape), dtype=dtype, device=device)
    empty_strided = _private(f"_dynamo.guards._empty_strided_{device.type}")
    if empty_strided is None or 0 in shape:
        return public
    strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    quick = partial(empty_strided, tuple(shape), strides, dtype)
    return _on_device(device, quick, public)


def lender(size: int, device: torch.device) -> tuple[Callable[[int], int], Callable[[int], object]]:
    """Functions that take `size` bytes from torch's allocator for a stream, and give that address back.

    On a GPU they make no tensor, which is a third of an allocation's time.
    """
    if device.type == "cpu":
        allocate, lent = allocator((size,), torch.uint8, device), {}

        def take_tensor(stream: int) -> int:
            tensor = allocate()
            lent[tensor.data_ptr()] = tensor
            return tensor.data_ptr()

        return take_tensor, lent.pop
    public = partial(torch.cuda.caching_allocator_alloc, size, device)
    take, give = (_private(f"_cuda_cudaCachingAllocator_raw_{verb}") for verb in ("alloc", "delete"))
    if take is None or give is None:
        return public, torch.cuda.caching_allocator_delete
    return _on_device(device, partial(take, size), public), give


def stream_getter(device: torch.device) -> Callable[[], int]:
    """A function that gives the address of the device's current stream."""
    if device.type == "cpu":
        return lambda: 0
    raw_stream = _private("_cuda_getCurrentRawStream")
    if raw_stream is None or device.index is None:
        return lambda: torch.cuda.current_stream(device).cuda_stream
    return partial(raw_stream, device.index)


def matcher(*tensors: Tensor) -> Callable[..., bool]:
    """A function that says whether its arguments are like these in all but their addresses and values.

    Torch's says no whenever it is given one tensor twice. Both say no while a tracer is active, except that
    torch's overlooks make_fx.
    """
    guards = _private("_dynamo.guards.TensorGuards")
    if guards is not None:
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    expected = [_outline(tensor) for tensor in tensors]
    return lambda *others: not is_watched() and [_outline(tensor) for tensor in others] == expected


def _on_device(
    device: torch.device, quick: Callable[..., Any], public: Callable[..., Any]
) -> Callable[..., Any]:
    """The quick way can't be told a device: it uses the current one."""
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return quick
    current, index = _private("_cuda_getDevice") or torch.cuda.current_device, device.index
    return lambda *arguments: quick(*arguments) if current() == index else public(*arguments)


def _outline(tensor: object) -> object:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    kind = type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_neg()
    return kind, tensor.shape, tensor.stride()


def _private(path: str) -> Any:
    found: Any = torch._C
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


# Raises the versions of tensors that a kernel writes, so that autograd notices if it had saved one.
mark_written: Callable[[Sequence[Tensor]], None]
mark_written = _private("_increment_version") or torch.autograd.graph.increment_version
