"""Tells when torch has to see a call. A plain eager call goes around its dispatcher."""

import sys
from typing import Any

import torch
from torch._C import DispatchKey, _dispatch_tls_is_dispatch_key_included, _len_torch_dispatch_stack
from torch._subclasses import FakeTensor


def is_watched() -> bool:
    """Whether a tracer or a dispatch mode is active, and would miss a kernel that is launched directly."""
    return (
        _len_torch_dispatch_stack() > 0
        or _dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
        or torch.jit.is_tracing()
    )


def needs_operator(*values: object) -> bool:
    """Whether a call with these arguments has to be a torch operator. torch.compile is asked apart."""
    return is_watched() or any(_is_pending(value) or isinstance(value, FakeTensor) for value in values)


def _is_pending(value: object) -> bool:
    """Whether it is the result of a collective that may still be running."""
    module = sys.modules.get("torch.distributed._functional_collectives")  # without it there are none
    return module is not None and isinstance(value, module.AsyncCollectiveTensor)


def waited(value: Any) -> Any:
    """A collective's result once it has arrived, and anything else as it is."""
    return value.trigger_wait() if _is_pending(value) else value


def refuse_recording(name: str) -> None:
    """For calls that have no operator. Modes that only observe, such as a FLOP counter, may pass."""
    if is_watched():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        if get_proxy_mode() is not None or torch.jit.is_tracing():
            raise RuntimeError(
                f"{name} can't be recorded by make_fx, torch.export or torch.jit.trace. "
                "Call it outside the traced function."
            )
