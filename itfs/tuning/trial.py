"""A problem's stand-in for the tuner: the caller's weights, with inputs and an output of its own.

A warm-up call often has zeros for inputs and one expert for routing, which would neither show a
wrong tactic nor time a right one.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from itfs import reference
from itfs.abi import Dtype, Layout
from itfs.ops import checks, weights
from itfs.ops.gemm import call as gemm
from itfs.ops.moe import call as moe
from itfs.ops.sorting.checks import BUFFERS
from itfs.reference import cases
from itfs.runtime import calls
from itfs.runtime.problem import Choice, Problem
from itfs.tuning.timing import ColdTimer

_L2_FLUSH_BYTES = 256 << 20  # more than any cache, and long enough to read that the host stays ahead


class Trial:
    def __init__(self, problem: Problem) -> None:
        self._timer, self._is_moe = ColdTimer(problem.device, _L2_FLUSH_BYTES), problem.op == "moe"
        self._run: Callable[..., Tensor]
        if self._is_moe:
            self._run, self._case = moe.asm_moe, _moe_case(problem)
            self._want = reference.moe(**self._case)
        elif "a_scale" in problem.present():
            self._run = gemm.fp8_gemm if problem.sizes["layout"] == Layout.BATCHED else gemm.fp8_grouped_gemm
            self._case = _gemm_case(problem)
            self._want = reference.gemm(**self._case)
        else:
            self._run, self._case = gemm.mm_fp8, _mm_case(problem)
            self._want = reference.mm(**self._case)
        fp16 = problem.sizes["output_dtype" if self._is_moe else "out_dtype"] == Dtype.FP16
        self._out = torch.empty_like(self._want, dtype=torch.float16 if fp16 else torch.bfloat16)
        self._case["output" if self._is_moe else "out"] = self._out

    def can_judge(self) -> bool:
        """False for weights that are not loaded yet (zeros, NaN), or that saturate fp16."""
        if not 0 < self._want.abs().max().item() <= torch.finfo(self._out.dtype).max:
            return False
        # Saturation between a layer's two GEMMs shows as a bound that any result would pass.
        return not (self._is_moe and self._out.dtype == torch.float16 and self._bound_at_these_sizes > 0.5)

    def is_right(self, choice: Choice) -> bool:
        self._out.zero_()
        with calls.forced(*choice):
            error = reference.worst_row_error(self._run(**self._case), self._want)
        if not self._is_moe:
            return error <= reference.BOUND_GEMM
        return error <= reference.moe_bound(self._case) or error <= self._bound_at_these_sizes

    def microseconds(self, choice: Choice, repeats: int) -> float:
        """The median time of a call; on a GPU, with a cold L2."""
        with calls.forced(*choice):
            self._run(**self._case)
            return self._timer.microseconds(partial(self._run, **self._case), repeats)

    @cached_property
    def _bound_at_these_sizes(self) -> float:
        return reference.moe_bound(self._case, self._want)


def _moe_case(problem: Problem) -> dict[str, Any]:
    sizes, x = problem.sizes, problem.arguments["hidden_states"]
    written = ("output", "workspace", "a8", *BUFFERS)
    case = {name: value for name, value in problem.arguments.items() if name not in written}
    values = cases.Draw(problem.device, seed=0).normal(*x.shape)
    if x.dtype in checks.HALVES:
        case["hidden_states"] = values.to(x.dtype)
    else:
        block = (1, 128) if sizes["a8_scale_block_stride"] else None
        case["hidden_states"], case["a8_scale"] = weights.quantize(values, x.dtype, block)
    experts = sizes.get("global_experts", sizes["experts"])
    case |= cases.routing(sizes["tokens"], experts, sizes["topk"], device=problem.device)
    if (mask := case.get("expert_mask")) is not None:
        case["topk_ids"][0, 0] = (mask == 1).int().argmax()  # a few tokens might miss this rank
    return case


def _gemm_case(problem: Problem) -> dict[str, Any]:
    given, sizes = problem.arguments, problem.sizes
    values = cases.Draw(problem.device, seed=0).normal(*given["a"].shape)
    a, scale = weights.quantize(values, given["a"].dtype, (1, 128))
    case: dict[str, Any] = {
        "lhs": (a, torch.empty_like(given["a_scale"]).copy_(scale)),  # the caller's strides
        "rhs": (given["b"], given["b_scale"]),
    }
    m, groups, layout = sizes["m"], sizes["groups"], sizes["layout"]
    if layout == Layout.CONTIGUOUS:
        tile = torch.arange(m, device=problem.device) // 128
        case["m_indices"] = (tile * groups // checks.ceil_div(m, 128)).int()
    elif layout == Layout.MASKED:
        case["masked_m"] = torch.full_like(given["selector"], sizes.get("expected_m") or m)
    elif layout == Layout.OFFSETS:
        case["offsets"] = torch.arange(groups + 1, device=problem.device) * m // groups
    if "expected_m" in sizes:
        case["expected_m"] = sizes["expected_m"]
    return case


def _mm_case(problem: Problem) -> dict[str, Any]:
    a = problem.arguments["a"]
    values = weights.round_to(cases.Draw(problem.device, seed=0).normal(*a.shape), a.dtype)
    return {"a": values, "b": problem.arguments["b"], "alpha": a.shape[1] ** -0.5}
