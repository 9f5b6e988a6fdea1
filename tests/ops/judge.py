"""Assertions that look at every row, and say which rows and columns are wrong."""

from typing import Any

import torch
from torch import Tensor

from itfs import reference

# Dividing by 448 or 127 and multiplying back leaves float32 noise, which shows only where terms
# cancel to zero. Any other value of an exact case is a multiple of 1/2, and its last bit weighs more.
FLOAT32_NOISE = 2.0**-13


def describe(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={describe(item)}" for name, item in value.items())
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)


def assert_close(got: Tensor, want: Tensor, bound: float, about: Any = "") -> None:
    assert got.shape == want.shape
    got = got.to(want.device).double()
    errors = reference.row_errors(got, want)
    if errors.numel() and errors.max() > bound:
        typical = want.square().mean(dim=-1, keepdim=True).sqrt()
        wrong = ~((got - want).abs() <= bound * typical) & (errors > bound)[..., None]
        raise AssertionError(f"row error {errors.max():.4f} > {bound:.4f}: {_where(wrong, got, want, about)}")


def assert_exact(got: Tensor, want: Tensor, about: Any = "", noise: float = 0.0) -> None:
    assert got.shape == want.shape
    got = got.to(want.device).double()
    wrong = ~(((got - want).abs() <= noise) | (got.isnan() & want.isnan()))
    if wrong.any():
        raise AssertionError(f"not exact: {_where(wrong, got, want, about)}")


def assert_same_bits(got: Tensor, want: Tensor, about: Any = "") -> None:
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    got = got.to(want.device)
    wrong = got.view(torch.int16) != want.view(torch.int16)
    if wrong.any():
        raise AssertionError(f"other bits: {_where(wrong, got, want, about)}")


def assert_moe(got: Tensor, case: dict[str, Any]) -> None:
    want = reference.moe(**case)
    assert_close(got, want, reference.moe_bound(case, want), case)


def _where(wrong: Tensor, got: Tensor, want: Tensor, about: Any) -> str:
    wrong, got, want = (tensor.flatten(0, -2) for tensor in (wrong, got, want))
    first = [
        f"[{row}, {column}] is {got[row, column]:.6g}, not {want[row, column]:.6g}"
        for row, column in wrong.nonzero()[:3].tolist()
    ]
    return (
        f"{int(wrong.sum())} of {list(wrong.shape)} elements, {int(got.isnan().sum())} NaN; rows "
        f"{_runs(wrong.any(1))}; columns {_runs(wrong.any(0))}; {'; '.join(first)}; {describe(about)}"
    )


def _runs(flags: Tensor) -> str:
    """As in "0-15, 32-47"."""
    edges = torch.nn.functional.pad(flags.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
    runs = [f"{start}-{end - 1}" if end > start + 1 else str(start) for start, end in edges]
    return ", ".join(runs if len(runs) <= 8 else [*runs[:6], "...", runs[-1]])
