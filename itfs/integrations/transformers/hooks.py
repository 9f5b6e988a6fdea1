"""Registers itfs with transformers, and wraps the few of its functions that offer no hook."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import Mxfp4Config, PreTrainedModel, modeling_utils
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers import register_quantization_config, register_quantizer

from itfs.integrations.transformers import experts, quantizers
from itfs.integrations.transformers.layers import NAME, experts_of, has_interface


@functools.cache
def install() -> None:
    torch.compiler.assume_constant_result(experts.prepare_while_tracing)
    for registry in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
        registry.register(NAME, experts.experts_forward)
    register_quantization_config(NAME)(quantizers.ItfsConfig)
    register_quantizer(NAME)(quantizers.ItfsQuantizer)
    _wrap(modeling_utils, "get_hf_quantizer", _get_hf_quantizer)
    _wrap(PreTrainedModel, "post_init", _post_init)
    _wrap(PreTrainedModel, "set_experts_implementation", _set_experts_implementation)
    _wrap(PreTrainedModel, "save_pretrained", _save_pretrained)
    _wrap(PreTrainedModel, "_adjust_missing_and_unexpected_keys", _check_loaded_keys)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(
        owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    )


def _get_hf_quantizer(
    original: Any, config: Any, asked: Any, device_map: Any, *args: Any, **kwargs: Any
) -> Any:
    stored = getattr(config, "quantization_config", None)
    is_mxfp4 = isinstance(stored, dict) and stored.get("quant_method") == "mxfp4"
    if not (is_mxfp4 and asked is None and config._experts_implementation == NAME):
        return original(config, asked, device_map, *args, **kwargs)
    config.quantization_config = Mxfp4Config.from_dict(stored)
    return quantizers.Mxfp4Quantizer(config.quantization_config), config, device_map


def _post_init(original: Any, model: Any) -> None:
    original(model)
    if model.config._experts_implementation == NAME:
        _warn_of_unreached_experts(model)


def _set_experts_implementation(original: Any, model: Any, experts_implementation: Any) -> None:
    original(model, experts_implementation)
    asked = experts_implementation
    if NAME in (asked.values() if isinstance(asked, dict) else [asked]):
        _warn_of_unreached_experts(model)


def _warn_of_unreached_experts(model: Any) -> None:
    unreached = {
        type(module).__name__
        for path, module in model.named_modules()
        if path.endswith(".experts") or type(module).__name__.endswith("Experts")
        if not any(map(has_interface, module.modules()))
    }
    if unreached:
        warnings.warn(
            f'experts_implementation="{NAME}" has no effect on {", ".join(sorted(unreached))} in '
            f"{model.config.model_type}: transformers runs those experts with their own code.",
            stacklevel=1,
        )


def _save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    for layer in experts_of(model):
        if getattr(layer, "down_proj_scale_inv", None) is not None and not hasattr(
            layer, "activation_scheme"
        ):
            raise ValueError(
                f"{type(layer).__name__} has scales that from_pretrained would drop, so nothing was saved. "
                "Quantise the 16-bit model with itfs.quantize_experts, whose result can be saved."
            )
    return original(model, *args, **kwargs)


def _check_loaded_keys(original: Any, model: Any, loading_info: Any) -> None:
    dropped = sorted(key for key in loading_info.unexpected_keys if key.endswith("proj_scale_inv"))
    if dropped and not getattr(model, "is_quantized", False):
        raise ValueError(
            f"The checkpoint's experts are quantised, but its config doesn't say so: {dropped[0]} would be "
            "dropped. Quantise the 16-bit model with itfs.quantize_experts, and save that."
        )
    for path, layer in model.named_modules():
        if hasattr(layer, "itfs_packing"):  # such a layer has no initialiser to fall back on
            for name, _ in layer.named_parameters(path):
                if name in loading_info.missing_keys:
                    raise ValueError(f"The checkpoint lacks {name}, which its quantization_config calls for.")
    original(model, loading_info)
