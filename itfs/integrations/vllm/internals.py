"""Every name that the plugin takes from vLLM once it is chosen. For a new release of vLLM, start here."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any, TypeAlias

import torch

from itfs.integrations.serving import hooks_of
from itfs.integrations.vllm import TESTED

with hooks_of("vLLM", version("vllm"), TESTED):
    from vllm import envs
    from vllm.config import get_current_vllm_config_or_none
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe import config, modular_kernel, topk_weight_and_reduce
    from vllm.model_executor.layers.fused_moe.oracle import (
        base,
        fp8,
        int8,
        int_wna16,
        mxfp4,
        mxfp8,
        nvfp4,
        unquantized,
    )
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.fused_moe.router import base_router
    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
    from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts, SharedExpertsOrder
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.quantization import auto_awq, input_quant_fp8
    from vllm.model_executor.layers.quantization.online import requantization
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.model_executor.layers.utils import dispatch_unquantized_gemm
    from vllm.platforms import current_platform
    from vllm.triton_utils import tl as tl
    from vllm.triton_utils import triton as triton
    from vllm.utils import torch_utils

    ExpertsBase: TypeAlias = modular_kernel.FusedMoEExpertsModular
    PADDED = modular_kernel.FusedMoEActivationFormat.PaddedStandard
    BATCHED = modular_kernel.FusedMoEActivationFormat.BatchedExperts
    WEIGHT_IN_KERNEL = modular_kernel.RouterWeightApplication.GEMM1
    AlreadyReduced = topk_weight_and_reduce.TopKWeightAndReduceNoOP
    DispatcherReduces = topk_weight_and_reduce.TopKWeightAndReduceDelegate
    MoEConfig = config.FusedMoEConfig
    FP16_GUARD = config.RoutedScaleMode.OUTPUT_FP16_GUARD
    AwqConfig = auto_awq.AutoAWQConfig
    make_moe_kernel = base.make_moe_kernel
    is_requantization_source = requantization.is_requantization_source

    KNOWN_ROUTERS = (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter, CPURouter)
    NO_OVERLAP = SharedExpertsOrder.NO_OVERLAP
    padding_mask = base_router.get_moe_padding_mask
    PlainLinearMethod = UnquantizedLinearMethod

    LinearBase: TypeAlias = linear.Fp8BlockLinearKernel
    LINEAR_KERNELS = linear._POSSIBLE_FP8_BLOCK_KERNELS.setdefault(current_platform._enum, [])
    QuantFP8 = input_quant_fp8.QuantFP8
    register_operator = torch_utils.direct_register_custom_op

    # A selector returns a label and a class. The label decides how vLLM treats the weights, so each selector
    # has one that leaves them in their loaded layout and, where itfs keeps 16-bit activations, says so.
    SELECTORS = {
        unquantized.select_unquantized_moe_backend: unquantized.UnquantizedMoeBackend.TRITON,
        fp8.select_fp8_moe_backend: fp8.Fp8MoeBackend.OOT,
        int8.select_int8_moe_backend: int8.Int8MoeBackend.TRITON,
        int_wna16.select_wna16_moe_backend: int_wna16.WNA16MoEBackend.TRITON,
        mxfp4.select_mxfp4_moe_backend: mxfp4.Mxfp4MoeBackend.CPU,
        mxfp4.select_deepseek_v4_mxfp4_moe_backend: mxfp4.Mxfp4MoeBackend.CPU,
        mxfp8.select_mxfp8_moe_backend: fp8.Fp8MoeBackend.MARLIN,
        nvfp4.select_nvfp4_moe_backend: nvfp4.NvFp4MoeBackend.MARLIN,
    }
    FP8_LABEL, FP8_A16_LABEL = fp8.Fp8MoeBackend.OOT, fp8.Fp8MoeBackend.MARLIN
    INTEGERS_BY_CHANNEL_LABEL = int_wna16.WNA16MoEBackend.MARLIN  # the only one that vLLM allows for them

    convert_integers = int_wna16.convert_to_wna16_moe_kernel_format
    make_integer_kernel = int_wna16.make_wna16_moe_kernel
    convert_gpt_oss = mxfp4.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format
    convert_nvfp4 = nvfp4.convert_to_nvfp4_moe_kernel_format
    merge_tensor_scales = fp8_utils.process_fp8_weight_tensor_strategy_moe
    make_method = RoutedExperts._get_quant_method
    start_gate = GateLinear.__init__
    start_runner = MoERunner.__init__
    scale_output = MoERunner._maybe_apply_routed_scale_to_output

# Each is down_proj(act_fn(gate_up_proj(x))) with SiLU, times sigmoid(expert_gate(x)) if it has that.
_KNOWN_MLPS = {
    "vllm.model_executor.models.bailing_moe.BailingMLP",
    "vllm.model_executor.models.deepseek_v2.DeepseekV2MLP",
    "vllm.model_executor.models.ernie45_moe.Ernie4_5_MoeMLP",
    "vllm.model_executor.models.glm4_moe.Glm4MoeMLP",
    "vllm.model_executor.models.hy_v3.HYV3FeedForward",
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeMLP",
}


def current_backend() -> str | None:
    """The --moe-backend of the model that is being built."""
    current = get_current_vllm_config_or_none()
    return None if current is None else current.kernel_config.moe_backend


def run_as_operator(runner: Any) -> None:
    """Hides a layer's inside from torch.compile, as vLLM itself does on a GPU."""
    operators = torch.ops.vllm
    runner._forward_entry = operators.moe_forward_shared if runner.shared_experts else operators.moe_forward


