"""DeepGEMM's block-scaled FP8 GEMMs, as on Hopper: float32 scales, used as they are given.

So `disable_ue8m0_cast` and `ensure_zero_padding`, which only act on Blackwell, change nothing. Nor does
`compiled_dims`. The names that end each signature are those of DeepGEMM's first releases.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from itfs.ops import checks
from itfs.ops.checks import ceil_div
from itfs.ops.gemm.call import Scaled, fp8_gemm, fp8_grouped_gemm
from itfs.ops.gemm.checks import MAX_SIZE

__all__ = [
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "gemm_fp8_fp8_bf16_nt",
    "get_col_major_tma_aligned_tensor",
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "set_mk_alignment_for_contiguous_layout",
]

Recipe = Sequence[int] | None

_FASTEST_ALIGNMENT = 128  # a tile's rows
_alignment = _FASTEST_ALIGNMENT


def fp8_gemm_nt(
    a: Scaled | None = None,
    b: Scaled | None = None,
    d: Tensor | None = None,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    *,
    lhs: Scaled | None = None,
    rhs: Scaled | None = None,
    out: Tensor | None = None,
) -> None:
    """d = a @ b.T + c, where `c` may be `d` itself."""
    _check_recipes(recipe, recipe_a, recipe_b)
    lhs, rhs, out = _operands(a, b, d, lhs, rhs, out)
    if c is None:
        fp8_gemm(lhs, rhs, out)
        return
    checks.same_device({"d": out, "c": c}, required=())
    checks.dtype("c", c, [out.dtype])
    checks.shape("c", c, list(out.shape))
    product = fp8_gemm(lhs, rhs, out.new_empty(out.shape))
    out.copy_(product.add_(c))


def m_grouped_fp8_gemm_nt_contiguous(
    a: Scaled | None = None,
    b: Scaled | None = None,
    d: Tensor | None = None,
    grouped_layout: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    lhs: Scaled | None = None,
    rhs: Scaled | None = None,
    out: Tensor | None = None,
    m_indices: Tensor | None = None,
) -> None:
    """`grouped_layout` holds each row's group or -1; with `use_psum_layout`, where each group ends."""
    _check_recipes(recipe, recipe_a, recipe_b)
    lhs, rhs, out = _operands(a, b, d, lhs, rhs, out)
    layout = _either("grouped_layout", grouped_layout, "m_indices", m_indices)
    if use_psum_layout:
        layout = _groups_of_rows(layout, rhs[0], out)
    fp8_grouped_gemm(lhs, rhs, out, m_indices=layout, expected_m=expected_m_for_psum_layout)


def m_grouped_fp8_gemm_nt_masked(
    a: Scaled | None = None,
    b: Scaled | None = None,
    d: Tensor | None = None,
    masked_m: Tensor | None = None,
    expected_m: int | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    *,
    lhs: Scaled | None = None,
    rhs: Scaled | None = None,
    out: Tensor | None = None,
) -> None:
    _check_recipes(recipe, recipe_a, recipe_b)
    checks.is_tensor("masked_m", masked_m)
    fp8_grouped_gemm(*_operands(a, b, d, lhs, rhs, out), masked_m=masked_m, expected_m=expected_m)


def get_mk_alignment_for_contiguous_layout() -> int:
    return _alignment


def set_mk_alignment_for_contiguous_layout(value: int) -> None:
    """Sets the multiple of rows at which groups start. Only `use_psum_layout` needs to be told."""
    global _alignment
    checks.size("The alignment", value, 32, MAX_SIZE, multiple=32)
    _alignment = value


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    return _FASTEST_ALIGNMENT


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` elements, rounded up to whole units of 16 bytes."""
    if element_size not in (1, 2, 4, 8, 16):
        raise ValueError(f"element_size must divide 16, got {element_size!r}.")
    return ceil_div(x * element_size, 16) * 16 // element_size


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The same scales, laid out column by column. itfs takes any strides, but TMA can load these."""
    checks.is_tensor("sf", sf)
    checks.rank("sf", sf, *["groups"] * (sf.ndim > 2), "rows", "blocks")
    *groups, rows, blocks = sf.shape
    padded = get_tma_aligned_size(rows, sf.element_size())
    if sf.stride() == (blocks * padded, 1, padded)[-sf.ndim :]:
        return sf
    return sf.new_empty(*groups, blocks, padded).mT[..., :rows, :].copy_(sf)


gemm_fp8_fp8_bf16_nt = fp8_gemm_nt
m_grouped_gemm_fp8_fp8_bf16_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_gemm_fp8_fp8_bf16_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_col_major_tma_aligned_tensor = get_mn_major_tma_aligned_tensor


def _either(name: str, value: Any, old_name: str, old_value: Any) -> Any:
    if (value is None) == (old_value is None):
        raise TypeError(f"Exactly one of {name} and {old_name}, its older name, must be given.")
    return old_value if value is None else value


def _operands(a: Any, b: Any, d: Any, lhs: Any, rhs: Any, out: Any) -> tuple[Scaled, Scaled, Tensor]:
    out = _either("d", d, "out", out)
    checks.is_tensor("d", out)
    checks.dtype("d", out, checks.HALVES)
    return _either("a", a, "lhs", lhs), _either("b", b, "rhs", rhs), out


def _check_recipes(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> None:
    for name, given, built in (
        ("recipe", recipe, (1, 128, 128)),
        ("recipe_a", recipe_a, (1, 128)),
        ("recipe_b", recipe_b, (128, 128)),
    ):
        if given is not None and (not isinstance(given, tuple | list) or tuple(given) != built):
            raise ValueError(
                f"{name} must be None or {built}, got {given!r}: itfs has no other scale blocks."
            )


def _groups_of_rows(ends: Tensor, b: Tensor, d: Tensor) -> Tensor:
    """A group starts at the first multiple of the alignment from where the one before it ends."""
    checks.same_device({"d": d, "grouped_layout": ends, "b[0]": b}, required=["b[0]"])
    checks.dtype("grouped_layout", ends, [torch.int32])
    checks.shape("grouped_layout", ends, list(b.shape[:1]), why=" with use_psum_layout")
    rows = torch.arange(d.shape[0], dtype=torch.int32, device=d.device)
    # A row is live if its group is also that of its block's first row. Past the last end, no group is.
    group = torch.searchsorted(ends, rows, right=True, out_int32=True)
    first = torch.searchsorted(ends, rows - rows % _alignment, right=True, out_int32=True)
    return torch.where((group == first) & (group < len(ends)), group, -1)
