"""Runs vLLM's whole block as one call: from the logits, and with the shared expert.

Each of the two is taken only if itfs computes exactly what vLLM's code would. Otherwise it stays with vLLM.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import itfs
from itfs.integrations.serving import Rebuilt, known_router
from itfs.integrations.vllm import internals
from itfs.integrations.vllm.experts import ItfsExperts
from itfs.integrations.vllm.linear import ItfsLinear


class Block:
    """Stands in for a runner's `_forward_impl`, which vLLM hides from torch.compile."""

    def __init__(self, runner: Any, mlp: Any) -> None:
        self._runner, self._mlp, self._vllms = runner, mlp, runner._forward_impl
        self._router = Rebuilt(_router_of)
        self._shared = Rebuilt(_shared_of)
        # These two may run on vLLM's second stream: a shared expert that it keeps, or the gate of ours.
        self._kept = runner.shared_experts if mlp is None else None
        self._gate = None
        if getattr(mlp, "expert_gate", None) is not None:
            self._gate = internals.side_branch(runner, lambda x: mlp.expert_gate(x)[0].sigmoid())

    def __call__(self, x: Tensor, logits: Tensor, shared_x: Tensor | None, input_ids: Tensor | None) -> Any:
        theirs = self._runner.router
        router = None
        if not internals.records_routing(theirs):
            router = self._router(theirs, getattr(theirs, "e_score_correction_bias", None))
        if router is None and self._mlp is None:
            return self._vllms(x, logits, shared_x, input_ids)
        shared, y = _beside(self._kept, shared_x, lambda: self._experts(router, x, logits, input_ids))
        return y if shared is None else (shared, y)

    def _experts(self, router: Any, x: Tensor, given: Tensor, input_ids: Tensor | None) -> Tensor:
        runner, routed = self._runner, self._runner.routed_experts
        weight, logits = _beside(self._gate, x, lambda: given if runner.gate is None else runner.gate(x)[0])
        moe = routed.quant_method.moe_kernel.fused_experts.layer(
            routed.w13_weight,
            routed.w2_weight,
            routed.activation,
            routed.expert_map,
            routed.apply_router_weight_on_input,
            router,
            None if self._mlp is None else self._shared(*_tensors_of(self._mlp)),
        )
        if router is not None:
            padding = internals.padding_mask(len(x)) if runner.router.masks_padding else None
            return moe(x, logits=logits, shared_weight=weight, padding=padding)
        return moe(x, *runner.router.select_experts(x, logits, input_ids=input_ids), shared_weight=weight)


def attach(runner: Any, scales_the_sum: bool) -> None:
    """`scales_the_sum` says that the experts apply routed_scaling_factor, so that the runner does not."""
    experts = getattr(runner.routed_experts.quant_method, "experts_cls", None)
    if experts is not ItfsExperts or not internals.only_routes_and_computes(runner):
        return
    mlp = internals.shared_mlp(runner) if scales_the_sum else None
    if mlp is not None and _is_like_a_routed_expert(mlp, runner.routed_experts):
        internals.take_shared_mlp(runner, mlp)
    else:
        mlp = None
    runner._forward_impl = Block(runner, mlp)


def _beside(branch: Any, x: Any, work: Callable[[], Tensor]) -> tuple[Tensor | None, Tensor]:
    """Returns branch(x) and work(). With few tokens on a GPU, they run at the same time."""
    if branch is None:
        return None, work()
    overlapping = branch.maybe_forward_async(x)
    result = work()
    if overlapping:
        branch.wait()
    else:
        branch(x, internals.NO_OVERLAP)
    return branch.output, result


def _router_of(theirs: Any, bias: Tensor | None) -> Any:
    if type(theirs) not in internals.KNOWN_ROUTERS or internals.has_routing_of_its_own(theirs):
        return None
    grouped = getattr(theirs, "use_grouped_topk", type(theirs) is internals.GroupedTopKRouter)
    groups, top_groups = (theirs.num_expert_group, theirs.topk_group) if grouped else (1, 1)
    scale = getattr(theirs, "routed_scaling_factor", 1.0)
    # vLLM's plain softmax on the CPU ignores these two.
    plain_on_cpu = type(theirs) is internals.CPURouter and not grouped and theirs.scoring_func == "softmax"
    if plain_on_cpu and (bias is not None or scale != 1):
        return None
    return known_router(
        theirs.top_k,
        theirs.global_num_experts,
        theirs.scoring_func,
        bias,
        groups,
        top_groups,
        theirs.renormalize,
        scale,
    )


def _is_like_a_routed_expert(mlp: Any, routed: Any) -> bool:
    """Only then does it run in the same launches. Any other is faster on vLLM's second stream."""
    config = routed.moe_config
    if (
        routed.activation.value != "silu"
        or config.swiglu_limit
        or config.has_bias
        or routed.apply_router_weight_on_input
        or mlp.down_proj.reduce_results
    ):
        return False
    for linear, prefix in ((mlp.gate_up_proj, "w13"), (mlp.down_proj, "w2")):
        # vLLM's other methods and kernels may rearrange the weights once they are loaded.
        if type(linear.quant_method) is internals.PlainLinearMethod:
            names = ["weight"]
        elif isinstance(getattr(linear.quant_method, "fp8_linear", None), ItfsLinear):
            names = ["weight", "weight_scale_inv"]
        else:
            return False
        for name in names:
            one, stack = getattr(linear, name, None), getattr(routed, f"{prefix}_{name}", None)
            if one is None or stack is None or (one.shape, one.dtype) != (stack.shape[1:], stack.dtype):
                return False
    return mlp.gate_up_proj.bias is None and mlp.down_proj.bias is None


def _tensors_of(mlp: Any) -> list[Tensor | None]:
    linears = mlp.gate_up_proj, mlp.down_proj
    return [getattr(linear, name, None) for linear in linears for name in ("weight", "weight_scale_inv")]


def _shared_of(w1: Tensor, w1_scale: Tensor | None, w2: Tensor, w2_scale: Tensor | None) -> tuple[Any, Any]:
    if w1_scale is None or w2_scale is None:
        return itfs.Weights(w1[None]), itfs.Weights(w2[None])
    return (
        itfs.Weights(w1[None], w1_scale[None], block_shape=(128, 128), split_scales=True),
        itfs.Weights(w2[None], w2_scale[None], block_shape=(128, 128)),
    )
