"""Every name that the plugin takes from vLLM once it is chosen. For a new release of vLLM, start here."""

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
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.quantization import auto_awq, input_quant_fp8
    from vllm.model_executor.layers.quantization.online import requantization
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.platforms import current_platform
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
    start_runner = MoERunner.__init__
    scale_output = MoERunner._maybe_apply_routed_scale_to_output


def current_backend() -> str | None:
    """The --moe-backend of the model that is being built."""
    current = get_current_vllm_config_or_none()
    return None if current is None else current.kernel_config.moe_backend


def run_as_operator(runner: Any) -> None:
    """Hides a layer's inside from torch.compile, as vLLM itself does on a GPU."""
    operators = torch.ops.vllm
    runner._forward_entry = operators.moe_forward_shared if runner.shared_experts else operators.moe_forward


def batch_invariant() -> bool:
    return envs.VLLM_BATCH_INVARIANT
