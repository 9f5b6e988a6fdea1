"""Refuses tensors that have no memory to point a kernel at. A null address would read as an absent tensor."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# A tensor whose storage was freed has its offset for an address. Few others lie this low, and none on a
# GPU, so a call that is otherwise known to be sound looks closer only at these.
SUSPECT_BELOW = 2**32


def address(name: str, tensor: Tensor) -> int:
    at = tensor.data_ptr()
    if at < SUSPECT_BELOW:
        require(name, tensor)
    return at


def require_all(arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            require(name, value)


def require(name: str, tensor: Tensor) -> None:
    if tensor.is_neg():
        raise ValueError(f"{name} must hold its own values, got a negated view. Pass {name}.resolve_neg().")
    if not tensor.numel():
        return
    try:
        if tensor.untyped_storage().data_ptr():
            return
        wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    except RuntimeError:
        wraps = True
    if hasattr(tensor, "to_local"):
        cause = f"a {type(tensor).__name__}. Pass this rank's part, {name}.to_local()"
    elif wraps:
        cause = (
            f"a {type(tensor).__name__} that wraps others, as a subclass or vmap does. Pass a plain tensor"
        )
    elif tensor.is_meta:
        cause = "a tensor on the meta device. Load it first"
    else:
        cause = "a tensor whose storage was freed. If it was offloaded, bring it back first"
    raise ValueError(f"{name} must have memory of its own, got {cause}.")
