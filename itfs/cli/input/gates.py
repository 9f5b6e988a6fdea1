"""Reads what a model's experts do between their two projections."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from itfs.cli.input.json_input import Fields

_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function")
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish", "swiglu", "swigluoai", "situ"), "silu"),
    **dict.fromkeys(("gelu_tanh", "gelu_new", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu2": "relu2",
}
_LIMIT_LIST_KEYS = ("swiglu_limits", "expert_swiglu_limit_list")
_SOFT_CAP_KEYS = (
    ("activation_situ_beta", "mlp_gate_softcap"),
    ("activation_situ_linear_beta", "mlp_up_softcap"),
)
_NUMBER_KEYS = ("swiglu_limit", "swiglu_alpha", "swiglu_beta", *_LIMIT_LIST_KEYS, *sum(_SOFT_CAP_KEYS, ()))
_LIKE_A_GATE_KEY = re.compile(r"(?!.*(shar|dense|vision))(.*_)?(swiglu|geglu|situ|mlp_\w+_softcap)(_.*)?")


@dataclass(frozen=True)
class StatedGate:
    """itfs.Gate's arguments, which the commands need before torch is loaded."""

    activation: str = "silu"
    limit: float | None = None
    limit_after: bool = False
    alpha: float = 1.0
    up_offset: float = 0.0
    soft_caps: tuple[float | None, float | None] | None = None
    limits_by_layer: tuple[float, ...] = ()  # 0 for none. Where layers differ, `limit` is the largest

    @property
    def gated(self) -> bool:
        """config.json has no key for it; the squared-ReLU models have no gate."""
        return self.activation != "relu2"

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that differ from the defaults, but for the activation."""
        names = ("limit", "limit_after", "alpha", "up_offset", "soft_caps")
        return {
            name: getattr(self, name) for name in names if getattr(self, name) != getattr(StatedGate, name)
        }

    def __str__(self) -> str:
        text = f"{'gated' if self.gated else 'ungated'} {self.activation}"
        numbers = ", ".join(f"{name}={value}" for name, value in self.arguments.items())
        numbers = re.sub(r"\.0\b", "", numbers)
        if len(set(self.limits_by_layer)) > 1:
            limits = self.limits_by_layer
            counts = (f"{limit:g} in {limits.count(limit)}" for limit in sorted(set(limits) - {0}))
            numbers += f"; the limit is {' and '.join(counts)} of {len(limits)} layers"
        return f"{text} ({numbers})" if numbers else text


_OPENAI = StatedGate(limit=7, alpha=1.702, up_offset=1)
# What these families compute, whether or not their configs say so. A name is the start of a model_type.
_FAMILIES = {
    **dict.fromkeys(("gpt_oss", "minimax_m3", "openai_privacy_filter"), _OPENAI),
    **dict.fromkeys(("deepseek_v4", "glm5_next", "hy_v4"), StatedGate(limit=10)),
    "inkling2": StatedGate(soft_caps=(4, 25)),
    **dict.fromkeys(("ergo", "nemotron_h"), StatedGate("relu2")),
    **dict.fromkeys(("gemma4", "diffusion_gemma"), StatedGate("gelu_tanh")),
}


def read(config: Fields, family: str) -> StatedGate:
    for key in config:
        if (
            _LIKE_A_GATE_KEY.fullmatch(key)
            and key not in _NUMBER_KEYS
            and config.get(key) not in (None, False)
        ):
            raise config.error(f"{key} is not understood, and may change the experts' gate", key)
    usual = next((gate for name, gate in _FAMILIES.items() if family.startswith(name)), StatedGate())
    name = _activation_name(config) or usual.activation
    gate = dataclasses.replace(_OPENAI if name == "swigluoai" else usual, activation=_ACTIVATIONS[name])
    gate = _with_soft_caps(_with_limit(_with_alpha(gate, config), config), config)
    if name == "situ" and not (gate.soft_caps and gate.soft_caps[0]):
        raise config.refuse("activation_situ_beta", "a positive number, with the activation situ")
    needs_silu = gate.alpha != 1 or (gate.soft_caps and gate.soft_caps[0])
    if (gate.arguments and not gate.gated) or (needs_silu and gate.activation != "silu"):
        key = next((key for key in _NUMBER_KEYS if key in config), "model_type")
        raise config.error(f"{key} describes a SwiGLU, and the activation is {name}", key)
    return gate


def _activation_name(config: Fields) -> str | None:
    if "ffn_act_fn" in config:
        return config.section("ffn_act_fn").word("name", *_ACTIVATIONS)
    return next((config.word(key, *_ACTIVATIONS) for key in _ACTIVATION_KEYS if key in config), None)


def _with_alpha(gate: StatedGate, config: Fields) -> StatedGate:
    alpha = config.number("swiglu_alpha") if "swiglu_alpha" in config else gate.alpha
    if not alpha:
        raise config.refuse("swiglu_alpha", "a positive number")
    if "swiglu_beta" in config:
        return dataclasses.replace(gate, alpha=alpha, up_offset=config.number("swiglu_beta"))
    if alpha != 1 and not gate.up_offset:
        cause = "swiglu_alpha is not understood without swiglu_beta or the activation swigluoai"
        raise config.error(f"{cause}, which say what is added to up", "swiglu_alpha")
    return dataclasses.replace(gate, alpha=alpha)


def _with_limit(gate: StatedGate, config: Fields) -> StatedGate:
    if config.mentions("swiglu_limit"):
        limit = config.number("swiglu_limit") if "swiglu_limit" in config else 0
        gate = dataclasses.replace(gate, limit=limit or None)
    for key in _LIMIT_LIST_KEYS:
        if any(limits := config.numbers(key)):
            if gate.limit:
                raise config.error(f"{key} gives a limit for each layer, and the model has one already", key)
            gate = dataclasses.replace(
                gate, limit=max(limits), limit_after=True, limits_by_layer=tuple(limits)
            )
    return gate


def _with_soft_caps(gate: StatedGate, config: Fields) -> StatedGate:
    caps = list(gate.soft_caps or (None, None))
    for place, keys in enumerate(_SOFT_CAP_KEYS):
        for key in filter(config.mentions, keys):
            caps[place] = (config.number(key) if key in config else 0) or None
    return dataclasses.replace(gate, soft_caps=(caps[0], caps[1]) if any(caps) else None)
