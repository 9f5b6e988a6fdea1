"""The GEMMs' contract: turns their arguments into a Problem, or raises an error that names one."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from itfs.abi import Dtype, Layout
from itfs.ops import checks
from itfs.ops.checks import ceil_div
from itfs.ops.storage import format_of
from itfs.runtime import memory
from itfs.runtime.problem import Problem

MAX_SIZE = 2**30
MAX_GROUPS = 65535
SELECTORS = {Layout.CONTIGUOUS: "m_indices", Layout.MASKED: "masked_m", Layout.OFFSETS: "offsets"}


def scaled_problem(given: Sequence[Any], out: Any, layout: Layout, selector: Any, expected_m: Any) -> Problem:
    """fp8_gemm, whose layout is BATCHED, and fp8_grouped_gemm. `given` is lhs, then rhs."""
    a, a_scale, b, b_scale = given
    operands = {"lhs[0]": a, "lhs[1]": a_scale, "rhs[0]": b, "rhs[1]": b_scale}
    tensors = operands | {"out": out, SELECTORS.get(layout, "selector"): selector}
    device = checks.same_device(tensors, required=operands)
    batched = layout == Layout.MASKED or (layout == Layout.BATCHED and a.ndim > 2)
    checks.rank("lhs[0]", a, *["groups"] * batched, "m", "k")
    checks.rank("rhs[0]", b, *["groups"] * (batched or layout != Layout.BATCHED), "n", "k")
    groups, n, k = b.shape[0] if b.ndim == 3 else 1, b.shape[-2], a.shape[-1]
    if b.shape[-1] != k:
        raise ValueError(
            f"rhs[0] must have k = {k} columns as lhs[0] has, got {list(b.shape)}. The product is A @ B.T: "
            "if k is its rows, pass rhs[0].mT.contiguous() and its scales transposed too."
        )
    checks.shape("rhs[0]", b, [*(a.shape if batched else b.shape)[:-2], n, k], why=" to match lhs[0]")
    checks.size("The number of groups (first axis of rhs[0])", groups, 1, MAX_GROUPS)

    sizes = _operand_sizes("lhs[0]", a, "rhs[0]", b) | _out_sizes(out, a, n, checks.HALVES)
    sizes |= _scale_strides("a_scale", "lhs[1]", a_scale, [*a.shape[:-1], ceil_div(k, 128)])
    sizes |= _scale_strides("b_scale", "rhs[1]", b_scale, [*b.shape[:-2], ceil_div(n, 128), ceil_div(k, 128)])
    sizes |= {"layout": layout, "groups": groups}
    if selector is not None:
        name = SELECTORS[layout]
        length = {Layout.CONTIGUOUS: sizes["m"], Layout.MASKED: groups, Layout.OFFSETS: groups + 1}[layout]
        checks.dtype(name, selector, checks.INDICES if layout == Layout.OFFSETS else [torch.int32])
        checks.shape(name, selector, [length])
        checks.dense(name, selector)
        sizes["selector_dtype"] = checks.dtype_code(selector)
    if expected_m is not None:
        checks.size("expected_m", expected_m, 0, MAX_SIZE)
        sizes["expected_m"] = min(expected_m, sizes["m"])
    memory.require_all(tensors)
    arguments = {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale, "selector": selector, "out": out}
    return Problem("gemm", format_of("b", b).name, device, arguments, sizes)


def mm_problem(a: Any, b: Any, alpha: Any, out_dtype: Any, out: Any) -> Problem:
    number = isinstance(alpha, int | float)
    if not (number or alpha is None or isinstance(alpha, Tensor)):
        raise TypeError(f"alpha must be a Python number, a tensor or None, got {type(alpha).__name__}.")
    tensors = {"a": a, "b": b, "alpha": None if number else alpha, "out": out}
    device = checks.same_device(tensors, required=("a", "b"))
    if out_dtype not in checks.HALVES:
        raise TypeError(f"out_dtype must be {checks.one_of(checks.HALVES)}, got {out_dtype!r}.")
    checks.rank("a", a, "m", "k")
    k = a.shape[1]
    if b.ndim == 3 and (b.shape[0] * 128, b.shape[1] % 32, b.shape[2]) == (k, 0, 128):
        checks.dense("b", b)
    elif b.ndim != 2 or b.shape[1] != k:
        raise ValueError(
            f"b must be [n, {k}] to match a, or what prepare_low_latency_gemm_weights makes of that, "
            f"got {list(b.shape)}."
        )
    sizes = _operand_sizes("a", a, "b", b) | {"layout": Layout.BATCHED, "groups": 1}
    # An `out` decides the dtype, unless fp16 was asked for: bf16 is also out_dtype's default.
    out_dtypes = checks.HALVES if out_dtype == torch.bfloat16 else (out_dtype,)
    sizes |= _out_sizes(out, a, sizes["n"], out_dtypes)
    if b.ndim == 3:
        sizes |= {"b_prepared": 1, "b_stride": k, "b_group_stride": sizes["n"] * k}
    if number:
        as_float32 = torch.tensor(float(alpha), dtype=torch.float32, device="cpu").item()
        # The ABI reads zero bits as 1.0, so a zero travels as -0.0.
        (sizes["alpha_bits"],) = struct.unpack("i", struct.pack("f", as_float32 or -0.0))
    elif alpha is not None:
        checks.dtype("alpha", alpha, [torch.float32])
        checks.shape("alpha", alpha, [], [1], [1, 1])
    memory.require_all(tensors)
    return Problem("gemm", format_of("b", b).name, device, tensors, sizes)


def _operand_sizes(a_name: str, a: Tensor, b_name: str, b: Tensor) -> dict[str, int]:
    checks.dtype(a_name, a, checks.FP8S)
    checks.dtype(b_name, b, checks.FP8S)
    checks.not_shuffled(b_name, b)
    m, n, k = a.shape[-2], b.shape[-2], a.shape[-1]
    checks.size(f"m (rows of {a_name})", m, 0, MAX_SIZE)
    checks.size(f"n (rows of {b_name})", n, 8, MAX_SIZE, multiple=8)
    checks.size(f"k (columns of {a_name})", k, 16, MAX_SIZE, multiple=16)
    sizes = {"m": m, "n": n, "k": k, "a_dtype": checks.dtype_code(a)}
    sizes |= _strides("a", checks.row_strides(a_name, a))
    return sizes | _strides("b", checks.row_strides(b_name, b))


def _out_sizes(out: Tensor | None, a: Tensor, n: int, dtypes: tuple[torch.dtype, ...]) -> dict[str, int]:
    if out is None:
        code = Dtype.BF16 if torch.bfloat16 in dtypes else Dtype.FP16
        return {"out_dtype": code} | _strides("out", [a.shape[-2] * n, n][3 - a.ndim :])
    checks.dtype("out", out, dtypes)
    checks.shape("out", out, [*a.shape[:-1], n])
    return {"out_dtype": checks.dtype_code(out)} | _strides("out", checks.output_strides("out", out))


def _scale_strides(field: str, name: str, scale: Tensor, shape: list[int]) -> dict[str, int]:
    checks.dtype(name, scale, [torch.float32])
    checks.shape(name, scale, shape)
    return _strides(field, list(scale.stride()[:-1])) | {f"{field}_block_stride": scale.stride(-1)}


def _strides(field: str, strides: list[int]) -> dict[str, int]:
    return {f"{field}_stride": strides[-1], f"{field}_group_stride": strides[0] if len(strides) > 1 else 0}
