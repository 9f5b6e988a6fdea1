"""A layer's arguments by name. Flat ones hold each tensor of a `Weights` under its name in the C ABI."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from itfs.ops.router.module import Router
from itfs.ops.storage import Hints, Parts, Storage, storage_of
from itfs.ops.weight_stack import Weights

Arguments = Mapping[str, Any]

# The arguments that are not tensors.
OPTIONS = (
    *("a16", "activation", "block_shape", "batch_invariant"),
    *("w1_hints", "w2_hints", "routed_scale", "weight_on_input", "expected_rows"),
    *("router", "shared_w1_hints", "shared_w2_hints"),
)
STACKS = {n: Parts(f"w{n}", f"fc{n}_scale", f"fc{n}_zero_point", f"fc{n}_global_scale") for n in (1, 2)}
SHARED_STACKS = {n: Parts(*(f"shared_{name}" for name in names)) for n, names in STACKS.items()}
SHARED = (*SHARED_STACKS[1], *SHARED_STACKS[2], "shared_w1_hints", "shared_w2_hints", "shared_weight")


def flattened(arguments: Arguments) -> dict[str, Any]:
    """Takes `shared`, a `Router` and each `Weights` apart. Arguments that are flat already stay so."""
    flat = dict(arguments)
    if (shared := flat.pop("shared", None)) is not None:
        is_pair = isinstance(shared, tuple | list) and len(shared) == 2
        if not is_pair or not all(isinstance(w, Tensor | Weights) for w in shared):
            raise TypeError("shared must be a pair, (w1, w2), of tensors or Weights.")
        flat["shared_w1"], flat["shared_w2"] = shared
    if isinstance(router := flat.get("router"), Router):
        flat["router"], flat["selection_bias"] = router._rule, router.selection_bias
    for names in (*STACKS.values(), *SHARED_STACKS.values()):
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


def shared_layer(flat: Arguments) -> dict[str, Any]:
    """The flat arguments of a layer whose one expert is this layer's shared one. It has no routing yet."""
    in_common = ("hidden_states", "a8_scale", "output", "activation", "a16", "batch_invariant")
    own = {name.removeprefix("shared_"): flat.get(name) for name in SHARED if name != "shared_weight"}
    return {name: flat[name] for name in in_common if name in flat} | own


def stack_of(flat: Arguments, layer: int) -> tuple[Storage, Parts]:
    """w1 or w2, checked."""
    names = STACKS[layer]
    parts = Parts(*(flat.get(name) for name in names))
    hints = flat.get(f"w{layer}_hints") or Hints(block_shape=flat.get("block_shape"))
    return storage_of(names, parts, hints), parts
