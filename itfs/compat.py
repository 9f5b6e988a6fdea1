"""The operations under the names and argument orders of DeepGEMM, FlashInfer and vLLM."""

from enum import Enum
from typing import Any

import torch
from torch import Tensor

from itfs.ops import checks
from itfs.ops.gemm.call import Scaled, fp8_gemm, fp8_grouped_gemm, mm_fp8
from itfs.ops.moe.call import asm_moe

__all__ = [
    "fp8_gemm_nt",
    "fused_experts",
    "gemm_fp8_fp8_bf16_nt",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "trtllm_low_latency_gemm",
]

# The parts of vLLM's FusedMoEQuantConfig that change the result in a way that asm_moe can't.
_UNSUPPORTED_FIELDS = (
    *("w1_zp", "w2_zp", "ocp_mx_scheme", "use_int4_w4a16", "is_scale_transposed"),
    *("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"),
)


def gemm_fp8_fp8_bf16_nt(lhs: Scaled, rhs: Scaled, out: Tensor) -> None:
    fp8_gemm(lhs, rhs, out)


def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
    lhs: Scaled, rhs: Scaled, out: Tensor, m_indices: Tensor
) -> None:
    fp8_grouped_gemm(lhs, rhs, out, m_indices=m_indices)


def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Scaled, rhs: Scaled, out: Tensor, masked_m: Tensor, expected_m: int
) -> None:
    fp8_grouped_gemm(lhs, rhs, out, masked_m=masked_m, expected_m=expected_m)


fp8_gemm_nt = gemm_fp8_fp8_bf16_nt
m_grouped_fp8_gemm_nt_contiguous = m_grouped_gemm_fp8_fp8_bf16_nt_contiguous
m_grouped_fp8_gemm_nt_masked = m_grouped_gemm_fp8_fp8_bf16_nt_masked


def trtllm_low_latency_gemm(A: Tensor, B: Tensor, global_scale: Tensor, out: Tensor) -> None:
    mm_fp8(A, B, global_scale, out=out)


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str | Enum = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
) -> Tensor:
    """vLLM 0.35's fused_experts. `expert_map` holds each global expert's local id, or -1."""
    if apply_router_weight_on_input:
        raise ValueError("apply_router_weight_on_input must be False: itfs weights each expert's output.")
    for name, tensor in (("w1", w1), ("w2", w2), ("topk_ids", topk_ids)):
        checks.is_tensor(name, tensor)
    if w1.dtype in (torch.uint8, torch.int32, torch.uint32):
        raise TypeError(f"w1 must be 16-bit, FP8 or int8: vLLM's packed formats ({w1.dtype}) are not read.")
    if expert_map is not None:
        topk_ids = _local_ids(topk_ids, expert_map, global_num_experts)
    options = {} if quant_config is None else _quant_options(quant_config)
    activation = _activation_name(activation, w1, w2)
    return asm_moe(hidden_states, w1, w2, topk_weights, topk_ids, activation=activation, **options)


def _activation_name(activation: Any, w1: Tensor, w2: Tensor) -> str:
    """vLLM's name says whether the layer is gated; for asm_moe the weights do."""
    name = str(getattr(activation, "value", activation)).lower()
    rows_for_each_column = 1 if name.endswith("_no_mul") else 2
    if w1.ndim == w2.ndim == 3 and w1.shape[1] != rows_for_each_column * w2.shape[2]:
        raise ValueError(
            f"activation {name!r} needs w1 to have {rows_for_each_column * w2.shape[2]} rows, "
            f"got {list(w1.shape)}. Ungated activations end in _no_mul."
        )
    return name.removesuffix("_no_mul")


def _local_ids(topk_ids: Tensor, expert_map: Tensor, global_num_experts: int) -> Tensor:
    checks.same_device({"topk_ids": topk_ids, "expert_map": expert_map}, required=())
    checks.dtype("topk_ids", topk_ids, checks.INDICES)
    checks.dtype("expert_map", expert_map, checks.INDICES)
    checks.rank("expert_map", expert_map, "global experts")
    count = expert_map.shape[0] if global_num_experts == -1 else global_num_experts
    checks.size("global_num_experts (at most the length of expert_map)", count, 1, expert_map.shape[0])
    inside = topk_ids.clamp(0, count - 1)
    return torch.where(inside == topk_ids, expert_map[inside], -1)


def _quant_options(config: Any) -> dict[str, Any]:
    if not hasattr(config, "w1_scale"):
        raise TypeError(f"quant_config must be vLLM's FusedMoEQuantConfig, got {type(config).__name__}.")
    for field in _UNSUPPORTED_FIELDS:
        if (value := getattr(config, field, None)) is not None and value is not False:
            raise ValueError(f"quant_config.{field} must not be set: itfs can't compute that.")
    if config.quant_dtype not in (None, *checks.BYTES):
        raise ValueError(f"quant_config.quant_dtype must be FP8, int8 or None, got {config.quant_dtype!r}.")
    # a1_scale and a2_scale only calibrate the activations' rounding, which asm_moe does for each block.
    return {
        "fc1_scale": config.w1_scale,
        "fc2_scale": config.w2_scale,
        "a16": config.quant_dtype is None,
        "block_shape": config.block_shape,
        "w1_bias": config.w1_bias,
        "w2_bias": config.w2_bias,
    }
