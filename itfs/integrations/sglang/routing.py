"""Has a block's top-k hand its logits to the experts, if itfs's router would choose what SGLang's does."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from itfs.integrations.serving import known_router
from itfs.integrations.sglang import engine


def take_logits(block: Any, layer: Any) -> None:
    topk = engine.plain_topk(block)
    if topk is None or not _weighs_shared_slots_by_one(topk.topk_config, layer):
        return
    if router_of(topk.topk_config, layer) is not None:
        layer.quant_method.topk_config = topk.topk_config
        topk.forward = partial(_hand_over, topk, topk.forward)


def router_of(config: Any, layer: Any) -> Any:
    grouped, bias = config.use_grouped_topk, config.correction_bias
    # With a bias, SGLang's grouped routers always use the sigmoid. Its plain softmax may drop the bias.
    scores = "sigmoid" if grouped and bias is not None else config.scoring_func
    if config.custom_routing_function is not None or (scores == "softmax" and bias is not None):
        return None
    scale = config.routed_scaling_factor if config.apply_routed_scaling_factor_on_output else None
    return known_router(
        config.top_k - config.num_shared_topk_slots,
        layer.num_experts - layer.num_fused_shared_experts,
        scores,
        bias,
        config.num_expert_group if grouped else 1,
        config.topk_group if grouped else 1,
        config.renormalize,
        1.0 if scale is None else scale,
    )


def _weighs_shared_slots_by_one(config: Any, layer: Any) -> bool:
    """If SGLang has made the shared expert one more slot, its weight must just cancel the routed scale."""
    slots = layer.num_fused_shared_experts
    if slots == config.num_shared_topk_slots == 0:
        return True
    return (
        slots == config.num_shared_topk_slots == 1
        and layer.moe_ep_size == 1
        and not layer.with_bias
        and not layer.moe_runner_config.apply_router_weight_on_input
        and layer.quant_method.scales_the_sum
        and config.correction_bias is not None
        and config.renormalize
        and not config.apply_routed_scaling_factor_on_output
        and config.fused_shared_experts_scaling_factor in (None, 1)
        and config.routed_scaling_factor == layer.moe_runner_config.routed_scaling_factor
    )


def _hand_over(topk: Any, sglangs: Callable[..., Any], *arguments: Tensor, **options: Any) -> Any:
    if options or len(arguments) != 2 or engine.needs_the_ids(topk):
        return sglangs(*arguments, **options)
    return engine.BypassedTopKOutput(*arguments, topk.topk_config)
