"""The FP8 GEMMs in every layout, against exact cases and the float64 reference."""

import random

import pytest
import torch

import itfs
from itfs import reference
from itfs.reference.cases import FNUZ, FP8, GEMM_LAYOUTS, Draw, gemm_case, mm_case
from itfs.runtime import calls
from tests.ops import exact, layouts
from tests.ops.grouping import gemm, live_rows, make_ragged
from tests.ops.judge import assert_close, assert_exact, assert_same_bits
from tests.targets import put

every_layout = pytest.mark.parametrize("layout", GEMM_LAYOUTS)
UNTOUCHED = 0.375  # in no exact result


def check_exact(case, on_device, about=None):
    want = exact.gemm_result(case)
    want[~live_rows(case)] = UNTOUCHED
    out = layouts.padded(torch.full(want.shape, UNTOUCHED).to(on_device["lhs"][0].device, torch.bfloat16))
    assert gemm(**on_device, out=out) is out
    assert_exact(out, want, about or case)
    assert layouts.padding_is_intact(out), "a write beside out's rows"


@pytest.mark.smoke
@pytest.mark.portable
@every_layout
@pytest.mark.parametrize("dtype", [FP8, FNUZ], ids=["fn", "fnuz"])
def test_exact(target, layout, dtype):
    case = make_ragged(exact.gemm_case(layout, m=19, n=136, k=144, groups=3, dtype=dtype), random.Random(0))
    check_exact(case, target.put(case))


@every_layout
def test_random_sizes_strides_and_groups(target, layout):
    rng = random.Random(layout)
    for m in (1, 8, 33, 64, 129, 300):
        sizes = {"n": rng.randrange(8, 700, 8), "k": rng.randrange(16, 1100, 16), "groups": rng.randint(1, 5)}
        check_random_strides(target, make_ragged(exact.gemm_case(layout, m=m, **sizes), rng), rng)


@pytest.mark.portable
@every_layout
def test_the_smallest_sizes_with_random_strides(target, layout):
    rng = random.Random(layout)
    for m, n, k in ((1, 8, 16), (3, 24, 272)):
        check_random_strides(target, make_ragged(exact.gemm_case(layout, m=m, n=n, k=k, groups=2), rng), rng)


def check_random_strides(target, case, rng):
    dead = ~live_rows(case)
    on_device = target.put(case)
    on_device["lhs"][0].view(torch.uint8)[dead], on_device["lhs"][1][dead] = 0x7F, torch.nan
    for name in ("lhs", "rhs"):
        values, scale = on_device[name]
        relay = rng.choice([torch.clone, layouts.padded, layouts.column_major])
        on_device[name] = rng.choice([values, layouts.padded(values)]), relay(scale)
    check_exact(case, on_device)


@every_layout
@pytest.mark.parametrize("m", [1, 50, 400])
def test_every_tactic_is_exact(device, layout, m):
    case = make_ragged(exact.gemm_case(layout, m=m, n=520, k=2064, groups=3), random.Random(m))
    on_device, want = put(case, device), exact.gemm_result(case).to(device)
    with calls.recorded() as seen:
        out = gemm(**on_device)
    for tactic in seen[0][0].tactics():
        with calls.forced(tactic):
            assert_exact(gemm(**on_device, out=out.zero_()), want, f"tactic {tactic:#x}")


@every_layout
def test_error_bound_and_the_same_bits_again(target, layout):
    case = gemm_case(layout, m=70, n=384, k=2048, groups=2)
    on_device, live = target.put(case), live_rows(case)
    results = torch.stack([gemm(**on_device) for _ in range(5)]).cpu()[:, live]
    assert results.dtype == torch.bfloat16
    assert_close(results[0], reference.gemm(**case)[live], reference.BOUND_GEMM, case)
    assert_same_bits(results, results[0].expand_as(results))


@pytest.mark.portable
@every_layout
def test_error_bound_at_small_sizes(target, layout):
    case = gemm_case(layout, m=5, n=136, k=400, groups=2)
    got, live = gemm(**target.put(case)).cpu(), live_rows(case)
    assert_close(got[live], reference.gemm(**case)[live], reference.BOUND_GEMM, case)


def test_a_batch_may_share_b_and_interleave_its_rows(target):
    case = exact.gemm_case("batched", m=20, n=136, k=256, groups=3)
    on_device = target.put(case)
    for given in (case, on_device):
        given["rhs"] = tuple(tensor[:1].expand_as(tensor) for tensor in given["rhs"])
        given["lhs"] = tuple(tensor.transpose(0, 1).contiguous().transpose(0, 1) for tensor in given["lhs"])
    out = torch.empty(20, 3, 136, dtype=torch.float16, device=target.device).transpose(0, 1)
    assert_exact(itfs.fp8_gemm(**on_device, out=out), exact.gemm_result(case))


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("layout", "name", "wild", "tame"),
    [
        ("masked", "masked_m", [2**30, -5], [20, 0]),
        ("offsets", "offsets", [0, 7, 2**30], [0, 7, 40]),
        ("contiguous", "m_indices", [1] * 128 + [2**20] * 128, [1] * 128 + [-1] * 128),
    ],
)
def test_a_selector_out_of_range_reaches_no_other_memory(target, layout, name, wild, tame):
    case = exact.gemm_case(layout, m=20, n=136, k=256, groups=2)
    wild, tame = (case | {name: torch.tensor(values, dtype=torch.int32)} for values in (wild, tame))
    check_exact(tame, target.put(wild))


