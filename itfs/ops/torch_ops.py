"""The operations as torch operators, for calls that a tracer or autograd has to see.

An operation imports this module only for such a call, so plain eager calls never pay for the
dispatcher. Each operator writes into an output that its wrapper allocates: that gives the shapes to
the tracer, and leaves every check to the operation itself, at run time. A wrapper that is not `traced`
only joins its result to autograd's graph.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from itfs.ops.autograd import forbid_backward
from itfs.ops.gemm import call as gemm
from itfs.ops.moe import call as moe
from itfs.ops.moe.checks import output_dtype
from itfs.ops.sorting import call as sorting

_library = torch.library.Library("itfs", "FRAGMENT")


def _operator(name: str, schema: str, function: Callable[..., object]) -> None:
    names = [parameter.split()[-1] for parameter in schema.split(",")]

    @torch.no_grad()
    def run(*values: Any) -> None:
        function(**dict(zip(names, values, strict=True)))

    _library.define(f"{name}({schema}) -> ()")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"itfs::{name}", lambda *values: None, lib=_library)


_operator(
    "asm_moe",
    """Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_weight, Tensor topk_ids, Tensor? fc1_scale,
    Tensor? fc2_scale, Tensor? fc1_smooth_scale, Tensor? fc2_smooth_scale, bool a16,
    Tensor? per_tensor_quant_scale, Tensor? expert_mask, str activation, Tensor(a!) output,
    Tensor(b!)? sorted_token_ids, Tensor(c!)? sorted_weights, Tensor(d!)? sorted_expert_ids,
    Tensor(e!)? num_valid_ids, Tensor? a8, Tensor? a8_scale, Tensor(f!)? workspace, int[]? block_shape,
    Tensor? w1_bias, Tensor? w2_bias, bool batch_invariant""",
    moe.asm_moe,
)
_operator("fp8_gemm", "Tensor[] lhs, Tensor[] rhs, Tensor(a!) out", gemm.fp8_gemm)
_operator(
    "fp8_grouped_gemm",
    """Tensor[] lhs, Tensor[] rhs, Tensor(a!) out, Tensor? m_indices, Tensor? masked_m, Tensor? offsets,
    SymInt? expected_m""",
    gemm.fp8_grouped_gemm,
)
_operator(
    "mm_fp8",
    "Tensor a, Tensor b, Tensor? alpha, float? number, ScalarType out_dtype, Tensor(a!) out",
    lambda alpha, number, **rest: gemm.mm_fp8(alpha=alpha if number is None else number, **rest),
)
_operator(
    "moe_sorting",  # torch.jit.trace would drop an operator that writes only into a list
    """Tensor(a!) ids, Tensor(b!) weights, Tensor(c!) experts, Tensor(d!) counts, Tensor topk_ids,
    Tensor topk_weight, int num_experts, Tensor? expert_mask, int block_size""",
    lambda ids, weights, experts, counts, **rest: sorting.sort_into((ids, weights, experts, counts), **rest),
)

_ASM_MOE_PARAMETERS = tuple(inspect.signature(moe.asm_moe).parameters)


def asm_moe(traced: bool, *args: Any, **options: Any) -> Tensor:
    arguments = dict(zip(_ASM_MOE_PARAMETERS, args, strict=False)) | options
    with torch.no_grad():
        if traced:
            x, output, activation = (arguments[name] for name in ("hidden_states", "output", "activation"))
            output = x.new_empty(x.shape, dtype=output_dtype(x)) if output is None else output
            arguments.update(output=output, activation=getattr(activation, "name", activation))
            torch.ops.itfs.asm_moe(**arguments)
        else:
            output = moe.asm_moe(**arguments)
    return forbid_backward(output, "asm_moe", *arguments.values())


def scaled_gemm(
    traced: bool,
    operands: tuple[Tensor, ...],
    out: Tensor | None,
    selector_name: str | None,
    selector: Tensor | None,
    expected_m: int | None,
) -> Tensor:
    lhs, rhs = list(operands[:2]), list(operands[2:])
    name = "fp8_gemm"
    options: dict[str, Any] = {}
    if selector_name is not None:
        name = "fp8_grouped_gemm"
        options = {"m_indices": None, "masked_m": None, "offsets": None, "expected_m": expected_m}
        options[selector_name] = selector
    with torch.no_grad():
        if traced:
            out = _product(lhs[0], rhs[0], torch.bfloat16) if out is None else out
            getattr(torch.ops.itfs, name)(lhs, rhs, out, **options)
        else:
            out = getattr(gemm, name)(lhs, rhs, out, **options)
    return forbid_backward(out, name, *operands)


def mm_fp8(traced: bool, a: Tensor, b: Tensor, alpha: Any, out_dtype: Any, out: Tensor | None) -> Tensor:
    with torch.no_grad():
        if traced:
            out = _product(a, b, out_dtype) if out is None else out
            scale, number = (alpha, None) if isinstance(alpha, Tensor) else (None, alpha)
            torch.ops.itfs.mm_fp8(a, b, scale, number, out_dtype, out)
        else:
            out = gemm.mm_fp8(a, b, alpha, out_dtype, out)
    return forbid_backward(out, "mm_fp8", a, b, alpha)


def moe_sorting(
    given: Sequence[Tensor | None],
    topk_ids: Tensor,
    topk_weight: Tensor,
    num_experts: int,
    block_size: int,
    expert_mask: Tensor | None,
) -> tuple[Tensor, ...]:
    buffers = sorting.allocate(given, topk_ids, num_experts, block_size)
    torch.ops.itfs.moe_sorting(*buffers, topk_ids, topk_weight.detach(), num_experts, expert_mask, block_size)
    return buffers


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=dtype)
