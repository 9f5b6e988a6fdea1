"""What the plugin takes from SGLang once it is chosen. A new release of SGLang is followed here."""

from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import msgspec
import torch
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe import topk as routers
from sglang.srt.layers.moe import utils as moe
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner, register_moe_runner_core
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPLLCombineInput, DeepEPNormalCombineInput
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import BypassedTopKOutput
from sglang.srt.layers.quantization.awq.awq import is_layer_skipped_awq
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend, per_token_group_quant_fp8
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.layers.quantization.utils import get_dynamic_override
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import (
    is_in_tc_piecewise_cuda_graph,
)
from sglang.srt.runtime_context import get_exec, get_model, get_server_args
from sglang.srt.utils import is_cuda
from sglang.srt.utils.aiter import use_aiter

from itfs.integrations.serving import NAME

__all__ = [
    "BypassedTopKOutput",
    "DeepEPLLCombineInput",
    "DeepEPNormalCombineInput",
    "DispatchMoeRunnerCore",
    "Fp8LinearMethod",
    "FusedMoEMethodBase",
    "MoeRunner",
    "StandardCombineInput",
    "UnquantizedFusedMoEMethod",
    "per_token_group_quant_fp8",
    "register_moe_runner_core",
]

BUILD_MODEL = "sglang.srt.model_loader.loader._initialize_model"
BUILD_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__"
BUILD_DEEPEP_LAYER = "sglang.srt.layers.moe.ep_moe.layer.DeepEPMoE.__init__"
BUILD_NVFP4_METHOD = "sglang.srt.layers.quantization.modelopt_quant.ModelOptNvFp4FusedMoEMethod.__init__"

# These models' blocks lay the experts out for kernels of their own.
_BLOCKS_WITH_OWN_KERNELS = {"InklingMoE", "Inkling2MoE"}
# These multiply the experts' sum by routed_scaling_factor themselves, except on NVIDIA GPUs.
_BLOCKS_THAT_SCALE = {"DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock", "MiniCPM5Moe"}
# These pass what their top-k returns to their experts, without looking at it.
_BLOCKS_THAT_PASS_ON = {
    *("DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock", "GptOssSparseMoeBlock"),
    *("GraniteMoeMoE", "MiniMaxM2MoE", "MixtralMoE", "Qwen2MoeSparseMoeBlock", "Qwen3MoeSparseMoeBlock"),
}
# These dispatchers send FP8 activations, whatever the layer asks for, unless their switch is set.
_BF16_SWITCHES = {"mooncake": "SGLANG_MOONCAKE_EP_BF16_DISPATCH", "nixl": "SGLANG_NIXL_EP_BF16_DISPATCH"}
DISPATCHERS = ("none", "deepep", *_BF16_SWITCHES)


def backend() -> Any:
    return moe.resolve_moe_runner_backend(NAME)


def backend_name() -> str:
    """The back end of the model that is being built. A draft model may have its own."""
    return moe.get_moe_runner_backend().value


def asked_for() -> bool:
    """Whether the user named itfs for the model that is being built, whatever SGLang made of that."""
    arguments = get_server_args()
    own = arguments.speculative_moe_runner_backend if moe.is_draft_moe_model() else None
    return (own or arguments.moe_runner_backend) == NAME


def as_marlin() -> AbstractContextManager[Any]:
    marlin = msgspec.structs.replace(moe.current_moe_backends(), runner_backend=moe.MoeRunnerBackend.MARLIN)
    return get_model().override(moe_backends=marlin)


def allow_finer_blocks(method: Any) -> None:
    """SGLang splits the FP8 blocks that straddle two ranks only for Triton, whose layout is also ours."""
    method._resolve_moe_runner_backend = lambda: moe.MoeRunnerBackend.TRITON


def compressed_tensors_scheme(layer: Any) -> dict[str, Any] | None:
    return layer.quant_config._get_moe_scheme_dict(layer, layer.layer_name)


