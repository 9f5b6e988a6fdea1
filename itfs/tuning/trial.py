"""A problem's stand-in for the tuner: the caller's weights, with inputs and an output of its own.

A warm-up call often has zeros for inputs and one expert for routing, which would neither show a
wrong tactic nor time a right one.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from itfs import reference
from itfs.abi import Dtype, Layout
from itfs.ops import checks, weights
from itfs.ops.gemm import call as gemm
from itfs.ops.moe.launch import run_moe
from itfs.ops.sorting.checks import BUFFERS
from itfs.reference import cases
from itfs.runtime import calls
from itfs.runtime.problem import DEFAULT, Choice, Problem
from itfs.tuning import timing

# Weights that are read between two uses of the same ones. It is twice the largest cache: an L2 of 128 MiB
# on NVIDIA, and a last level of 256 MiB on AMD.
_COLD_BYTES = (512 if torch.version.hip else 256) << 20
_MOST_CALLS = 128  # in a graph. Weights so small that they need more stay partly in the cache
_SHORTEST_GRAPH_MICROSECONDS = 600  # hides the gap between two replays
_LONGEST_BURST_MICROSECONDS = 40_000  # a slow call gets fewer repeats

Case = dict[str, Any]


class Trial:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._device, self._is_moe = problem, problem.device, problem.op == "moe"
        self._run: Callable[..., Tensor]
        self._reference: Callable[..., Tensor]
        if self._is_moe:
            self._run, self._reference, self._case = run_moe, reference.moe, _moe_case(problem)
            shape = problem.arguments["hidden_states"].shape
        else:
            if "a_scale" in problem.present():
                is_batched = problem.sizes["layout"] == Layout.BATCHED
                self._run = gemm.fp8_gemm if is_batched else gemm.fp8_grouped_gemm
                self._reference, self._case = reference.gemm, _gemm_case(problem)
            else:
                self._run, self._reference, self._case = gemm.mm_fp8, reference.mm, _mm_case(problem)
            shape = (*problem.arguments["a"].shape[:-1], problem.sizes["n"])
        fp16 = problem.sizes["output_dtype" if self._is_moe else "out_dtype"] == Dtype.FP16
        self._out = torch.empty(shape, dtype=torch.float16 if fp16 else torch.bfloat16, device=self._device)
        self._case["output" if self._is_moe else "out"] = self._out
        self._sequences: dict[int, list[timing.Call]] = {}  # by seed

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

    def microseconds(self, choices: Sequence[Choice], repeats: int, seed: int = 0) -> list[float]:
        """A call's median time with each choice. Another `seed` gives other routing, on a rested GPU."""
        length, estimate = self._length_and_estimate
        if seed not in self._sequences:
            self._sequences[seed] = self._sequence(length, seed)
        recordings = [self._record(choice, self._sequences[seed]) for choice in choices]
        affordable = int(_LONGEST_BURST_MICROSECONDS / (len(choices) * length * estimate))
        if seed:
            timing.rest(self._device)
        times = timing.microseconds(recordings, self._device, min(repeats, max(affordable, 3)))
        return [time / length for time in times]

    def _record(self, choice: Choice, sequence: Sequence[timing.Call]) -> timing.Call:
        with calls.forced(*choice):
            return timing.record(sequence, self._device)

    @cached_property
    def _length_and_estimate(self) -> tuple[int, float]:
        """How many calls are timed together, and the microseconds that one takes by default."""
        sizes, copies = self._problem.sizes, len(self._weight_copies)
        experts = sizes.get("global_experts", sizes.get("experts", 0))
        is_routed = self._is_moe and "counts" not in self._problem.present()
        share_read = min(1, sizes["tokens"] * sizes["topk"] / experts) if is_routed else 1
        cold = self._repeats_until_cold(self._weight_bytes * share_read)
        (time,) = timing.microseconds([self._record(DEFAULT, self._sequence(cold, 0))], self._device, 1)
        length = max(cold, min(math.ceil(_SHORTEST_GRAPH_MICROSECONDS * cold / time), _MOST_CALLS))
        return copies * checks.ceil_div(length, copies), time / cold

    def _sequence(self, length: int, seed: int) -> list[timing.Call]:
        """Calls that each find their weights cold: they take the copies in turn, and other experts."""
        sequence: list[timing.Call] = []
        for index in range(length):
            case = self._case | self._weight_copies[index % len(self._weight_copies)]
            if self._is_moe:
                case |= _routing(self._problem, seed * 2 * _MOST_CALLS + index)
            sequence.append(partial(self._run, **case))
        return sequence

    @cached_property
    def _weights(self) -> Case:
        return {name: self._problem.arguments[name] for name in (("w1", "w2") if self._is_moe else ("b",))}

    @cached_property
    def _weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._weights.values())

    @cached_property
    def _weight_copies(self) -> list[Case]:
        """Arguments that replace the case's. Weights that outgrow the cache by themselves are not copied."""
        copies: list[Case] = [{}]
        for _ in range(self._repeats_until_cold(self._weight_bytes) - 1):
            copy = {name: tensor.clone() for name, tensor in self._weights.items()}
            copies.append({"rhs": (copy["b"], self._case["rhs"][1])} if "rhs" in self._case else copy)
        return copies

    def _repeats_until_cold(self, bytes_read: float) -> int:
        return 1 if self._device.type == "cpu" else min(math.ceil(_COLD_BYTES / bytes_read), _MOST_CALLS)

    @cached_property
    def _want(self) -> Tensor:
        return self._reference(**self._case)

    @cached_property
    def _bound_at_these_sizes(self) -> float:
        return reference.moe_bound(self._case, self._want)


