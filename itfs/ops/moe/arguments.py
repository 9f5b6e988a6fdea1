"""A layer's arguments by name. Flat ones hold each tensor of a `Weights` under its name in the C ABI."""

from collections.abc import Mapping
from typing import Any

from itfs.ops.storage import Hints, Parts, Storage, storage_of
from itfs.ops.weight_stack import Weights

Arguments = Mapping[str, Any]

# The arguments that are not tensors.
OPTIONS = (
    *("a16", "activation", "block_shape", "batch_invariant"),
    *("w1_hints", "w2_hints", "routed_scale", "weight_on_input", "expected_rows"),
)
STACKS = {n: Parts(f"w{n}", f"fc{n}_scale", f"fc{n}_zero_point", f"fc{n}_global_scale") for n in (1, 2)}


def flattened(arguments: Arguments) -> dict[str, Any]:
    """Takes each `Weights` apart. Arguments that are flat already stay as they are."""
    flat = dict(arguments)
    for names in STACKS.values():
        if isinstance(flat.get(names.values), Weights):
            parts, flat[f"{names.values}_hints"] = taken_apart(
                names, flat[names.values], flat.get(names.scale)
            )
            flat.update(zip(names, parts, strict=True))
    if flat.get("w1_hints") and flat.get("w2_hints") and flat.get("block_shape") is not None:
        raise ValueError("block_shape must be None when w1 and w2 are Weights, which have their own.")
    return flat


def taken_apart(names: Parts, w: Any, scale: Any) -> tuple[Parts, Hints | None]:
    if not isinstance(w, Weights):
        return Parts(w, scale), None
    if scale is not None:
        raise ValueError(f"{names.scale} must be None when {names.values} is a Weights, which has its own.")
    return w._parts, w._hints


def stack_of(flat: Arguments, layer: int) -> tuple[Storage, Parts]:
    """w1 or w2, checked."""
    names = STACKS[layer]
    parts = Parts(*(flat.get(name) for name in names))
    hints = flat.get(f"w{layer}_hints") or Hints(block_shape=flat.get("block_shape"))
    return storage_of(names, parts, hints), parts
