"""itfs as vLLM's experts: one class for rows of tokens, and one for the batched form of its dispatchers."""

from typing import Any

import torch
from torch import Tensor

import itfs
from itfs.integrations.serving import Rebuilt, announce, announce_block, refusal, refusing
from itfs.integrations.vllm import internals, logger
from itfs.ops.moe.batched import batched_moe

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_FORMATS = {"int4": "uint4"}  # where vLLM's name is not ours


def gate_of(activation: str, numbers: Any) -> Any:
    """The `Gate` for one of vLLM's activations, with vLLM's defaults."""
    limit = numbers.clamp_limit or None
    if activation == "swigluoai":
        return itfs.Gate(limit=limit or 7, alpha=1.702, up_offset=1)
    if activation == "swigluoai_uninterleave":
        return itfs.Gate(limit=limit, alpha=numbers.alpha, up_offset=numbers.beta)
    if activation == "swiglustep":
        return itfs.Gate(limit=limit or 7, limit_after=True)
    if activation == "situ":
        up_cap = numbers.activation_situ_linear_beta
        return itfs.Gate(soft_caps=(numbers.activation_situ_beta, up_cap if up_cap and up_cap > 0 else None))
    return itfs.Gate(activation.removesuffix("_no_mul"), limit=limit)


def weights_of(values: Tensor, quantised: Any, interleaved: bool = False, halves: bool = False) -> Any:
    """`quantised` is vLLM's description of `values`. With `halves`, they are a gate's rows and then up's."""
    scale, shape = quantised.scale, quantised.shape
    if scale is None:
        return itfs.Weights(values, interleaved=interleaved)
    name = _FORMATS.get(quantised.dtype, quantised.dtype) if isinstance(quantised.dtype, str) else None
    if values.dtype in _FP8 and scale.dtype == torch.uint8:
        name = "mxfp8"
    blocks = tuple(shape) if shape is not None and min(shape) > 1 else None
    return itfs.Weights(
        values,
        scale,
        format=name,
        block_shape=blocks,
        zero_point=quantised.zp,
        global_scale=quantised.alpha_or_gscale if name == "nvfp4" else None,
        interleaved=interleaved,
        split_scales=halves and blocks is not None,
    )


class _Base(internals.ExpertsBase):
    """Scratch comes from torch's allocator on each call, so vLLM's profiling run counts it."""

    routed_scale = 1.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layer = Rebuilt(self._build)

    def process_weights_after_loading(self, layer: Any) -> None:
        # The result is not kept: while weights are reloaded, these tensors are temporary copies.
        with refusing(layer.layer_name):
            moe = self._build(layer.w13_weight, layer.w2_weight, layer.activation)
            moe.workspace_size(1, self.moe_config.experts_per_token)

    def _build(
        self,
        w1: Tensor,
        w2: Tensor,
        activation: Any,
        expert_map: Tensor | None = None,
        on_input: bool = False,
        router: Any = None,
        shared: Any = None,
    ) -> Any:
        quant = self.quant_config
        if self.moe_config.has_bias and quant.w1_bias is None:
            raise ValueError("vLLM does not pass on the experts' biases with this quantisation")
        interleaved = activation.value == "swigluoai"
        first = weights_of(w1, quant._w1, interleaved, halves=activation.is_gated and not interleaved)
        a16 = quant.quant_dtype is None or first.format == "mxfp4"
        moe = itfs.MoE(
            first,
            weights_of(w2, quant._w2),
            activation=gate_of(activation.value, self.activation_config),
            w1_bias=quant.w1_bias,
            w2_bias=quant.w2_bias,
            expert_map=expert_map,
            a16=a16,
            batch_invariant=internals.batch_invariant(),
            weight_on_input=on_input,
            routed_scale=self.routed_scale,
            router=router,
            shared=shared,
        )
        announce(logger.info, first, w1.device, a16)
        announce_block(logger.info, router, shared)
        return moe

    @property
    def post_gemm2_hook(self) -> None:
        return None

    @post_gemm2_hook.setter
    def post_gemm2_hook(self, hook: Any) -> None:
        if hook is not None:
            raise refusal("this model", "it works on each expert's output before their sum")

    @staticmethod
    def prepare_mxfp4_weights(layer: Any, *loaded: Any) -> tuple[Any, ...]:
        return loaded[:6]

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        return activation_key if weight_key is not None and weight_key.dtype in (*_FP8, torch.int8) else None

    @staticmethod
    def _supports_parallel_config(parallel: Any) -> bool:
        """These dispatchers hand over weights or activations in the layouts of their own kernels."""
        return not (
            parallel.use_moonep_kernels or parallel.use_mori_epv1_kernels or parallel.use_passthrough_all2all
        )

    @staticmethod
    def _checked_with_the_weights(*_: Any) -> bool:
        return True

    _supports_current_device = _supports_quant_scheme = _supports_activation = _checked_with_the_weights
    _supports_no_act_and_mul = _supports_expert_bias = _supports_batch_invariance = _checked_with_the_weights


class ItfsExperts(_Base):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.routed_scale = getattr(self.moe_config, "itfs_routed_scale", 1.0)
        # The kernels quantise their input themselves, but DeepEP sends half the bytes if it comes as FP8.
        deep_ep = self.moe_config.use_deepep_ht_kernels or self.moe_config.use_deepep_v2_kernels
        self._takes_fp8 = deep_ep and self.quant_dtype in _FP8 and self.block_shape == [128, 128]

    @property
    def expects_unquantized_inputs(self) -> bool:
        return not self._takes_fp8

    @staticmethod
    def activation_format() -> Any:
        return internals.PADDED

    def router_weight_application(self) -> Any:
        return internals.WEIGHT_IN_KERNEL

    def finalize_weight_and_reduce_impl(self) -> Any:
        return internals.AlreadyReduced()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        moe = self.layer(w1, w2, activation, expert_map, apply_router_weight_on_input)
        moe(hidden_states, topk_weights, topk_ids, x_scale=a1q_scale, output=output)


class ItfsBatchedExperts(_Base):
    """The dispatcher routes, and applies the routing weights. Rows past an expert's count are not touched."""

    @staticmethod
    def activation_format() -> Any:
        return internals.BATCHED

    def finalize_weight_and_reduce_impl(self) -> Any:
        return internals.DispatcherReduces()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, global_experts: int, local_experts: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (local_experts, M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        a1q_scale: Tensor | None,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        experts, rows = hidden_states.shape[:2]
        # Every rank is taken to send as many tokens as this one does, spread evenly.
        expected = -(-topk_ids.numel() * self.num_dispatchers // global_num_experts)
        batched_moe(
            self.layer(w1, w2, activation),
            hidden_states,
            expert_tokens_meta.expert_num_tokens[:experts],
            x_scale=None if a1q_scale is None else a1q_scale.expand(experts, rows, -1),
            expected_rows=min(expected, rows),
            output=output,
        )