def _moe_case(problem: Problem) -> Case:
    sizes, x = problem.sizes, problem.arguments["hidden_states"]
    routed_by = ("router", "logits", "selection_bias", "padding")  # a call from ids has the same tactics
    left_out = ("output", "workspace", "a8", "addend", *BUFFERS, *routed_by)
    case = {name: value for name, value in problem.arguments.items() if name not in left_out}
    values = cases.Draw(problem.device, seed=0).normal(*x.shape)
    if x.dtype in checks.HALVES:
        case["hidden_states"] = values.to(x.dtype)
    else:
        block = (1, 128) if sizes["a8_scale_block_stride"] else None
        case["hidden_states"], case["a8_scale"] = weights.quantize(values, x.dtype, block)
    if case.get("shared_weight") is not None:
        case["shared_weight"] = torch.ones_like(case["shared_weight"])
    case["workspace"] = torch.empty(problem.plan().workspace_bytes, dtype=torch.uint8, device=problem.device)
    return case | _routing(problem, seed=0)


def _routing(problem: Problem, seed: int) -> dict[str, Tensor]:
    sizes, given = problem.sizes, problem.arguments
    if given.get("counts") is not None:
        return {"counts": torch.full_like(given["counts"], sizes["expected_rows"] or sizes["tokens"])}
    experts = sizes.get("global_experts", sizes["experts"])
    routing = cases.routing(sizes["tokens"], experts, sizes["topk"], device=problem.device, seed=seed)
    if "global_experts" in sizes:
        mask = given.get("expert_mask")
        is_local = given["expert_map"] >= 0 if mask is None else mask == 1
        local_first = is_local.int().argsort(descending=True, stable=True)[: sizes["experts"]]
        routing["topk_ids"][0, 0] = local_first[seed % len(local_first)]  # a few tokens might miss this rank
    return routing


def _gemm_case(problem: Problem) -> Case:
    given, sizes = problem.arguments, problem.sizes
    values = cases.Draw(problem.device, seed=0).normal(*given["a"].shape)
    a, scale = weights.quantize(values, given["a"].dtype, (1, 128))
    case: Case = {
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


def _mm_case(problem: Problem) -> Case:
    a = problem.arguments["a"]
    values = weights.round_to(cases.Draw(problem.device, seed=0).normal(*a.shape), a.dtype)
    return {"a": values, "b": problem.arguments["b"], "alpha": a.shape[1] ** -0.5}
