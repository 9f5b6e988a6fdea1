"""DeepGEMM's and FlashInfer's names, called as their users call them."""

import pytest
import torch

import itfs
from itfs import compat
from itfs.compat import deep_gemm, flashinfer
from tests.cli.processes import python
from tests.ops import exact
from tests.ops.judge import assert_exact
from tests.targets import put

CALLS = [
    ("gemm_fp8_fp8_bf16_nt", "normal"),
    ("fp8_gemm_nt", "normal"),
    ("m_grouped_gemm_fp8_fp8_bf16_nt_contiguous", "contiguous"),
    ("m_grouped_fp8_gemm_nt_contiguous", "contiguous"),
    ("m_grouped_gemm_fp8_fp8_bf16_nt_masked", "masked"),
    ("m_grouped_fp8_gemm_nt_masked", "masked"),
    ("fp8_m_grouped_gemm_nt_masked", "masked"),
]
MORE = {"normal": (), "contiguous": ("m_indices",), "masked": ("masked_m", "expected_m")}


def problem(layout, device="cpu"):
    """The positional arguments, with zeros for `d`, and the right result."""
    case = exact.gemm_case(layout, k=256)
    want = exact.gemm_result(case)
    lhs, rhs, *selector = put(case, device).values()
    out = torch.zeros(want.shape, dtype=torch.bfloat16, device=device)
    return [lhs, rhs, out, *selector, *[16] * (layout == "masked")], want


@pytest.mark.parametrize(("name", "layout"), CALLS)
def test_positions_and_both_sets_of_keywords_give_the_result(device, name, layout):
    arguments, want = problem(layout, device)
    older = ("lhs", "rhs", "out", *MORE[layout])
    newer = ("a", "b", "d", *(word.replace("m_indices", "grouped_layout") for word in MORE[layout]))
    options = {"disable_ue8m0_cast": True, "compiled_dims": "mn", "recipe": (1, 128, 128)}
    for positions, keywords in (
        (arguments, {}),
        (arguments, options),
        ((), dict(zip(older, arguments, strict=True))),
        ((), dict(zip(newer, arguments, strict=True))),
    ):
        arguments[2].zero_()
        getattr(compat, name)(*positions, **keywords)
        assert_exact(arguments[2], want)


def test_c_is_added_and_may_be_d(device):
    (a, b, d), want = problem("normal", device)
    c = torch.full_like(d, 64)
    deep_gemm.fp8_gemm_nt(a, b, d, c)
    assert torch.equal(d.cpu(), want.bfloat16() + 64) and (c == 64).all()
    deep_gemm.fp8_gemm_nt(a, b, c, c=c)
    assert torch.equal(c, d)


@pytest.mark.parametrize("alignment", [128, 256])
def test_the_psum_layout_gives_where_groups_end(device, alignment, monkeypatch):
    monkeypatch.setattr(deep_gemm, "_alignment", 128)
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    assert deep_gemm.get_m_alignment_for_contiguous_layout() == alignment
    groups, ends, start = torch.full((6 * alignment,), -1, dtype=torch.int32), [], 0
    for group, rows in enumerate((5, 0, alignment, alignment + 1, 0)):
        groups[start : start + rows] = group
        ends.append(start + rows)
        start += -(-rows // alignment) * alignment
    torch.manual_seed(0)
    a = itfs.quantize(torch.randn(len(groups), 128).to(device), torch.float8_e4m3fn, (1, 128))
    b = itfs.quantize(torch.randn(5, 16, 128).to(device), torch.float8_e4m3fn, (128, 128))
    got, want = torch.full((2, len(groups), 16), 7, dtype=torch.bfloat16, device=device)
    itfs.fp8_grouped_gemm(a, b, want, m_indices=groups.to(device))
    ends = torch.tensor(ends, dtype=torch.int32, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, got, ends, use_psum_layout=True)
    assert torch.equal(got, want)


@pytest.mark.parametrize(("shape", "strides"), [((5, 3), (1, 8)), ((2, 9, 3), (36, 1, 12))])
def test_scales_are_laid_out_by_column(shape, strides):
    scales = torch.rand(shape)
    aligned = deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    assert torch.equal(aligned, scales) and aligned.stride() == strides
    assert deep_gemm.get_col_major_tma_aligned_tensor(aligned) is aligned


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("recipe must", {"recipe": (1, 1, 128)}),
        ("recipe_b", {"recipe_a": (1, 128), "recipe_b": (1, 32)}),
        ("d must", {"d": torch.zeros(1, 8)}),
        ("c must", {"c": torch.zeros(1, dtype=torch.bfloat16)}),
        ("d and out", {"out": torch.zeros(1)}),
        ("b and rhs", {"b": None}),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(message, options):
    (a, b, d), _ = problem("normal")
    with pytest.raises((ValueError, TypeError), match=message):
        deep_gemm.fp8_gemm_nt(**{"a": a, "b": b, "d": d} | options)
    assert not d.any()


def test_flashinfer(device):
    case, want = exact.mm_case(m=4, n=64, k=256, prepared=True)
    given = put(case, device).values()
    out = torch.zeros(4, 64, dtype=torch.bfloat16, device=device)
    assert compat.trtllm_low_latency_gemm(*given, out) is out
    assert_exact(out, want)
    assert_exact(flashinfer.mm_fp8(*given, torch.bfloat16, None, "trtllm_low_latency"), want)
    with pytest.raises(ValueError, match="backend"):
        flashinfer.mm_fp8(*given, backend="cutlass")


def test_compat_needs_no_import_of_its_own():
    assert "fused_moe" in python("-c", "import itfs; print(itfs.compat.aiter.fused_moe)")