@every_layout
def test_no_rows(device, layout):
    case = put(gemm_case(layout, m=0), device)
    assert gemm(**case).shape == (*case["lhs"][0].shape[:-1], 256)


@pytest.mark.parametrize("a_dtype", [FP8, FNUZ], ids=["fn", "fnuz"])
@pytest.mark.parametrize("b_dtype", [FP8, FNUZ], ids=["fn", "fnuz"])
def test_every_fp8_byte_means_what_torch_says(target, a_dtype, b_dtype):
    """Each product of two bytes has 8 significant bits, as bf16 does."""
    a, b = torch.zeros(2, 256, 16, dtype=torch.uint8)
    a[:, 3] = b[:, 3] = torch.arange(256)
    case = {"lhs": (a.view(a_dtype), torch.ones(256, 1)), "rhs": (b.view(b_dtype), torch.ones(2, 1))}
    got, want = itfs.fp8_gemm(**target.put(case)).cpu(), reference.gemm(**case)
    assert_exact(got.where(~want.isnan(), 0), want.nan_to_num(), "numbers")
    assert_exact(got, want, "NaN")


@pytest.mark.parametrize("m", [4, 200])
def test_a_long_sum_of_positive_terms_keeps_its_precision(target, m):
    draw, k = Draw("cpu", seed=0), 16384
    case = {
        "lhs": itfs.quantize(draw.uniform(0, 1, m, k), FP8, (1, 128)),
        "rhs": itfs.quantize(draw.uniform(0, 1, 128, k), FP8, (128, 128)),
    }
    assert_close(itfs.fp8_gemm(**target.put(case)), reference.gemm(**case), reference.BOUND_GEMM / 2)
    plain = {"a": case["lhs"][0], "b": case["rhs"][0]}
    assert_close(itfs.mm_fp8(**target.put(plain)), reference.mm(**plain), reference.BOUND_GEMM / 2, "mm_fp8")


@pytest.mark.smoke
@pytest.mark.portable
@pytest.mark.parametrize(("prepared", "n", "k"), [(True, 96, 384), (False, 40, 144)])
def test_mm_is_exact(target, prepared, n, k):
    case, want = exact.mm_case(m=5, n=n, k=k, prepared=prepared)
    assert_exact(itfs.mm_fp8(**target.put(case)), want, case)


@pytest.mark.parametrize("prepared", [True, False])
@pytest.mark.parametrize("m", [1, 16, 100, 300])
def test_every_tactic_of_mm_is_exact(device, prepared, m):
    case, want = exact.mm_case(m=m, n=544, k=4224, prepared=prepared)
    case, want = put(case, device), want.to(device)
    with calls.recorded() as seen:
        out = itfs.mm_fp8(**case)
    for tactic in seen[0][0].tactics():
        with calls.forced(tactic):
            assert_exact(itfs.mm_fp8(**case, out=out.fill_(torch.nan)), want, f"tactic {tactic:#x}")


def test_mm_error_bound(target):
    case = mm_case(m=8, n=512, k=4096)
    assert_close(itfs.mm_fp8(**target.put(case)), reference.mm(**case), reference.BOUND_GEMM)


@pytest.mark.parametrize("alpha", [None, 0, 0.0, 2, -0.25])
def test_mm_alpha_may_be_a_number_or_absent(device, alpha):
    case, want = exact.mm_case(m=3, n=32, k=128, prepared=True)
    got = itfs.mm_fp8(**put(case, device) | {"alpha": alpha})
    assert_exact(got, 2 * want * (1 if alpha is None else alpha))


def test_an_alpha_too_small_for_float32_is_zero(device):
    assert not itfs.mm_fp8(**put(mm_case(), device) | {"alpha": 1e-50}).any()


def test_mm_takes_a_dtype_or_an_out_as_its_fourth_argument(device):
    case, want = exact.mm_case(m=3, n=32, k=128, prepared=True)
    a, b, alpha = put(case, device).values()
    half = itfs.mm_fp8(a, b, alpha, torch.float16)
    assert half.dtype == torch.float16
    assert_exact(half, want)
    assert itfs.mm_fp8(a, b, alpha, half.zero_()) is half
    assert_exact(half, want)
    assert itfs.mm_fp8(a[:0], b, alpha).shape == (0, 32)


def test_mm_saturates_in_fp16(target):
    case = {"a": torch.full((4, 128), 448.0).to(FP8), "b": torch.full((32, 128), -448.0).to(FP8)}
    assert (itfs.mm_fp8(**target.put(case), out_dtype=torch.float16) == -65504).all()


@pytest.mark.gpu
@pytest.mark.large
def test_offsets_past_32_bits():
    base = put(exact.gemm_case("normal", m=250, n=32768, k=128), "cuda")
    want = itfs.fp8_gemm(**base)
    assert_exact(want, exact.gemm_result(base))
    out = itfs.fp8_gemm(tuple(tensor.repeat(280, 1) for tensor in base["lhs"]), base["rhs"])
    assert (out.view(280, 250, -1) == want).all(), "past 2^31 elements of out"
    del out

    b, b_scale = (layouts.dirty([1100, *tensor.shape], tensor.dtype, "cuda") for tensor in base["rhs"])
    b[-1], b_scale[-1] = base["rhs"]
    offsets = torch.tensor([0] * 1100 + [250], device="cuda")
    got = itfs.fp8_grouped_gemm(base["lhs"], (b, b_scale), offsets=offsets)
    assert_exact(got, want.double(), "past 2^32 bytes of b")
    del b
    torch.cuda.empty_cache()
