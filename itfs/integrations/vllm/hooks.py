"""Steers vLLM's quantisation methods to itfs. A layer on another back end keeps vLLM's own code."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from itfs.integrations.serving import NAME, refusal, refusing
from itfs.integrations.vllm import block, internals, linear, loading, logits
from itfs.integrations.vllm.experts import ItfsBatchedExperts, ItfsExperts


@functools.cache
def install() -> None:
    for selector, label in internals.SELECTORS.items():
        _replace(selector, functools.partial(_select, label))
    _replace(internals.convert_integers, loading.integers)
    _replace(internals.make_integer_kernel, _make_kernel)
    _replace(internals.convert_gpt_oss, loading.mxfp4)
    _replace(internals.convert_nvfp4, loading.nvfp4)
    _replace(internals.merge_tensor_scales, loading.fp8_by_tensor)
    setattr(internals.RoutedExperts, internals.make_method.__name__, _make_method)
    setattr(internals.MoERunner, internals.scale_output.__name__, _scale_output)
    internals.MoERunner.__init__ = _start_runner
    linear.install()
    logits.install()


def _replace(function: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """Calls `ours`, with every argument by name, in place of `function` for a layer that is on itfs."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        config = _config_among(call.arguments)
        backend = internals.current_backend() if config is None else config.moe_backend
        if backend != NAME or internals.is_requantization_source():
            return function(*args, **kwargs)
        return ours(**call.arguments)

    # The quantisation methods import these functions by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, either)


def _config_among(arguments: dict[str, Any]) -> Any:
    configs = (getattr(value, "moe_config", value) for value in arguments.values())
    return next((config for config in configs if isinstance(config, internals.MoEConfig)), None)


def _select(
    label: Any, weight_key: Any = None, activation_key: Any = None, quant_config: Any = None, **rest: Any
) -> tuple[Any, type]:
    config = _config_among(rest)
    experts = ItfsBatchedExperts if config.activation_format.is_batched else ItfsExperts
    supported, reason = experts.is_supported_config(
        experts, config, weight_key, activation_key, config.activation_format
    )
    if not supported:
        raise ValueError(f"its {reason}")
    if label is internals.FP8_LABEL and activation_key is None:
        label = internals.FP8_A16_LABEL
    if getattr(quant_config, "strategy", None) == "channel":
        label = internals.INTEGERS_BY_CHANNEL_LABEL
    return label, experts


def _make_kernel(
    moe_quant_config: Any, moe_config: Any, experts_cls: type, routing_tables: Any, **_: Any
) -> Any:
    """vLLM's own function for integer weights takes only the classes on a list."""
    return internals.make_moe_kernel(moe_quant_config, moe_config, experts_cls, routing_tables)


def _make_method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    if moe_config.moe_backend != NAME:
        return internals.make_method(layer, prefix, quant_config, moe_config)
    with refusing(prefix):
        method = internals.make_method(layer, prefix, quant_config, moe_config)
    if getattr(method, "experts_cls", None) not in (ItfsExperts, ItfsBatchedExperts):
        raise refusal(prefix, f"vLLM's {type(method).__name__} would run it on kernels of its own")
    return method


def _start_runner(runner: Any, *args: Any, **kwargs: Any) -> None:
    internals.start_runner(runner, *args, **kwargs)
    if runner.moe_config.moe_backend != NAME:
        return
    if internals.current_platform.is_cpu():
        internals.run_as_operator(runner)
    # The experts take over the factor that the runner would apply in a launch of its own. A subclass may
    # apply it elsewhere, and the guard keeps it out of fp16 on purpose.
    plain = (type(runner), type(runner.routed_experts)) == (internals.MoERunner, internals.RoutedExperts)
    guarded = runner.routed_scale_mode is internals.FP16_GUARD and runner.moe_config.in_dtype == torch.half
    if plain and not guarded:
        runner.moe_config.itfs_routed_scale = runner.routed_scaling_factor
    block.attach(runner, scales_the_sum=plain and not guarded)


def _scale_output(runner: Any, shared: Tensor | None, routed: Tensor) -> tuple[Tensor | None, Tensor]:
    if runner.routed_scaling_factor != 1 and runner.moe_config.moe_backend == NAME:
        experts = runner.routed_experts.quant_method.moe_kernel.fused_experts
        if experts.routed_scale != 1:
            return shared, routed
    return internals.scale_output(runner, shared, routed)
