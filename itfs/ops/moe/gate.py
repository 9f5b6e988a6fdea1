"""itfs.Gate: what a layer does between its two projections."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum

from itfs.abi import Activation
from itfs.ops import checks

_ACTIVATIONS = {known.name.replace("_", ""): known for known in Activation}  # enums spell it GeluTanh


@dataclass(frozen=True)
class Gate:
    """h = act(g) * (u + up_offset), with the limits and soft caps that docs/api/layer.md spells out."""

    activation: str | Enum = "silu"
    _: KW_ONLY
    limit: float | None = None
    limit_after: bool = False
    alpha: float = 1.0
    up_offset: float = 0.0
    soft_caps: tuple[float | None, float | None] | None = None

    def __post_init__(self) -> None:
        name, caps = activation_code(self.activation).name.lower(), self.soft_caps
        if caps is not None:
            if not isinstance(caps, tuple | list) or len(caps) != 2:
                raise TypeError(f"soft_caps must be a pair, the gate's and up's, got {caps!r}.")
            caps = _optional("soft_caps[0]", caps[0]), _optional("soft_caps[1]", caps[1])
        for field, value in (
            ("activation", name),
            ("limit", _optional("limit", self.limit)),
            ("limit_after", bool(checks.flag("limit_after", self.limit_after))),
            ("alpha", checks.positive("alpha", self.alpha)),
            ("up_offset", checks.finite("up_offset", self.up_offset)),
            ("soft_caps", caps),
        ):
            object.__setattr__(self, field, value)
        if self.limit_after and self.limit is None:
            raise ValueError("limit_after must be False without a limit.")
        for field, used in (("alpha", self.alpha != 1), ("soft_caps[0]", caps and caps[0])):
            if used and name != "silu":
                raise ValueError(f"{field} changes silu's formula, so it can't go with activation={name!r}.")


def gate_of(activation: object) -> Gate:
    return activation if isinstance(activation, Gate) else Gate(activation)  # type: ignore[arg-type]


def gate_numbers(gate: Gate) -> dict[str, float]:
    """The C ABI's fields for what `gate` adds to its activation. Zero means unused."""
    gate_cap, up_cap = gate.soft_caps or (None, None)
    return {
        "gate_limit": gate.limit or 0,
        "limit_after": gate.limit_after,
        "gate_alpha": 0 if gate.alpha == 1 else gate.alpha,
        "up_offset": gate.up_offset or 0,
        "gate_soft_cap": gate_cap or 0,
        "up_soft_cap": up_cap or 0,
    }


def activation_code(activation: object) -> Activation:
    name = getattr(activation, "name", activation)
    code = _ACTIVATIONS.get(name.upper().replace("_", "")) if isinstance(name, str) else None
    if code is not None:
        return code
    accepted = checks.one_of([repr(known.name.lower()) for known in Activation])
    if not isinstance(name, str):
        raise TypeError(
            f"activation must be {accepted}, an enum of such a name or a Gate, got {activation!r}."
        )
    raise ValueError(f"activation must be {accepted}, got {name!r}.")


def _optional(name: str, value: object) -> float | None:
    return None if value is None else checks.positive(name, value)
