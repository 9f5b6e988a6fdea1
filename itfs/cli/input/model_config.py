"""From a model's config.json to the MoE layer that one rank computes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from itfs.cli.input.json_input import Fields, InputError, read_document
from itfs.cli.input.quantization import Quantization, stated_quantizations
from itfs.formats import FORMATS
from itfs.limits import MAX_EXPERTS, MAX_GLOBAL_EXPERTS, MAX_SIZE, MAX_TOPK

_EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOPK_KEYS = ("num_experts_per_tok", "moe_k", "moe_topk")
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "silu"),
    **dict.fromkeys(("gelu_tanh", "gelu_new", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu2": "relu2",
}
_UNSUPPORTED_MODELS = {"gpt_oss": "its experts use a clamped, interleaved SwiGLU"}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Layer:
    all_experts: int
    ranks: int  # that share the experts
    topk: int
    hidden: int
    inter: int  # of one tensor-parallel shard
    activation: str
    quantizations: tuple[Quantization, ...]

    @property
    def experts(self) -> int:
        """Of the first rank, which holds the most."""
        return -(-self.all_experts // self.ranks)

    @property
    def gated(self) -> bool:
        """config.json has no key for it; the squared-ReLU models have no gate."""
        return self.activation != "relu2"

    def __str__(self) -> str:
        return (
            f"{describe_split(self.all_experts, self.ranks)}, top {self.topk}, hidden {self.hidden}, "
            f"intermediate {self.inter}, {'gated' if self.gated else 'ungated'} {self.activation}, "
            + " and ".join(map(str, self.quantizations))
        )


def describe_split(experts: int, ranks: int) -> str:
    each, larger = divmod(experts, ranks)
    if larger:
        return f"{experts} experts ({each + 1} on each of {larger} ranks, {each} on each of {ranks - larger})"
    return f"{experts} experts" + (f" ({each} on each of {ranks} ranks)" if ranks > 1 else "")


def read(model: str, tp: int = 1, ep: int = 1, more_modes: Sequence[str] = ()) -> Layer:
    outer = read_document(_locate(model))
    config = outer.section("text_config") if "text_config" in outer else outer
    if reason := _UNSUPPORTED_MODELS.get(config.word("model_type")):
        raise config.error(f"{config.word('model_type')} is not supported: {reason}", "model_type")
    stated = stated_quantizations(config, outer, required=not more_modes)
    quantizations = tuple(dict.fromkeys([*stated, *map(Quantization, more_modes)]))
    multiple = max(FORMATS[quantization.weights].size_multiple for quantization in quantizations)

    experts_key, experts = _count(config, _EXPERTS_KEYS, MAX_GLOBAL_EXPERTS)
    if experts < ep:
        raise config.error(f"{experts} experts are too few for --ep {ep}", experts_key)
    if experts > ep * MAX_EXPERTS:
        cause = f"{experts} experts at --ep {ep} pass the limit of {MAX_EXPERTS:,} a rank"
        raise config.error(cause, experts_key)
    _, topk = _count(config, _TOPK_KEYS, min(experts, MAX_TOPK))
    hidden = config.integer("hidden_size", multiple, MAX_SIZE, multiple)
    return Layer(experts, ep, topk, hidden, _inter(config, tp, multiple), _activation(config), quantizations)


def _count(config: Fields, keys: Sequence[str], high: int) -> tuple[str, int]:
    """A number that model families give under different keys."""
    found = [(key, config.integer(key, 1, high)) for key in keys if key in config]
    if not found:
        raise config.error(f"not a mixture-of-experts model: it has none of {', '.join(keys)}")
    for key, value in found:
        if value != found[0][1]:
            raise config.error(f"{key} is {value}, but {found[0][0]} is {found[0][1]}", key)
    return found[0]


def _inter(config: Fields, tp: int, multiple: int) -> int:
    key = "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
    whole = config.integer(key, multiple, MAX_SIZE * tp, multiple)
    if whole % (tp * multiple):
        raise config.error(f"{key} {whole} / --tp {tp} is {whole / tp:g}, not a multiple of {multiple}", key)
    return whole // tp


def _activation(config: Fields) -> str:
    for key in ("mlp_hidden_act", "hidden_act", "hidden_activation"):
        if key in config:
            return _ACTIVATIONS[config.word(key, *_ACTIVATIONS)]
    return "silu"


def _locate(model: str) -> Path:
    if os.path.isdir(model):
        return Path(model, "config.json")
    # A mistyped path must not become a request to the hub.
    looks_like_path = model.lower().endswith(".json") or os.path.exists(model.partition("/")[0])
    if looks_like_path or not _HUB_ID.fullmatch(model):
        return Path(model)
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(
            f"{model} is no file or folder, and a hub id needs `pip install huggingface_hub`"
        ) from None
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the client lets its HTTP library's own exceptions through
        raise InputError(f"{model} is no file or folder, and the hub gave no config.json: {error}") from None
