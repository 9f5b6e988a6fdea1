"""Names a layer's gate by what it computes, since models add clamps under many names."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch

from itfs import reference
from itfs.abi import Activation
from itfs.integrations.transformers.layers import refusal
from itfs.ops.moe.gate import Gate

_NAMES = [activation.name.lower() for activation in Activation]
# Where layers and their configs keep a gate's numbers. They are only guesses, which a probe confirms.
_LIMITS, _ALPHAS = ("limit", "swiglu_limit"), ("alpha", "swiglu_alpha")
_SOFT_CAPS = ("mlp_gate_softcap", "mlp_up_softcap")


def gate_of(layer: Any) -> Gate:
    # Through __dict__, since asking a module for an attribute that it lacks is slow.
    state = (getattr(layer, "act_fn", None), *map(vars(layer).get, _LIMITS + _ALPHAS))
    known = vars(layer).get("_itfs_gate")
    if known is None or known[0] != state:
        known = layer._itfs_gate = state, _probe(layer)
    return known[1]


def _number(layer: Any, *names: str) -> float | None:
    found = (getattr(owner, name, None) for owner in (layer, layer.config) for name in names)
    return next((float(value) for value in found if isinstance(value, Real) and float(value) > 0), None)


def _candidates(layer: Any) -> Iterator[Gate]:
    yield from map(Gate, _NAMES)
    if not layer.has_gate:
        return
    limit, alpha = _number(layer, *_LIMITS), _number(layer, *_ALPHAS)
    if limit:
        yield from (Gate(name, limit=limit, limit_after=after) for name in _NAMES for after in (False, True))
    if alpha:
        yield Gate(limit=limit, alpha=alpha, up_offset=1)
    yield Gate(soft_caps=(_number(layer, _SOFT_CAPS[0]), _number(layer, _SOFT_CAPS[1])))


def _probe(layer: Any) -> Gate:
    sizes = torch.logspace(-2, 5, 32, dtype=torch.float32, device="cpu")
    g, u = torch.meshgrid(*[torch.cat([-sizes, sizes])] * 2, indexing="ij")
    both = torch.cat([g, u], 1) if layer.is_concatenated else torch.stack([g, u], 2).flatten(1)
    try:
        got = layer._apply_gate(both) if layer.has_gate else layer.act_fn(g.clone()) * u
    except RuntimeError as error:  # it has parameters of its own, of another size or on another device
        raise refusal(layer, f"its gate or activation can't be evaluated alone: {error}") from error
    for gate in _candidates(layer):
        want = reference.gated(gate, g, u)
        if ((got - want).abs() <= 1e-5 * (want.abs() + u.abs().clamp(max=gate.limit or torch.inf))).all():
            return gate
    raise refusal(layer, f"its gate or activation is none that itfs.Gate describes ({', '.join(_NAMES)})")
