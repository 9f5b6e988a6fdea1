"""MXFP4 with FP8 activations, on an emulated Hopper and on a real one."""

import contextlib

import pytest
import torch

import itfs
from itfs import reference
from itfs.abi import Mainloop
from itfs.ops.moe.checks import moe_problem
from itfs.ops.moe.launch import run_moe
from itfs.reference import cases
from itfs.runtime import devices
from tests.emulator import emulate
from tests.emulator.tactics import results
from tests.ops import exact, layouts
from tests.ops.judge import FLOAT32_NOISE, assert_exact, assert_moe, assert_same_bits
from tests.ops.moe.test_heavy_tails import edited_case, one_of
from tests.targets import guarded, planner, put


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.emulated), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def run(request):
    """Runs a case with batch_invariant, which takes FP8 for any number of rows."""
    device = torch.device(request.param)
    if device.type == "cuda" and devices.arch_of(device) != "sm_90a":
        pytest.skip("only Hopper takes FP8 activations with MXFP4")

    def call(case, change=lambda placed: placed):
        placed = guarded(case) if device.type == "cpu" else put(case, device)
        return run_moe(**change(placed), batch_invariant=True).cpu()

    with emulate("sm_90a", processors=2) if device.type == "cpu" else contextlib.nullcontext():
        yield call


def exact_case(**sizes):
    return exact.moe_case("mxfp4_a8", **sizes)


def scale_bytes(weights):
    return weights.scale.view(torch.uint8)


@pytest.mark.parametrize(
    ("options", "is_fp8"),
    [
        ({}, True),
        ({"a16": None}, False),
        ({"a16": True}, False),
        ({"inter": 96}, False),
        ({"tokens": 2}, False),
        ({"tokens": 2, "batch_invariant": True}, True),
    ],
    ids=str,
)
def test_only_a16_false_rounds_the_activations(options, is_fp8):
    sizes = {name: value for name, value in options.items() if name in ("tokens", "inter")}
    case = cases.moe_case("mxfp4_a8", **{"tokens": 400} | sizes)
    problem = moe_problem(case | {name: options[name] for name in options.keys() - sizes.keys()})
    plan = planner("mxfp4", "sm_90a").plan(problem.outline(), 132)
    assert ("FP8" in plan.description) == is_fp8


@pytest.mark.parametrize(
    "sizes",
    [
        *({"tokens": rows, "experts": 1, "topk": 1, "inter": 128} for rows in (*range(15, 144, 16), 145)),
        {"tokens": 20, "hidden": 1184, "inter": 288, "experts": 2, "interleaved": True, "bias": True},
        {"tokens": 3, "hidden": 128, "inter": 3232, "experts": 1, "topk": 1},
        {"tokens": 9, "hidden": 288, "gated": False, "dtype": torch.float16},
    ],
    ids=str,
)
def test_each_width_and_form_is_exact(run, sizes):
    case, want = exact_case(**sizes)
    assert_exact(run(case), want, noise=FLOAT32_NOISE)


@pytest.mark.emulated
def test_every_tactic_is_exact():
    call = itfs.asm_moe, *exact_case(tokens=60, experts=2, hidden=288)
    are_fp8 = set()
    with emulate("sm_90a", processors=2):
        for got, want, plan in results([call], Mainloop.TILE):
            assert_exact(got, want, plan, FLOAT32_NOISE)
            are_fp8.add("FP8" in str(plan))
    assert are_fp8 == {True, False}


def test_the_other_forms_of_a_call_are_right(run):
    case = cases.moe_case("mxfp4_a8", tokens=6, experts=3, hidden=160)
    smooth = {
        f"fc{n}_smooth_scale": cases.Draw("cpu", n).uniform(0.5, 1.5, 3, size)
        for n, size in ((1, 160), (2, 128))
    }
    x, scale = itfs.quantize(case["hidden_states"], cases.FP8, (1, 128))
    for changed in (
        case | smooth,
        case | {"hidden_states": x, "a8_scale": scale},
        case | {"expert_map": torch.tensor([2, -1, 0]), "weight_on_input": True},
    ):
        assert_moe(run(changed), changed)
    assert_same_bits(run(case, lambda placed: placed | {"output": placed["hidden_states"]}), run(case))
    batched = cases.batched(case, [6, 0, 3]) | {"output": torch.zeros(3, 6, 160, dtype=torch.bfloat16)}
    assert_moe(run(batched), batched)


@pytest.mark.parametrize("place", [lambda scale: scale, layouts.misaligned], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("shift", [-60, -16, -15, 11, 12, 40])
def test_a_weight_is_exact_however_far_its_scale_lies_from_the_others(run, shift, place):
    """e5m2 holds 15 powers of two below a row's first scales, and 11 above."""
    case, _ = exact_case(tokens=16, experts=1, topk=1, hidden=128, inter=288)
    # Every value of FP4 is in the last group of w2, which alone meets an h that is not zero.
    case["w1"].values.view(2, 288, -1)[:, :256] = 0
    case["w2"].values[:] = cases.Draw("cpu", 0).integers(0, 255, 1, 128, 144)
    scale_bytes(case["w2"])[:] = 120
    scale_bytes(case["w2"])[:, ::3, -1] = 120 + shift

    def placed_scales(placed):
        w2 = placed["w2"]
        return placed | {"w2": itfs.Weights(w2.values, place(w2.scale), format="mxfp4")}

    sizes = 2.0 ** (scale_bytes(case["w2"])[0, :, -1].double() - 127)
    want = reference.moe(**case).bfloat16().double()
    assert_exact(run(case, placed_scales) / sizes, want / sizes, noise=FLOAT32_NOISE)


def test_a_group_of_zeros_may_have_any_scale_but_nan(run):
    case = cases.moe_case("mxfp4_a8", tokens=4, experts=1, topk=1, hidden=128, inter=288)
    case["w2"].values[:, :, 80:96] = 0
    plain = run(case)
    scale_bytes(case["w2"])[:, :, 5] = torch.arange(128) * 2
    assert_same_bits(run(case), plain)
    scale_bytes(case["w2"])[:, 9, 5] = scale_bytes(case["w2"])[:, 70, 0] = 255
    assert run(case).isnan().nonzero()[:, 1].tolist() == [9, 70] * 4


@pytest.mark.parametrize("ratio", [100, 2000])
@pytest.mark.parametrize("is_met", [False, True], ids=["small_weights", "usual_weights"])
def test_beside_a_large_channel_each_column_is_as_good_as_with_blocks_of_128(run, ratio, is_met):
    """One scale serves a whole row, and the FP8 tensor core's sums keep few bits."""
    sizes = {"tokens": 64, "experts": 1, "topk": 1, "hidden": 512, "inter": 256}
    weights = 1 if is_met else 1 / ratio
    large_x = {"x": one_of(512, ratio), "w1": one_of(512, weights)}
    large_h = {"w1": one_of(512, ratio, 256 + 7)[:, None], "w2": one_of(256, weights)}
    for factors in (large_x, large_h):
        case = edited_case("mxfp4_a8", sizes, **factors)
        want = reference.moe(**case)
        ours, control = (
            reference.row_errors(got.T, want.T) for got in (run(case), reference.moe(**case, rounded=True))
        )
        assert ours.mean() <= 1.15 * control.mean() and ours.max() <= 1.5 * control.max()
