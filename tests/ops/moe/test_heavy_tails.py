"""Real models have a few channels far larger than the rest, whose size hides the others' error in a row's.

So the ordinary columns are judged on their own.
"""

from unittest import mock

import pytest
import torch

import itfs
from itfs import reference
from itfs.abi import Mainloop
from itfs.modes import MODES
from itfs.ops.moe.checks import moe_problem
from itfs.reference import cases
from itfs.runtime import calls
from itfs.runtime.problem import Choice
from tests.ops.judge import assert_close, assert_moe
from tests.targets import Target

RATIOS = (10, 100, 2000)
LARGE = 7
NEIGHBOURS = [column for column in range(64) if column != LARGE]
MOST_OVER_CONTROL = 1.15
SIZES = {"tokens": 64, "experts": 3, "hidden": 512, "inter": 192}
SMALL = {"tokens": 24, "experts": 2, "hidden": 192, "inter": 64}

every_mode = pytest.mark.parametrize("mode", MODES)
few_modes = pytest.mark.parametrize("mode", ["fp8", "int8_a16"])
FP16_INPUT_MODES = [
    name for name, m in MODES.items() if not (m.weights == "bf16" or m.input or m.fixed_scale)
]


def edited_case(mode, sizes, *, x=None, w1=None, w2=None, **options):
    """A Gaussian case in which `x`, `w1` and `w2` multiply those tensors before they are quantised."""
    tokens, hidden, inter = (sizes[name] for name in ("tokens", "hidden", "inter"))
    factors = {(tokens, hidden): x, (2 * inter, hidden): w1, (hidden, inter): w2}
    factors = {shape: factor for shape, factor in factors.items() if factor is not None}
    normal, unused = cases.Draw.normal, set(factors)

    def edited(draw, *shape):
        unused.discard(shape[-2:])
        values = normal(draw, *shape)
        return values * torch.as_tensor(factors.get(shape[-2:], 1), device=values.device)

    with mock.patch.object(cases.Draw, "normal", edited):
        case = cases.moe_case(mode, **sizes, **options)
    assert not unused
    return case


def one_of(length, factor, index=LARGE):
    return torch.ones(length).index_fill(0, torch.tensor(index), factor)


def error_of(got, want, columns=slice(None)):
    """Of those columns in all rows together."""
    got, want = (tensor[:, columns].flatten() for tensor in (got.to(want.device), want))
    return reference.row_errors(got, want).item()


def with_large_output(mode, sizes, ratio, **options):
    return edited_case(mode, sizes, w2=one_of(sizes["hidden"], ratio)[:, None], **options)


def neighbours_judge(case, on_device, control=None):
    """Asserts of a result that the large channel's neighbours are as good as in the control.

    That is the batch-invariant call, which has 16-bit results, unless its error is given.
    """
    want = reference.moe(**case)
    if control is None:
        with calls.forced(Mainloop.AUTO):
            control = error_of(itfs.asm_moe(**on_device, batch_invariant=True), want, NEIGHBOURS)

    def judge(got, about):
        error = error_of(got, want, NEIGHBOURS)
        assert error <= MOST_OVER_CONTROL * control, f"{about}: {error:.2%}, not {control:.2%}"
        assert max(error, error_of(got, want, [LARGE])) <= reference.moe_bound(case), about

    return judge


def check_large_output(target, mode, sizes, ratios):
    control = None
    if target.mainloop == Mainloop.STREAM:
        # A batch-invariant call never streams, and rounds h differently. So this mainloop's control is its
        # own error without the large channel.
        plain = with_large_output(mode, sizes, 1)
        control = error_of(itfs.asm_moe(**target.put(plain)), reference.moe(**plain), NEIGHBOURS)
    for ratio in ratios:
        case = with_large_output(mode, sizes, ratio)
        got = itfs.asm_moe(**(on_device := target.put(case)))
        neighbours_judge(case, on_device, control)(got, f"ratio {ratio}")


def check_large_activations(target, mode, sizes, ratios):
    """The weights that meet the large channel are as much smaller, so that the other channels still count.

    Beside such a channel, 8-bit integers lose the others. Those modes need only get the large one right.
    """
    hidden, inter = sizes["hidden"], sizes["inter"]
    has_integers = MODES[mode].weights == "int8" and not MODES[mode].a16
    for ratio in ratios:
        smaller = 1 if has_integers else 1 / ratio
        large_input = {"x": one_of(hidden, ratio), "w1": one_of(hidden, smaller)}
        large_h = {"w1": one_of(2 * inter, ratio, inter + LARGE)[:, None], "w2": one_of(inter, smaller)}
        for factors in (large_input, large_h):
            case = edited_case(mode, sizes, **factors)
            got = itfs.asm_moe(**target.put(case))
            if has_integers:
                want = reference.moe(**case)
                # In the tile mainloop two of the reference's blocks share a scale, so twice as many
                # columns are rounded by the large channel's: sqrt(2) times the error, on average.
                rounding = 1.5 * error_of(reference.moe(**case, rounded=True), want)
                bound = max(reference.moe_bound(case), rounding)
                assert error_of(got, want) <= bound, (ratio, *factors)
            else:
                assert_moe(got, case)


