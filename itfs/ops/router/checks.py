"""A router's contract, alone and in a layer: its fields in the C ABI, or an error that names an argument."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from itfs.abi import Scores
from itfs.limits import MAX_GLOBAL_EXPERTS, MAX_TOKENS, MAX_TOPK
from itfs.ops import checks
from itfs.runtime import memory
from itfs.runtime.problem import Problem

_SCORES = [known.name.lower() for known in Scores]


class Rule(NamedTuple):
    """All of a router but its bias."""

    topk: int
    scores: str
    groups: int
    top_groups: int
    group_top: int
    normalize: bool
    scale: float


def checked(rule: Rule) -> Rule:
    checks.size("topk", rule.topk, 1, MAX_TOPK)
    if rule.scores not in _SCORES:
        accepted = checks.one_of([repr(name) for name in _SCORES])
        raise ValueError(f"scores must be {accepted}, got {rule.scores!r}.")
    checks.size("groups", rule.groups, 1, MAX_GLOBAL_EXPERTS)
    checks.size("top_groups", rule.top_groups, 1, rule.groups)
    checks.size("group_top", rule.group_top, 1, MAX_GLOBAL_EXPERTS)
    normalize = bool(checks.flag("normalize", rule.normalize))
    return rule._replace(normalize=normalize, scale=checks.positive("scale", rule.scale))


def check_experts(rule: Rule, bias: Tensor | None, experts: int) -> None:
    """Checks that the router can choose among so many experts."""
    if bias is not None:
        checks.dtype("selection_bias", bias, checks.FLOATS)
        checks.shape("selection_bias", bias, [experts], why=", one for each expert")
        checks.dense("selection_bias", bias)
    if experts % rule.groups:
        raise ValueError(f"groups must divide the {experts} experts, got {rule.groups}.")
    size = experts // rule.groups
    checks.size("group_top", rule.group_top, 1, size)
    if rule.topk > rule.top_groups * size:
        raise ValueError(
            f"topk must be at most the {rule.top_groups * size} experts that the router chooses among, "
            f"got {rule.topk}."
        )


def router_sizes(rule: Rule, tensors: Mapping[str, Any]) -> dict[str, Any]:
    logits, bias, padding = tensors["logits"], tensors.get("selection_bias"), tensors.get("padding")
    checks.dtype("logits", logits, checks.FLOATS)
    checks.rank("logits", logits, "tokens", "experts")
    tokens, experts = logits.shape
    checks.size("The number of tokens (rows of logits)", tokens, 0, MAX_TOKENS)
    checks.size("The number of experts (columns of logits)", experts, 1, MAX_GLOBAL_EXPERTS)
    check_experts(rule, bias, experts)
    if padding is not None:
        checks.dtype("padding", padding, [torch.bool])
        checks.shape("padding", padding, [tokens], [tokens, 1], why=", one for each token")
        checks.dense("padding", padding)
    return {
        "tokens": tokens,
        "topk": rule.topk,
        "logits_stride": checks.row_strides("logits", logits, aligned=False)[0],
        "logits_dtype": checks.dtype_code(logits),
        "selection_bias_dtype": checks.dtype_code(bias),
        "router_scores": Scores[rule.scores.upper()],
        "router_groups": rule.groups,
        "router_top_groups": rule.top_groups,
        "router_group_top": rule.group_top,
        "router_normalize": rule.normalize,
        "router_scale": rule.scale,
    }


def router_problem(rule: Rule, logits: Tensor, bias: Tensor | None, padding: Tensor | None) -> Problem:
    tensors = {"logits": logits, "selection_bias": bias, "padding": padding}
    device = checks.same_device(tensors, required=["logits"])
    sizes = router_sizes(rule, tensors) | {"experts": logits.shape[1]}
    memory.require_all(tensors)
    return Problem("router", "", device, tensors, sizes)
