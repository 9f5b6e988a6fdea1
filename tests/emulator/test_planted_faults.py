"""The emulated tests can fail: each fault planted in a kernel spoils an exact case."""

import pytest

import itfs
from itfs.abi import Mainloop
from itfs.runtime import calls
from tests.emulator import Edit, emulate
from tests.ops import exact, layouts
from tests.ops.judge import assert_exact

pytestmark = pytest.mark.emulated

STAGED_LOOP, STREAM = "kernels/staged/mainloop.h", "kernels/stream/kernel.h"
BARRIER = "sync_block();"
FAULTS = {
    "nvidias_operand_layout": (
        Mainloop.STAGED,
        Edit(STAGED_LOOP, "mma_line(lane_index())", "lane_index() / 4"),
    ),
    "transposed_sums": (Mainloop.STREAM, Edit(STREAM, "mma_accum_row(", "mma_accum_token(")),
    "no_barrier_before_overwriting": (Mainloop.STAGED, Edit(STAGED_LOOP, BARRIER, "", 0)),
    "no_barrier_before_reading": (Mainloop.STREAM, Edit(STREAM, BARRIER, "", -1)),
}


def run(mainloop, *edits):
    case, want = exact.moe_case("bf16", tokens=70)
    with emulate("gfx942", edits=edits), calls.forced(mainloop):
        return itfs.asm_moe(**case), want


@pytest.mark.parametrize(("mainloop", "edit"), FAULTS.values(), ids=FAULTS)
def test_a_fault_changes_the_result(mainloop, edit):
    assert_exact(*run(mainloop))
    got, want = run(mainloop, edit)
    with pytest.raises(AssertionError, match="not exact"):
        assert_exact(got, want)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("if (lane_index()) ballot(true);", "only some lanes of a warp"),
        ("*reinterpret_cast<Vec16*>(p.counts + 1) = {};", "Illegal instruction"),  # misaligned
        ("p.counts[i64(1) << 45] = 0;", "Segmentation fault"),
    ],
)
def test_what_would_hang_or_crash_a_gpu_is_an_error(statement, message):
    case, _ = exact.moe_case("bf16", tokens=3)
    edit = Edit("kernels/sorting.cu", BARRIER, statement + BARRIER)
    with emulate("gfx942", edits=[edit]), pytest.raises(itfs.Error, match=f"{message}.*in block"):
        itfs.moe_sorting(case["topk_ids"], case["topk_weight"], len(case["w1"]))


def test_a_read_just_past_a_guarded_tensor_is_an_error():
    case, _ = exact.moe_case("bf16", tokens=3)
    edit = Edit("kernels/routing/ids.h", "(ids.data)[index]", "(ids.data)[index + 1]")
    with emulate("gfx942", edits=[edit]), pytest.raises(itfs.Error, match="Segmentation fault"):
        itfs.moe_sorting(layouts.guarded(case["topk_ids"]), case["topk_weight"], len(case["w1"]))
