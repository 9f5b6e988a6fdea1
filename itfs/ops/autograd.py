"""The kernels have no backward pass. A result says so, instead of silently dropping gradients."""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("itfs", "FRAGMENT")
_library.define("depend_on(Tensor[] inputs, str name) -> Tensor")
_library.define("no_backward(Tensor grad, SymInt[] size, ScalarType dtype, str name) -> Tensor")


def forbid_backward(result: Tensor, name: str, *inputs: object) -> Tensor:
    """Returns `result`, with its values unchanged, joined to the graph of each input that has one."""
    tracked = [tensor for tensor in inputs if isinstance(tensor, Tensor) and tensor.requires_grad]
    if tracked and torch.is_grad_enabled():
        result.add_(torch.ops.itfs.depend_on(tracked, name))
    return result


def _depend_on(inputs: list[Tensor], name: str) -> Tensor:
    return inputs[0].new_full((), -0.0, dtype=torch.float32)  # adding +0 would change a -0


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    tensors, ctx.operation = inputs
    ctx.likes = [(tensor.shape, tensor.dtype) for tensor in tensors]


def _backward(ctx: Any, grad: Tensor) -> tuple[list[Tensor], None]:
    # torch.compile traces this during the forward pass, so the error has to wait inside an operator.
    return [torch.ops.itfs.no_backward(grad, size, dtype, ctx.operation) for size, dtype in ctx.likes], None


def _no_backward(grad: Tensor, size: list[int], dtype: torch.dtype, name: str) -> Tensor:
    raise NotImplementedError(
        f"itfs.{name} is for inference and has no backward pass. "
        "Detach its inputs, or train with another implementation."
    )


_library.impl("depend_on", _depend_on, "CompositeExplicitAutograd")
_library.impl("no_backward", _no_backward, "CompositeExplicitAutograd")
torch.library.register_fake("itfs::depend_on", _depend_on, lib=_library)
torch.library.register_fake(
    "itfs::no_backward", lambda grad, size, dtype, name: grad.new_empty(size, dtype=dtype), lib=_library
)
torch.library.register_autograd("itfs::depend_on", _backward, setup_context=_remember, lib=_library)
