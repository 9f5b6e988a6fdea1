"""Checks of the routing arguments, which asm_moe and moe_sorting share."""

import torch
from torch import Tensor

from itfs.limits import MAX_TOKENS, MAX_TOPK
from itfs.ops import checks
from itfs.runtime import memory


def routing_sizes(topk_ids: Tensor, topk_weight: Tensor) -> dict[str, int]:
    """Checks the routing, and returns the fields that describe it in the C ABI."""
    checks.dtype("topk_ids", topk_ids, (*checks.INDICES, torch.uint32))
    checks.dtype("topk_weight", topk_weight, checks.FLOATS)
    checks.rank("topk_ids", topk_ids, "tokens", "topk")
    tokens, topk = topk_ids.shape
    checks.size("The number of tokens (rows of topk_ids)", tokens, 0, MAX_TOKENS)
    checks.size("topk (columns of topk_ids)", topk, 1, MAX_TOPK)
    checks.shape("topk_weight", topk_weight, [tokens, topk], why=" to match topk_ids")
    return {
        "tokens": tokens,
        "topk": topk,
        "topk_ids_stride": checks.row_strides("topk_ids", topk_ids, aligned=False)[0],
        "topk_weight_stride": checks.row_strides("topk_weight", topk_weight, aligned=False)[0],
        "topk_ids_dtype": checks.dtype_code(topk_ids),
        "topk_weight_dtype": checks.dtype_code(topk_weight),
    }


def mask_sizes(expert_mask: Tensor | None) -> dict[str, int]:
    if expert_mask is not None:
        checks.dtype("expert_mask", expert_mask, (torch.bool, torch.int8, torch.uint8, *checks.INDICES))
        checks.rank("expert_mask", expert_mask, "global experts")
        checks.dense("expert_mask", expert_mask)
    return {"expert_mask_dtype": checks.dtype_code(expert_mask)}


def check_mask_values(expert_mask: Tensor, local_experts: int | None = None) -> None:
    """Reads the mask, so it is for the CPU only: on a GPU it would synchronise."""
    memory.require("expert_mask", expert_mask)
    values = expert_mask.tolist()
    if others := set(values) - {0, 1}:
        raise ValueError(
            f"expert_mask must hold only 0 and 1, got {min(others)}. "
            "For a map from global to local ids, pass expert_map >= 0."
        )
    if local_experts is not None and sum(values) != local_experts:
        raise ValueError(
            f"expert_mask must hold a 1 for each of w1's {local_experts} experts, got {sum(values)} ones."
        )
