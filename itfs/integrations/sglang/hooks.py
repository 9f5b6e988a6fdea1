"""Puts itfs into the models that SGLang builds."""

import functools
from collections.abc import Callable
from typing import Any

from itfs.integrations import serving
from itfs.integrations.sglang import engine, linear, routing, wrap
from itfs.integrations.sglang.method import Method, Runner


@functools.cache
def install() -> None:
    engine.register_moe_runner_core(serving.NAME, Runner)
    wrap(engine.BUILD_MODEL, build_model)
    wrap(engine.BUILD_LAYER, _build_layer)
    wrap(engine.BUILD_DEEPEP_LAYER, _build_deepep_layer)
    wrap(engine.BUILD_NVFP4_METHOD, _build_nvfp4_method)


def build_model(build: Callable[..., Any], *args: Any, **options: Any) -> Any:
    model = build(*args, **options)
    asked_for = engine.asked_for()
    for block in model.modules():
        if asked_for and engine.has_own_kernels(block):
            raise serving.refusal(type(block).__name__, "SGLang's code for it calls its own kernels")
        if asked_for:
            linear.speed_up(block)
        for layer in block.children():
            if isinstance(method := getattr(layer, "quant_method", None), Method):
                method.scales_the_sum = not engine.scales_the_sum(block)
                routing.take_logits(block, layer)
    return model


def _build_layer(build: Callable[..., None], layer: Any, *args: Any, **options: Any) -> None:
    if engine.backend_name() == serving.NAME:
        method = options["quant_method"] = Method(options.get("quant_method"))
        build(layer, *args, **options)
        method.connect(layer)
    elif engine.asked_for():
        reason = f"SGLang has chosen {engine.backend_name()!r} in its place for this model"
        raise serving.refusal(options.get("prefix") or "the experts", reason)
    else:
        build(layer, *args, **options)


def _build_deepep_layer(build: Callable[..., None], layer: Any, *args: Any, **options: Any) -> None:
    build(layer, *args, **options)
    if isinstance(layer.quant_method, Method):
        engine.call_the_method(layer)


def _build_nvfp4_method(build: Callable[..., None], *args: Any, **options: Any) -> None:
    """Before Blackwell, SGLang loads these weights only for Marlin, which starts from the stored layout."""
    if engine.backend_name() != serving.NAME:
        return build(*args, **options)
    with engine.as_marlin():
        return build(*args, **options)
