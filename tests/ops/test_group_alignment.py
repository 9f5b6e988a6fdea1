"""Contiguous groups that start at multiples of 32 or 64 rows, as vLLM lays them out on Blackwell."""

import pytest
import torch

import itfs
from itfs.runtime import calls
from tests.ops import exact
from tests.ops.judge import assert_exact
from tests.targets import put

UNTOUCHED = 0.375  # in no exact result
every_alignment = pytest.mark.parametrize("alignment", [32, 64])


def aligned_case(alignment, rows_of_groups, n, k):
    """Each group is padded with -1, and so is the whole, to a multiple of 128 rows."""
    ids = []
    for group, rows in enumerate(rows_of_groups):
        ids += [group] * rows + [-1] * (-rows % alignment)
    ids += [-1] * (-len(ids) % 128)
    case = exact.gemm_case("contiguous", m=len(ids), n=n, k=k, groups=len(rows_of_groups))
    case["lhs"] = tuple(tensor[: len(ids)] for tensor in case["lhs"])
    case["m_indices"] = torch.tensor(ids, dtype=torch.int32)
    return case, exact.gemm_result(case).masked_fill(case["m_indices"][:, None] < 0, UNTOUCHED)


def result_of(case, want):
    out = torch.full(want.shape, UNTOUCHED, dtype=torch.bfloat16, device=case["m_indices"].device)
    return itfs.fp8_grouped_gemm(**case, out=out)


@pytest.mark.smoke
@pytest.mark.portable
@every_alignment
def test_every_live_row_is_exact_and_no_other_is_written(target, alignment):
    case, want = aligned_case(alignment, (5, 0, 33, 32, 1, 70), n=72, k=144)
    assert_exact(result_of(target.put(case), want), want, case)


@pytest.mark.portable
def test_a_group_may_start_at_any_row(target):
    case, want = aligned_case(1, (5, 0, 33, 1, 100), n=72, k=144)
    assert_exact(result_of(target.put(case), want), want, case)


@every_alignment
def test_every_tactic_over_many_tiles(device, alignment):
    case, want = aligned_case(alignment, (5, 300, 0, 64, 31, 129, 1, 1, 1, 700, 96), n=520, k=1040)
    case = put(case, device)
    with calls.recorded() as seen:
        result_of(case, want)
    for tactic in seen[0][0].tactics():
        with calls.forced(tactic):
            assert_exact(result_of(case, want), want, f"tactic {tactic:#x}")
