"""The weight-only mainloop on an emulated Hopper with so few SMs that a block takes several tiles."""

import pytest
import torch

import itfs
from itfs import reference
from itfs.abi import Mainloop
from itfs.modes import Mode
from itfs.ops.moe.launch import run_moe
from itfs.reference import cases
from itfs.runtime import calls
from tests.emulator import Edit, emulate
from tests.emulator.tactics import results
from tests.ops import exact, layouts
from tests.ops.judge import assert_exact

pytestmark = pytest.mark.emulated
KINDS = ("mxfp4", "nvfp4", "mxfp8", "uint4_zero", "fp8_a16", "int8_a16", "int4_a16")


def check(case, want, *edits):
    with emulate("sm_90a", processors=2, edits=edits) as gpu, calls.forced(Mainloop.TILE):
        assert_exact(run_moe(**case), want)
    assert "itfs_tile_weight_only" in {launch.name for launch in gpu.launches}


def with_scales(case, change):
    """Changes the scales of both matrices, and their zero points."""

    def changed(w):
        return w._map(lambda part: change(part) if part is w.scale or part is w.zero_point else part)

    return case | {"w1": changed(case["w1"]), "w2": changed(case["w2"])}


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_is_exact(kind):
    """K ends in half a step, and the last tile leaves one consumer without columns."""
    check(*exact.moe_case(kind, tokens=20, hidden=288, inter=160))
    check(*exact.moe_case(kind, tokens=50, experts=2, hidden=96, inter=160, gated=False, bias=True))
    check(*exact.moe_case(kind, tokens=3, hidden=64, inter=32, interleaved=True, dtype=torch.float16))


@pytest.mark.parametrize("rows", [7, *range(15, 144, 16), 144, 145])
def test_each_width_is_exact(rows):
    check(*exact.moe_case("mxfp4", tokens=rows, experts=1, topk=1, hidden=352, inter=32))


@pytest.mark.parametrize("tokens", [4, 60])
def test_every_tactic_is_exact(tokens):
    call = itfs.asm_moe, *exact.moe_case("mxfp4", tokens=tokens, experts=2, hidden=544, inter=160)
    with emulate("sm_90a", processors=2) as gpu:
        for got, want, plan in results([call], Mainloop.TILE):
            assert_exact(got, want, plan)
            gpu.seed += 1


@pytest.mark.parametrize(("zero_point", "tokens"), [(False, 4), (True, 4), (False, 20)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scales", [(1, 32), (1, 64), (1, 128), "channel"], ids=str)
def test_uint4_takes_every_group_and_scale(scales, dtype, zero_point, tokens):
    mode = Mode("uint4", scales, zero_point=zero_point)
    x_dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16
    case, want = exact.moe_case(mode, tokens=tokens, experts=2, hidden=352, inter=96, dtype=x_dtype)
    check(with_scales(case, lambda part: part.to(dtype) if part.is_floating_point() else part), want)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "uint4_zero"])
@pytest.mark.parametrize("place", [layouts.misaligned, layouts.guarded])
def test_scales_may_start_and_end_anywhere(kind, place):
    case, want = exact.moe_case(kind, tokens=4, experts=2, hidden=544, inter=96)
    check(with_scales(case, place), want)


@pytest.mark.parametrize("kind", ["mxfp4", "int8_a16"])
@pytest.mark.parametrize("counts", [None, [50, 50]], ids=["routed", "batched"])
def test_the_output_in_which_x_waits_may_be_x(kind, counts):
    case, want = exact.moe_case(kind, tokens=50, experts=2, topk=1, hidden=288, inter=32)
    if counts:
        case = cases.batched(case, counts)
        want = reference.moe(**case)
    check(case | {"output": case["hidden_states"]}, want)


@pytest.mark.parametrize(
    ("file", "statement", "replacement", "message"),
    [
        ("mainloop.h", "wgmma_wait<1>();\n      stages.widen_half(0);", "stages.widen_half(0);", "not exact"),
        (
            "mainloop.h",
            "!is_last) stages.wait_for_x();",
            "!is_last) {}",
            "not exact|arrivals|never ends",
        ),
    ],
    ids=["busy_registers", "unfilled_stage"],
)
def test_a_planted_race_is_noticed(file, statement, replacement, message):
    case, want = exact.moe_case("mxfp4", tokens=80, experts=2, hidden=352, inter=32)
    with pytest.raises((AssertionError, itfs.Error), match=message):
        check(case, want, Edit(f"kernels/weight_only/{file}", statement, replacement))
