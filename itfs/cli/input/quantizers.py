"""Reads what each quantising tool writes into a config, as far as it concerns the routed experts."""

import enum
import re
from collections.abc import Callable, Sequence

from itfs.cli.input.json_input import Fields
from itfs.cli.input.quantization import Quantization
from itfs.formats import FORMATS
from itfs.limits import BLOCK_SIZES, MAX_SIZE
from itfs.modes import MODES

_DTYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}
_EXPERT_DTYPES = {"fp8": None, "fp4": "mxfp4", "mxfp4": "mxfp4"}
_MODELOPT_MODES = {
    "fp8": "fp8_tensor",
    "fp8_per_channel_per_token": "fp8",
    "fp8_pb_wo": "fp8_block",
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
    "w4a16_nvfp4": "nvfp4",
}
_EXCLUSION_KEYS = ("ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert")
_OTHER_MODULES = re.compile(r"attn|attention|lm_head|embed|shared?_expert|vision|visual|router")


class _Reach(enum.IntEnum):
    """Which routed experts a module's name, or a pattern of names, stands for."""

    NONE = 0
    UNSAID = 1  # as with "Linear"
    SOME = 2
    ALL = 3


def stated(
    levels: Sequence[Fields], beside: Callable[[], Fields | None], required: bool
) -> list[Quantization]:
    """`levels` are config.json's nested objects, innermost first; `beside` gives hf_quant_config.json.

    Unless they are `required`, as they are not with --quant, modes that a config leaves open are left out.
    """
    if level := _first_with(levels, "quantization_config"):
        config = level.section("quantization_config")
    elif (file := beside()) is not None:
        config = file
    else:
        return _unquantized(levels, required)
    config = config.section("quantization") if "quantization" in config else config
    excluded = max(map(_reach, _exclusions(config)), default=_Reach.NONE)
    found = None if excluded == _Reach.ALL else _quantized(config, levels, required)
    if found is None:
        return _unquantized(levels, required)
    return found + _unquantized(levels, required) if excluded == _Reach.SOME else found


def _first_with(levels: Sequence[Fields], key: str) -> Fields | None:
    return next((level for level in levels if key in level), None)


def _unquantized(levels: Sequence[Fields], required: bool) -> list[Quantization]:
    if required and (level := _first_with(levels, "expert_dtype")):
        raise level.error(
            "expert_dtype says that the experts are quantised, and nothing says how", "expert_dtype"
        )
    stating = [(level, key) for level in levels for key in ("dtype", "torch_dtype") if key in level]
    level, key = stating[0] if stating else (levels[0], "dtype")
    if mode := _DTYPES.get(level.word(key).removeprefix("torch.")):
        return [Quantization(mode)]
    if required:
        raise level.refuse(key, "bfloat16 or float16, unless --quant names the mode")
    return []


def _reach(pattern: str) -> _Reach:
    """Judged by its words, since a config doesn't list the modules that it could be matched against."""
    words = re.findall(r"\w+", re.sub(r"^re:|\\[dw]|\[0-9\]", "", pattern.lower()))
    if "experts" not in words or {"vision_tower", "vision_model", "visual"} & set(words):
        return _Reach.NONE if _OTHER_MODULES.search(pattern.lower()) else _Reach.UNSAID
    after = " ".join(words[words.index("experts") :])
    one_projection = bool(re.search("gate|up|w1|w3", after)) != bool(re.search("down|w2", after))
    narrowed = one_projection or any(word.isdigit() or "mtp" in word for word in words)
    return _Reach.SOME if narrowed else _Reach.ALL


def _exclusions(config: Fields) -> list[str]:
    patterns = [pattern for key in _EXCLUSION_KEYS for pattern in config.words(key)]
    if "dynamic" in config:  # GPTQ's rules by module
        patterns += [rule for rule in config.section("dynamic") if rule.startswith("-:")]
    return patterns


def _serving_experts(schemes: Sequence[tuple[_Reach, Fields]]) -> list[Fields]:
    """A scheme that names all the experts leaves none of them to a general one."""
    least = _Reach.ALL if any(reach == _Reach.ALL for reach, _ in schemes) else _Reach.UNSAID
    return [scheme for reach, scheme in schemes if reach >= least]


def _quantized(config: Fields, levels: Sequence[Fields], required: bool) -> list[Quantization] | None:
    """None if only other parts of the model are quantised."""
    if "moe_quant_algo" in config:
        return [_modelopt_scheme(config, "moe_quant_algo")]
    if "quant_method" not in config and config.mentions("quant_algo"):
        return _modelopt(config) or None
    if config.word("quant_method") == "fp8":
        return _fp8(config, levels, required)
    readers: dict[str, Callable[[Fields], list[Quantization]]] = {
        "fbgemm_fp8": lambda config: [_fp8_scales(config, otherwise="fp8")],
        "mxfp4": lambda config: [Quantization("mxfp4")],
        "mxfp8": lambda config: [_in_fixed_groups("mxfp8", config)],
        "compressed-tensors": _compressed_tensors,
        "quark": _quark,
        "awq": _awq,
        "gptq": _gptq,
        **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"), _modelopt),
    }
    return readers[config.word("quant_method", "fp8", *readers)](config) or None


