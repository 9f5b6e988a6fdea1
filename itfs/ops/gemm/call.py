"""The FP8 GEMMs: block-scaled in five layouts, and with one global scale."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from itfs.abi import Dtype, Layout
from itfs.ops import checks
from itfs.ops.gemm.checks import SELECTORS, mm_problem, scaled_problem
from itfs.runtime import calls, memory, tracing
from itfs.runtime.call_cache import CallCache
from itfs.runtime.memory import SUSPECT_BELOW, address
from itfs.runtime.problem import Problem
from itfs.runtime.shortcuts import allocator, mark_written
from itfs.tuning import choices

Scaled = tuple[Tensor, Tensor]  # FP8 values and their float32 scales

_BATCHED, _CONTIGUOUS, _MASKED, _OFFSETS = Layout  # looking up an enum's member is slow


@dataclass(frozen=True, slots=True)
class _Prepared:
    call: calls.Call
    new_out: Callable[[], Tensor]
    has_rows: bool
    requires_grad: bool
    a_name: str  # as the caller knows it
    b_name: str


_cache: CallCache[_Prepared] = CallCache()


def fp8_gemm(lhs: Scaled, rhs: Scaled, out: Tensor | None = None) -> Tensor:
    """A @ B.T in bf16, for 2-D operands or a 3-D batch of them.

    `lhs` is A [M, K] with scales [M, ceil(K / 128)]; `rhs` is B [N, K] with one scale for each
    128 x 128 block.
    """
    return _scaled_gemm(_operands(lhs, rhs), out, _BATCHED, None, None)


def fp8_grouped_gemm(
    lhs: Scaled,
    rhs: Scaled,
    out: Tensor | None = None,
    *,
    m_indices: Tensor | None = None,
    masked_m: Tensor | None = None,
    offsets: Tensor | None = None,
    expected_m: int | None = None,
) -> Tensor:
    """As fp8_gemm with B [G, N, K], where one selector says which rows of A meet which B.

    m_indices [M]: each row's group or -1. Groups that start at multiples of 128 are the fastest.
    masked_m [G]: how many rows of A [G, M, K] are live; `expected_m` is a hint of that.
    offsets [G + 1]: where each group's rows start. Rows in no group are left untouched.
    """
    operands = _operands(lhs, rhs)
    if (m_indices is None) + (masked_m is None) + (offsets is None) != 2:
        raise ValueError("Exactly one of m_indices, masked_m and offsets must be given.")
    if m_indices is not None:
        return _scaled_gemm(operands, out, _CONTIGUOUS, m_indices, expected_m)
    if masked_m is not None:
        return _scaled_gemm(operands, out, _MASKED, masked_m, expected_m)
    return _scaled_gemm(operands, out, _OFFSETS, offsets, expected_m)


def mm_fp8(
    a: Tensor,
    b: Tensor,
    alpha: Tensor | float | None = None,
    out_dtype: torch.dtype | Tensor = torch.bfloat16,
    out: Tensor | None = None,
    backend: str = "trtllm_low_latency",
) -> Tensor:
    """alpha * a @ b.T for FP8 a [M, K], and b [N, K] or from prepare_low_latency_gemm_weights."""
    if backend != "trtllm_low_latency":  # in FlashInfer, the back end decides what layout b has
        raise ValueError(f"backend must be 'trtllm_low_latency', got {backend!r}.")
    if type(out_dtype) is not torch.dtype and isinstance(out_dtype, Tensor):
        if out is not None:
            raise TypeError("out was given twice: a tensor in out_dtype's place is taken as out.")
        return mm_fp8(a, b, alpha, out=out_dtype)
    number, scale = (alpha, None) if isinstance(alpha, (int, float)) else (None, alpha)
    tensors, compiling, prepared = (a, b, scale, out), is_dynamo_compiling(), None
    if not compiling:
        key, prepared = _cache.find(tensors, (number, out_dtype, getattr(b, "is_shuffled", False)))
    if prepared is None or prepared.requires_grad:
        traced = compiling or (prepared is None and tracing.needs_operator(*tensors))
        if traced or (is_grad_enabled() and calls.need_grad(a, b, alpha)):
            from itfs.ops import torch_ops  # registers operators, so only when they are needed

            return torch_ops.mm_fp8(traced, a, b, alpha, out_dtype, out)
        prepared = prepared or _cache.add(
            key, tensors, _prepare(mm_problem(a, b, alpha, out_dtype, out), "a", "b")
        )
    return _launch(prepared, a, 0, b, 0, 0 if scale is None else address("alpha", scale), 0, out)


def _operands(lhs: Scaled, rhs: Scaled) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    for name, pair in (("lhs", lhs), ("rhs", rhs)):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"{name} must be a pair (FP8 tensor, scales), got {type(pair).__name__}.")
    return *lhs, *rhs


def _scaled_gemm(
    operands: tuple[Tensor, ...], out: Tensor | None, layout: Layout, selector: Tensor | None, expected_m: Any
) -> Tensor:
    a, a_scale, b, b_scale = operands
    tensors, compiling, prepared = (a, b, a_scale, b_scale, selector, out), is_dynamo_compiling(), None
    if not compiling:
        shuffled = getattr(b, "is_shuffled", False)
        key, prepared = _cache.find(tensors, (layout, expected_m, type(expected_m), shuffled))
    if prepared is None or prepared.requires_grad:
        traced = compiling or (prepared is None and tracing.needs_operator(*tensors))
        if traced or (is_grad_enabled() and calls.need_grad(*operands)):
            from itfs.ops import torch_ops

            return torch_ops.scaled_gemm(traced, operands, out, SELECTORS.get(layout), selector, expected_m)
        if prepared is None:
            problem = scaled_problem(operands, out, layout, selector, expected_m)
            prepared = _cache.add(key, tensors, _prepare(problem, "lhs[0]", "rhs[0]"))
    selector_at = 0 if selector is None else address(SELECTORS[layout], selector)
    return _launch(
        prepared, a, address("lhs[1]", a_scale), b, address("rhs[1]", b_scale), 0, selector_at, out
    )


def _prepare(problem: Problem, a_name: str, b_name: str) -> _Prepared:
    out_shape = (*problem.arguments["a"].shape[:-1], problem.sizes["n"])
    out_dtype = torch.float16 if problem.sizes["out_dtype"] == Dtype.FP16 else torch.bfloat16
    return _Prepared(
        call=calls.prepare(problem, calls.choose(problem, choices.lookup)),
        new_out=allocator(out_shape, out_dtype, problem.device),
        has_rows=problem.sizes["m"] > 0,
        requires_grad=calls.need_grad(*problem.arguments.values()),
        a_name=a_name,
        b_name=b_name,
    )


def _launch(
    prepared: _Prepared,
    a: Tensor,
    a_scale_at: int,
    b: Tensor,
    b_scale_at: int,
    alpha_at: int,
    selector_at: int,
    out: Tensor | None,
) -> Tensor:
    if out is None:
        out = prepared.new_out()
    else:
        mark_written((out,))
    a_at, b_at, out_at = a.data_ptr(), b.data_ptr(), out.data_ptr()
    if a_at < SUSPECT_BELOW or b_at < SUSPECT_BELOW or out_at < SUSPECT_BELOW:
        memory.require_all({prepared.a_name: a, prepared.b_name: b, "out": out})
    if (a_at | b_at | out_at) % checks.ALIGNMENT:
        checks.aligned(**{prepared.a_name: a, "out": out})
        if not prepared.call.on_cpu_target:  # there, weights may lie anywhere in a mapped checkpoint
            checks.aligned(**{prepared.b_name: b})
    if prepared.has_rows:
        call = prepared.call
        call.launch(
            call.pack(call.stream(), a_at, a_scale_at, b_at, b_scale_at, alpha_at, selector_at, out_at)
        )
    return out
