"""From a model's config.json to the MoE layer that one rank computes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from itfs.cli.input import gates, quantizers
from itfs.cli.input.checkpoint import Checkpoint
from itfs.cli.input.gates import StatedGate
from itfs.cli.input.json_input import Fields
from itfs.cli.input.quantization import Quantization
from itfs.limits import MAX_EXPERTS, MAX_GLOBAL_EXPERTS, MAX_SIZE, MAX_TOPK

_SECTIONS = (
    "thinker_config",
    "llm_config",
    "language_config",
    "text_config",
    "ffn_config",
)  # outermost first
_EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOPK_KEYS = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
    *("moe_k", "moe_topk", "moe_top_k"),
)
_LATENT_KEYS = ("moe_latent_size", "moe_hidden_size", "routed_expert_hidden_size")
_INTER_KEYS = ("moe_intermediate_size", "expert_ffn_hidden_size")
_LIKE_A_SIZE_KEY = re.compile(
    r"(?!.*(shar|dense|router|gate|attn|vision|mtp))(?=.*(moe|expert)).*(latent|hidden|inter|ffn).*(size|dim)"
)
_TEXT_AND_VISION_EXPERTS = ("ernie4_5_vl_moe", "ernie4_5_moe_vl")


@dataclass(frozen=True)
class Layer:
    all_experts: int
    ranks: int  # that share the experts
    topk: int
    hidden: int  # of the experts' own input
    inter: int  # of one tensor-parallel shard
    gate: StatedGate
    quantizations: tuple[Quantization, ...]
    interleaved: bool = False
    bias: bool = False
    remarks: tuple[str, ...] = ()  # on what the model does around its experts

    @property
    def experts(self) -> int:
        """Of the first rank, which holds the most."""
        return -(-self.all_experts // self.ranks)

    def __str__(self) -> str:
        parts = [describe_split(self.all_experts, self.ranks), f"top {self.topk}", f"hidden {self.hidden}"]
        parts += [f"intermediate {self.inter}", str(self.gate)]
        parts += ["interleaved"] * self.interleaved + ["biases"] * self.bias
        parts.append(" and ".join(map(str, self.quantizations)))
        return "; ".join([", ".join(parts), *self.remarks])


def describe_split(experts: int, ranks: int) -> str:
    each, larger = divmod(experts, ranks)
    if larger:
        return f"{experts} experts ({each + 1} on each of {larger} ranks, {each} on each of {ranks - larger})"
    return f"{experts} experts" + (f" ({each} on each of {ranks} ranks)" if ranks > 1 else "")


def read(model: str, tp: int = 1, ep: int = 1, more_modes: Sequence[str] = ()) -> Layer:
    checkpoint = Checkpoint(model)
    levels = [checkpoint.config()]  # innermost first
    for key in _SECTIONS:
        if key in levels[0]:
            levels.insert(0, levels[0].section(key))
    config = levels[0]
    family = next((level.word("model_type") for level in levels if level.get("model_type")), "")
    _require_experts(config, family)

    experts_key, experts = _count(config, _EXPERTS_KEYS, "the number of experts", MAX_GLOBAL_EXPERTS)
    if experts < ep:
        raise config.error(f"{experts} experts are too few for --ep {ep}", experts_key)
    if experts > ep * MAX_EXPERTS:
        cause = f"{experts} experts at --ep {ep} pass the limit of {MAX_EXPERTS:,} a rank"
        raise config.error(cause, experts_key)
    _, topk = _count(config, _TOPK_KEYS, "the number of experts a token", min(experts, MAX_TOPK))

    stated = quantizers.stated(levels, checkpoint.quant_config, required=not more_modes)
    quantizations = tuple(dict.fromkeys([*stated, *map(Quantization, more_modes)]))
    multiple = math.lcm(*(quantization.as_mode.multiple for quantization in quantizations))
    return Layer(
        experts,
        ep,
        topk,
        _hidden(levels, family, multiple),
        _inter(config, family, tp, multiple),
        gates.read(config, family),
        quantizations,
        interleaved=family == "gpt_oss",
        bias=family in ("gpt_oss", "openai_privacy_filter"),
        remarks=_remarks(config, family),
    )


def _require_experts(config: Fields, family: str) -> None:
    for key in ("enable_moe_block", "is_moe"):
        if not config.flag(key, default=True):
            raise config.error(f"not a mixture-of-experts model: {key} is false", key)
    if not any(key in config for key in _EXPERTS_KEYS):
        raise config.error(f"not a mixture-of-experts model: it has none of {', '.join(_EXPERTS_KEYS)}")
    if family == "doge":
        raise config.error("model_type doge is not supported: its experts are single vectors", "model_type")
    for key in config:
        if _LIKE_A_SIZE_KEY.fullmatch(key) and key not in (*_LATENT_KEYS, *_INTER_KEYS) and key in config:
            raise config.error(f"{key} is not understood, and may be a size of the experts", key)


def _count(config: Fields, keys: Sequence[str], what: str, high: int, multiple: int = 1) -> tuple[str, int]:
    """A number that model families give under different keys."""
    found = [(key, config.integer(key, multiple, high, multiple)) for key in keys if key in config]
    if not found:
        raise config.error(f"{what} is missing; it must be under {' or '.join(keys)}")
    for key, value in found:
        if value != found[0][1]:
            raise config.error(f"{key} is {value}, but {found[0][0]} is {found[0][1]}", key)
    return found[0]


def _hidden(levels: Sequence[Fields], family: str, multiple: int) -> int:
    config = levels[0]
    if any(key in config for key in _LATENT_KEYS):
        return _count(config, _LATENT_KEYS, "the experts' hidden size", MAX_SIZE, multiple)[1]
    config, key = (levels[-1], "d_model") if family == "dbrx" else (config, "hidden_size")
    return config.integer(key, multiple, MAX_SIZE, multiple)


def _inter(config: Fields, family: str, tp: int, multiple: int) -> int:
    keys = [key for key in _INTER_KEYS if key in config]
    if not keys or (family.startswith("inkling") and "dense_intermediate_size" in config):
        keys = ["ffn_hidden_size" if family == "dbrx" else "intermediate_size"]
    if family.startswith(_TEXT_AND_VISION_EXPERTS) and config.get(keys[0]):
        key, whole = keys[0], config.integers(keys[0], multiple, MAX_SIZE * tp)[0]
    else:
        key, whole = _count(config, keys, "the experts' intermediate size", MAX_SIZE * tp, multiple)
    if whole % (tp * multiple):
        raise config.error(f"{key} {whole} / --tp {tp} is {whole / tp:g}, not a multiple of {multiple}", key)
    return whole // tp


def _remarks(config: Fields, family: str) -> tuple[str, ...]:
    remarks = []
    if family.startswith("llama4") or config.flag("moe_apply_router_weight_on_input"):
        remarks.append("the routing weight multiplies the input")
    if family.startswith(("ergo", "muse_spark")):
        remarks.append("the model normalises each expert's output")
    if family.startswith(_TEXT_AND_VISION_EXPERTS):
        remarks.append("these are the text's experts")
    if "zero_expert_num" in config and (count := config.integer("zero_expert_num", 0, MAX_GLOBAL_EXPERTS)):
        remarks.append(f"{count} more experts have no weights")
    return tuple(remarks)