def _fp8(config: Fields, levels: Sequence[Fields], required: bool) -> list[Quantization]:
    """With FP4 experts, this method's other keys describe only the rest of the model."""
    keys = ("expert_dtype", "store_dtype")
    stating = [(level, key) for level in (config, *levels) for key in keys if key in level]
    if stating:
        level, key = stating[0]
        if mode := _EXPERT_DTYPES[level.word(key, *_EXPERT_DTYPES)]:
            return [Quantization(mode)]
    elif any(level.word("model_type").startswith("deepseek_v4") for level in levels):
        if required:  # the family ships both, and its loaders assume differently from other families'
            raise config.refuse("expert_dtype", "fp4 or fp8, unless --quant names the mode")
        return []
    return [_fp8_scales(config, otherwise="fp8_tensor")]


def _fp8_scales(config: Fields, otherwise: str) -> Quantization:
    if "fmt" in config:
        config.word("fmt", "e4m3", "e4m3fn", "float8_e4m3fn")
    if "weight_block_size" not in config:
        return Quantization(otherwise)
    if config.word("scale_fmt") == "ue8m0" and config.integers("weight_block_size", 1, MAX_SIZE) == [1, 32]:
        return Quantization("mxfp8")
    return _in_blocks("fp8", config, "weight_block_size")


def _modelopt(config: Fields) -> list[Quantization]:
    if config.mentions("quant_algo") and "quant_algo" not in config:
        return []  # null: only the KV cache is quantised
    if config.word("quant_algo") != "mixed_precision":
        return [_modelopt_scheme(config, "quant_algo")]
    layers = config.section("quantized_layers")
    return [
        _modelopt_scheme(layers.section(name), "quant_algo") for name in layers if _reach(name) >= _Reach.SOME
    ]


def _modelopt_scheme(config: Fields, key: str) -> Quantization:
    mode = _MODELOPT_MODES[config.word(key, *_MODELOPT_MODES)]
    return _in_fixed_groups(mode, config) if FORMATS[MODES[mode].weights].only_group else Quantization(mode)


def _compressed_tensors(config: Fields) -> list[Quantization]:
    groups = config.section("config_groups")
    if not list(groups):
        raise config.error("config_groups is empty", "config_groups")
    if "sparsity_config" in config and "format" in config.section("sparsity_config"):
        config.section("sparsity_config").word("format", "dense")
    schemes = [groups.section(name) for name in groups]
    reaches = [
        (max(map(_reach, scheme.words("targets")), default=_Reach.UNSAID), scheme) for scheme in schemes
    ]
    serving = _serving_experts(reaches)
    return [
        mode
        for scheme in serving
        for mode in _compressed_scheme(scheme, scheme if "format" in scheme else config)
    ]


def _compressed_scheme(scheme: Fields, packing: Fields) -> list[Quantization]:
    config, a16 = scheme.section("weights"), "input_activations" not in scheme
    kind, bits = config.word("type", "float", "int"), config.integer("num_bits", 1, 64)
    if bits not in (4, 8):
        raise config.error(
            f"{bits}-bit {kind} weights are not supported, only 4-bit and 8-bit ones", "num_bits"
        )
    if config.word("actorder") in ("group", "dynamic", "true"):
        raise config.error("actorder is not supported: a group's columns must be adjacent", "actorder")
    zero_point = not config.flag("symmetric", default=True)
    strategy = config.word("strategy", "tensor", "channel", "group", "tensor_group", "block")
    if (kind, bits) == ("int", 4) and strategy in ("channel", "group"):
        unsigned = _uint4(config, "group_size", zero_point, by_channel=strategy == "channel")
        # Release 0.1 served these as int4, after the caller's conversion, and its users' bundles need that.
        return (
            [unsigned, Quantization("int4", a16=a16)]
            if strategy == "channel" and not zero_point
            else [unsigned]
        )
    if zero_point:
        raise config.error("zero points are supported only with int4 by channel or group", "symmetric")
    if (kind, bits) == ("float", 4):
        config.word("strategy", "group", "tensor_group")
        return [_in_fixed_groups("mxfp4" if strategy == "group" else "nvfp4", config, optional=False)]
    weights = "fp8" if kind == "float" else f"int{bits}"
    if strategy == "block":
        return [_in_blocks(weights, config, "block_structure", a16)]
    if strategy in ("tensor", "channel"):
        return [_by(strategy, weights, a16)]
    if weights == "fp8" and (
        packing.word("format").startswith("mxfp8") or "uint8" in config.word("scale_dtype")
    ):
        return [_in_fixed_groups("mxfp8", config, optional=False)]
    raise config.error(
        f"{weights} scaled by {strategy} is not supported, only by tensor, channel or block", "strategy"
    )