def check_h_past_fp16(target, mode, sizes):
    """A quarter of the tokens have an h of some 100,000, and results of some 1,000."""
    x = torch.where(torch.arange(sizes["tokens"]) % 4 == 0, 300.0, 10.0)[:, None]
    case = edited_case(mode, sizes, x=x, w2=1 / 64, dtype=torch.float16)
    want, got = reference.moe(**case), itfs.asm_moe(**target.put(case)).cpu()
    assert (
        want.abs().max() < 65504 and error_of(reference.moe(**case | as_bf16(case), rounded=True), want) < 0.1
    )
    finite = got.isfinite().all(dim=1)
    assert finite[x[:, 0] == 10].all(), "an ordinary token was spoilt"
    assert_close(got[finite], want[finite], reference.moe_bound(case | as_bf16(case), want), mode)


def as_bf16(case):
    """With this input the reference rounds h without clipping it."""
    return {"hidden_states": case["hidden_states"].bfloat16()}


@every_mode
def test_a_large_output_channel_costs_its_neighbours_nothing(target, mode):
    check_large_output(target, mode, SIZES, RATIOS)


@every_mode
def test_a_large_channel_of_the_input_or_of_h_leaves_the_others_their_precision(target, mode):
    check_large_activations(target, mode, SIZES, RATIOS)


@pytest.mark.parametrize("mode", FP16_INPUT_MODES)
def test_h_past_the_range_of_fp16_gives_the_right_result_or_none_that_is_finite(target, mode):
    check_h_past_fp16(target, mode, SIZES)


@pytest.mark.portable
def test_a_smoothed_input_past_the_range_of_fp16_gives_the_right_result_or_none_that_is_finite(target):
    case = edited_case("fp16", SMALL, x=1000, w1=1e-3, w2=1e-3, gated=True)
    case["fc1_smooth_scale"] = torch.full((SMALL["experts"], SMALL["hidden"]), 60.0)
    got = itfs.asm_moe(**target.put(case)).cpu()
    finite = got.isfinite().all(dim=1)
    assert ((got - (want := reference.moe(**case))).norm(dim=1) < 0.02 * want.norm(dim=1))[finite].all()


@pytest.mark.portable
@few_modes
def test_large_channels_at_small_sizes(target, mode):
    check_large_output(target, mode, SMALL, RATIOS[-1:])
    check_large_activations(target, mode, SMALL, RATIOS[-1:])


@pytest.mark.portable
@pytest.mark.parametrize("mode", ["fp16", "fp8"])
def test_h_past_the_range_of_fp16_at_small_sizes(target, mode):
    check_h_past_fp16(target, mode, SMALL)


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(Target("cpu", "sm_90a"), id="emulated", marks=pytest.mark.emulated),
        pytest.param(Target("cuda"), id="gpu", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
@pytest.mark.parametrize(("mode", "inter"), [("fp8", 64), ("fp8_block", 320), ("int8", 64)])
def test_no_tactic_that_the_tuner_may_choose_harms_the_neighbours(target, mode, inter):
    case = with_large_output(mode, SMALL | {"inter": inter}, 100)
    problem, judge = moe_problem(on_device := target.put(case)), neighbours_judge(case, on_device)
    for tactic in problem.tactics():
        plan = problem.plan(Choice(tactic))
        if not target.is_emulated or "short" in plan.description or tactic == problem.plan().tactic:
            with calls.forced(tactic):
                judge(itfs.asm_moe(**on_device), plan.description)


@pytest.mark.gpu
@every_mode
@pytest.mark.parametrize("inter", [128, 512], ids=["narrow", "wide"])
def test_the_default_for_a_large_batch_is_as_good_as_16_bit_results(mode, inter):
    """The pairs' results outgrow L2 here, which is when Hopper would gain most by rounding them."""
    sizes = {"tokens": 4096, "experts": 8, "topk": 4, "hidden": 2048, "inter": inter}
    for ratio in (10, 30, 100, 2000):
        case = with_large_output(mode, sizes, ratio, device="cuda")
        neighbours_judge(case, case)(itfs.asm_moe(**case), f"ratio {ratio}")