def only_routes_and_computes(runner: Any) -> bool:
    """Whether nothing happens between the gate and the experts but the choice: no dispatch, no balancing."""
    parallel, routed = runner.moe_config.moe_parallel_config, runner.routed_experts
    return (
        type(runner) is MoERunner
        and type(routed).forward_modular is RoutedExperts.forward_modular
        and parallel.dp_size == parallel.pcp_size == 1
        and not parallel.is_sequence_parallel
        and runner.router.eplb_state is None
        and not runner._fse_fuse_gate
    )


def has_routing_of_its_own(router: Any) -> bool:
    names = ("custom_routing_function", "_hash_indices_table", "bias_vl")
    more_slots = getattr(router, "num_fused_shared_experts", 0) > 0
    return more_slots or any(getattr(router, name, None) is not None for name in names)


def records_routing(router: Any) -> bool:
    return getattr(router, "capture_fn", None) is not None or router._routing_replay_out is not None


def shared_mlp(runner: Any) -> Any:
    """The shared expert, if it is a known one and the runner only adds its result to the routed experts'."""
    if runner.shared_experts is None or get_current_vllm_config_or_none().lora_config is not None:
        return None
    mlp = runner.shared_experts._layer
    known = f"{type(mlp).__module__}.{type(mlp).__name__}" in _KNOWN_MLPS
    return mlp if known and runner.routed_input_transform is runner.routed_output_transform is None else None


def take_shared_mlp(runner: Any, mlp: Any) -> None:
    """The runner then expects one result, not two."""
    runner._forward_entry = torch.ops.vllm.moe_forward
    for layer in (mlp.gate_up_proj, mlp.down_proj):
        layer._cpu_skip_gemm_dispatch = True  # on the CPU, vLLM would repack the weight and free it


def side_branch(runner: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`function`, to be run on the second stream whenever vLLM would run a shared expert there."""
    return SharedExperts(function, runner.moe_config, runner.enable_dbo, lambda: False)


def replace_plain_gemm(layer: Any, gemm: Callable[..., torch.Tensor]) -> None:
    """Only torch's is replaced: not a --linear-backend, nor what vLLM has for float32 or batch invariance."""
    if getattr(layer.quant_method, "_gemm_impl", None) is dispatch_unquantized_gemm():
        layer.quant_method._gemm_impl = gemm


def is_hopper() -> bool:
    return current_platform.is_cuda() and current_platform.is_device_capability(90)


def batch_invariant() -> bool:
    return envs.VLLM_BATCH_INVARIANT