def int4_config(layer: Any) -> dict[str, Any] | None:
    """What SGLang has kept of a GPTQ or AWQ configuration. None if that leaves this layer out."""
    config = layer.quant_config
    kept = {"bits": config.weight_bits, "group_size": config.group_size}
    if config.get_name() == "awq":
        kept |= {"zero_point": config.zero_point}
    elif config.get_name() == "gptq":
        kept |= {"sym": config.is_sym, "desc_act": config.desc_act, "dynamic": config.dynamic}
        kept |= {"checkpoint_format": config.checkpoint_format}
    else:
        kept = config.full_config | kept
    left_out = getattr(config, "modules_to_not_convert", None) or []
    rules = SimpleNamespace(dynamic=kept.get("dynamic") or {})
    own = get_dynamic_override(rules, f"{layer.layer_name}.0.down_proj")
    if own is False or is_layer_skipped_awq(
        layer.layer_name, modules_to_not_convert=left_out, quant_config=config
    ):
        return None
    return kept | (own or {})


def forbid_updates(layer: Any, reason: str) -> None:
    layer._derived_weight_cache_error = reason


def deterministic() -> bool:
    return get_exec().deterministic.enable_deterministic_inference


def is_hopper() -> bool:
    return is_cuda() and torch.cuda.get_device_capability()[0] == 9


def dense_backend_is_auto() -> bool:
    return get_fp8_gemm_runner_backend().is_auto()


def has_own_kernels(block: Any) -> bool:
    """A block that keeps its experts as a plain list never meets a back end either."""
    listed = isinstance(getattr(block, "experts", None), torch.nn.ModuleList)
    return listed or _is_one_of(block, _BLOCKS_WITH_OWN_KERNELS)


def scales_the_sum(block: Any) -> bool:
    """Whether the model's `block` sees to routed_scaling_factor, so that its experts must not."""
    return (
        dispatcher_name() != "none"
        or use_aiter()
        or (not is_cuda() and _is_one_of(block, _BLOCKS_THAT_SCALE))
    )


def plain_topk(block: Any) -> Any:
    """The block's top-k, if only its experts ever see the choice."""
    topk: Any = getattr(block, "topk", None)
    plain = (
        type(block).__name__ in _BLOCKS_THAT_PASS_ON
        and type(topk) is routers.TopK
        and dispatcher_name() == "none"
        and get_exec().moe.expert_distribution_recorder_mode is None
        and not (topk.enable_waterfill or use_aiter())
        and not (routers.is_expert_remapping_enabled() or routers.routing_simulation_enabled())
    )
    return topk if plain else None


def needs_the_ids(topk: Any) -> bool:
    """Whether in this step SGLang would mask, map or record the chosen ids, or trace the choice."""
    if torch.compiler.is_compiling() or is_in_tc_piecewise_cuda_graph():
        return True
    uses = (*topk.routing_inputs(), routers._resolve_dp_real_rows(), routers.get_global_experts_capturer())
    return any(use is not None for use in uses)


def dispatcher_name() -> str:
    return moe.get_moe_a2a_backend().value


def take_expert_map(layer: Any) -> Any:
    """Stops the standard dispatcher from mapping ids, in launches of its own, and returns its map."""
    layer.dispatcher.skip_local_expert_mapping = True
    return layer.dispatcher._build_local_expert_mapping()


def choose_dispatch_dtype(layer: Any, takes_fp8: bool) -> None:
    # On Blackwell, FP8 activations come with their scales packed for DeepGEMM.
    fp8 = takes_fp8 and not deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0
    switch = _BF16_SWITCHES.get(dispatcher_name())
    if switch and not fp8 and not getattr(envs, switch).get():
        raise ValueError(f"it needs 16-bit activations from {dispatcher_name()}, so set {switch}=1")
    layer.dispatcher.set_quant_config({"dispatcher_output_dtype": "fp8" if fp8 else "bf16"})


def call_the_method(deepep_layer: Any) -> None:
    """Without this flag, the layer runs kernels of its own choice in place of its quantisation method's."""
    deepep_layer.deprecate_flag = True


def _is_one_of(block: Any, names: set[str]) -> bool:
    return any(cls.__name__ in names for cls in type(block).__mro__)
