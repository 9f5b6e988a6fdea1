"""The portable kernels at sizes where a block takes several tiles, on GPUs with few processors."""

import pytest
import torch

import itfs
from itfs.abi import Mainloop
from itfs.reference import cases
from itfs.runtime import calls
from tests.emulator import emulate
from tests.ops import exact, layouts
from tests.ops.judge import FLOAT32_NOISE, assert_exact, assert_moe, assert_same_bits

pytestmark = pytest.mark.emulated
ON_BOTH_VENDORS = pytest.mark.parametrize("arch", ["gfx942", "sm_120"])


@ON_BOTH_VENDORS
@pytest.mark.parametrize(("mode", "gated"), [("bf16", True), ("fp8_block", False), ("int4", True)])
def test_blocks_that_take_several_tiles_are_exact(arch, mode, gated):
    case, want = exact.moe_case(mode, tokens=270, experts=3, hidden=160, inter=160, gated=gated, bias=True)
    with emulate(arch, processors=4) as gpu, calls.forced(Mainloop.STAGED):
        workspace = layouts.dirty([itfs.moe_workspace_size(**case)], torch.uint8, "cpu")
        assert_exact(itfs.asm_moe(**case, workspace=workspace), want, case, FLOAT32_NOISE)
    assert {launch.grid for launch in gpu.launches if "staged" in launch.name} == {(4, 1, 1)}


@ON_BOTH_VENDORS
@pytest.mark.parametrize("mainloop", [Mainloop.STREAM, Mainloop.STAGED], ids=["stream", "staged"])
def test_a_mask_and_skipped_ids_with_long_rows(arch, mainloop):
    # Over 1024 columns, more than one warp rewrites a row in place.
    case = cases.moe_case("int8_smooth", tokens=20, experts=2, hidden=48, inter=1072)
    case |= cases.routing(20, 4, 3) | {"expert_mask": torch.tensor([0, 1, 0, 1])}
    case["topk_ids"][::3, 0], case["topk_ids"][4] = -1, 4
    with emulate(arch, processors=4), calls.forced(mainloop):
        got = itfs.asm_moe(**case)
    assert_moe(got, case)


@ON_BOTH_VENDORS
@pytest.mark.parametrize("mode", ["bf16", "fp8_block"])
def test_batch_invariant_bits_do_not_depend_on_the_batch(arch, mode):
    case = cases.moe_case(mode, tokens=150, experts=2, hidden=144, inter=48)
    with emulate(arch, processors=4):
        want = itfs.asm_moe(**case, batch_invariant=True)
        for rows in (slice(149, 150), slice(70, 77)):
            batch = {name: case[name][rows] for name in ("hidden_states", "topk_weight", "topk_ids")}
            assert_same_bits(itfs.asm_moe(**case | batch, batch_invariant=True), want[rows], rows)


@ON_BOTH_VENDORS
def test_a_gemm_with_more_groups_than_a_warp_has_lanes(arch):
    case = exact.gemm_case("offsets", m=3, n=136, k=48, groups=70)
    case["offsets"][30:40] = 100
    with emulate(arch, processors=35):  # 70 blocks: one round of the 8 dies, and a partial one
        got = itfs.fp8_grouped_gemm(**case)
    assert_exact(got, exact.gemm_result(case))
