"""The same values in other memory layouts."""

import ctypes
import mmap

import torch
from torch import Tensor


def padded(tensor: Tensor, extra_bytes: int = 48) -> Tensor:
    """A view with longer strides, amid 0xFF bytes: NaN in most float types, and -1 as an integer."""
    *leading, width = tensor.shape
    extra = extra_bytes // tensor.element_size()
    view = dirty([*(length + 1 for length in leading), width + 2 * extra], tensor.dtype, tensor.device)
    view = view[(*(slice(length) for length in leading), slice(extra, extra + width))]
    return view.copy_(tensor)


def padding_is_intact(view: Tensor) -> bool:
    """For a view from `padded` of a 16-bit tensor, which this overwrites."""
    view.view(torch.int16).fill_(-1)
    everything = torch.empty(0, dtype=torch.int8, device=view.device).set_(view.untyped_storage())
    return bool((everything == -1).all())


def column_major(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT


def misaligned(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def guarded(tensor: Tensor) -> Tensor:
    """A copy on the CPU that ends where any access faults."""
    if not tensor.numel():
        return tensor.clone()
    guard_bytes, pages = 1 << 20, -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, pages + guard_bytes)
    copy = torch.frombuffer(memory, dtype=tensor.dtype, offset=pages - tensor.nbytes, count=tensor.numel())
    end = ctypes.c_void_p(copy.data_ptr() + copy.nbytes)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(guard_bytes), 0) == 0
    return copy.as_strided(tensor.shape, torch.empty_like(tensor).stride()).copy_(tensor)


def dirty(shape: list[int] | torch.Size, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    tensor.view(torch.uint8).fill_(0xFF)
    return tensor