def _quark(config: Fields) -> list[Quantization]:
    schemes = [(_Reach.UNSAID, config.section("global_quant_config"))]
    if "layer_quant_config" in config:
        layers = config.section("layer_quant_config")
        schemes += [(_reach(pattern), layers.section(pattern)) for pattern in layers]
    return [_quark_scheme(scheme) for scheme in _serving_experts(schemes)]


def _quark_scheme(scheme: Fields) -> Quantization:
    config, a16 = scheme.section("weight"), "input_tensors" not in scheme
    dtype = config.word("dtype", "fp4", "fp8_e4m3", "int8", "int4", "uint4")
    if dtype in ("int4", "uint4"):
        by_channel = config.word("qscheme", "per_group", "per_channel") == "per_channel"
        return _uint4(config, "group_size", not config.flag("symmetric", dtype == "int4"), by_channel)
    if dtype == "fp4" or (dtype == "fp8_e4m3" and config.word("qscheme") == "per_group"):
        config.word("qscheme", "per_group")
        config.word("scale_format", "e8m0")
        return _in_fixed_groups("mxfp4" if dtype == "fp4" else "mxfp8", config, optional=False)
    if dtype == "int8" and not config.flag("symmetric", default=True):
        raise config.error("int8 weights with zero points are not supported", "symmetric")
    weights = dtype.removesuffix("_e4m3")
    shared_by = config.word("qscheme", "per_tensor", "per_channel", "per_block").removeprefix("per_")
    return (
        _in_blocks(weights, config, "block_size", a16)
        if shared_by == "block"
        else _by(shared_by, weights, a16)
    )


def _awq(config: Fields) -> list[Quantization]:
    config.word("w_bit" if "w_bit" in config else "bits", "4", "4.0")
    if "version" in config:
        config.word("version", "gemm")
    key = "q_group_size" if "q_group_size" in config else "group_size"
    return [_uint4(config, key, config.flag("zero_point", default=True))]


def _gptq(config: Fields) -> list[Quantization]:
    config.word("bits", "4", "4.0")
    if "checkpoint_format" in config:
        config.word("checkpoint_format", "gptq", "gptq_v2")
    if "dynamic" in config:
        for rule in (rules := config.section("dynamic")):
            if not rule.startswith("-:") and _reach(rule) and list(rules.section(rule)):
                raise rules.error(
                    f"dynamic's rule {rule!r:.60} is not supported: it may change the experts", rule
                )
    found = _uint4(config, "group_size", not config.flag("sym", default=True))
    if config.flag("desc_act") and found.scales != "channel":
        raise config.error("desc_act is not supported: a group's columns must be adjacent", "desc_act")
    return [found]


def _uint4(config: Fields, key: str, zero_point: bool, by_channel: bool = False) -> Quantization:
    mode = "uint4_zero" if zero_point else "uint4"
    group = -1 if by_channel else config.integer(key, -1, MAX_SIZE)
    if group == -1:
        return Quantization(mode, "channel")
    if group not in (groups := FORMATS["uint4"].groups):
        raise config.refuse(key, f"one of {', '.join(map(str, groups))}, or -1 for whole rows")
    return Quantization(mode, None if MODES[mode].scales == (1, group) else (1, group))


def _in_fixed_groups(weights: str, config: Fields, optional: bool = True) -> Quantization:
    group = FORMATS[weights].only_group
    if ("group_size" in config or not optional) and config.integer("group_size", 1, MAX_SIZE) != group:
        raise config.refuse("group_size", f"{group} for {weights}")
    if (
        weights == "mxfp8"
        and "weight_block_size" in config
        and config.integers("weight_block_size", 1, MAX_SIZE) != [1, group]
    ):
        raise config.refuse("weight_block_size", f"[1, {group}] for {weights}")
    return Quantization(weights)


def _by(shared_by: str, weights: str, a16: bool) -> Quantization:
    if shared_by == "channel":
        return Quantization(weights, a16=a16)
    return Quantization("fp8_tensor", a16=a16) if weights == "fp8" else Quantization(weights, "tensor", a16)


def _in_blocks(weights: str, config: Fields, key: str, a16: bool = False) -> Quantization:
    match config.integers(key, 1, MAX_SIZE):
        case [128, 128]:
            return Quantization(f"{weights}_block", a16=a16)
        case [rows, columns] if rows in BLOCK_SIZES and columns in BLOCK_SIZES:
            return Quantization(weights, (rows, columns), a16)
    raise config.refuse(key, "[rows, columns], each 32, 64 or 128")
