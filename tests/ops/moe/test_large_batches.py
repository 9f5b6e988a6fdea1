"""What Hopper does for large batches, forced on small ones: sorted input, and the short down."""

import pytest
import torch

import itfs
from itfs import reference
from itfs.abi import Mainloop
from itfs.ops.moe.checks import moe_problem
from itfs.reference.cases import moe_case
from itfs.runtime import calls
from itfs.runtime.problem import Choice
from tests.ops import exact
from tests.ops.judge import FLOAT32_NOISE, assert_close, assert_exact, assert_same_bits
from tests.targets import Target

pytestmark = pytest.mark.parametrize(
    "target",
    [
        pytest.param(Target("cpu", "sm_90a", Mainloop.TILE), id="emulated", marks=pytest.mark.emulated),
        pytest.param(Target("cuda", None, Mainloop.TILE), id="gpu", marks=pytest.mark.gpu),
    ],
    indirect=True,
)


def tactic_with(word, target, case):
    """The first tile tactic whose description has the word."""
    problem = moe_problem(target.put(case))
    if not target.serves(problem):
        pytest.skip("needs Hopper")
    return next(t for t in problem.tactics() if word in problem.plan(Choice(t)).description)


def run_as(tactic, target, case):
    with calls.forced(tactic):
        return itfs.asm_moe(**target.put(case)).cpu()


def run_with(word, target, case):
    return run_as(tactic_with(word, target, case), target, case)


def ragged_case(mode, hidden=1168, inter=192):
    case = moe_case(mode, tokens=37, experts=3, topk=9, hidden=hidden, inter=inter)
    case["topk_ids"] = torch.arange(37 * 9).view(37, 9) % 7 - 1
    case["topk_ids"][5] = -1
    return case | {"expert_mask": torch.tensor([1, 0, 1, 0, 1, 0])}


@pytest.mark.smoke
@pytest.mark.parametrize("mode", ["bf16", "fp8_block", "fp8_block_input", "fp8_static", "int8", "int8_input"])
def test_sorted_input_gives_the_bits_of_gathered_input(target, mode):
    case = ragged_case(mode)
    assert_same_bits(run_with("sorted", target, case), itfs.asm_moe(**target.put(case)))


@pytest.mark.smoke
@pytest.mark.parametrize("mode", ["fp8", "fp8_tensor", "fp8_block", "int8_smooth"])
@pytest.mark.parametrize(("hidden", "inter"), [(64, 128), (416, 48), (320, 176), (192, 240), (256, 256)])
def test_the_short_down_is_exact(target, mode, hidden, inter):
    case, want = exact.moe_case(mode, tokens=700, experts=2, hidden=hidden, inter=inter, gated=False)
    assert_exact(run_with("short", target, case), want, case, FLOAT32_NOISE)


def test_bf16_block_scales_do_not_take_the_short_down(target):
    case = moe_case("fp8_block", tokens=20, inter=128)
    case["fc1_scale"], case["fc2_scale"] = case["fc1_scale"].bfloat16(), case["fc2_scale"].bfloat16()
    problem = moe_problem(target.put(case))
    assert not any("short" in problem.plan(Choice(tactic)).description for tactic in problem.tactics())


@pytest.mark.parametrize("mode", ["fp8", "fp8_block", "int8"])
@pytest.mark.parametrize("inter", [64, 192])
def test_the_short_down_gives_the_bits_of_the_usual_one(target, mode, inter):
    case = ragged_case(mode, 1216, inter)
    short = tactic_with("short", target, case)
    assert "short" not in moe_problem(target.put(case)).plan(Choice(Mainloop.TILE)).description
    assert_same_bits(run_as(short, target, case), run_as(Mainloop.TILE, target, case))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_the_short_down_keeps_what_is_not_finite_to_its_token_or_its_column(target, bad):
    case = moe_case("fp8", tokens=20, inter=176)
    case["fc2_scale"][:, 70] = case["hidden_states"][3, 5] = bad
    spoilt = (torch.arange(256) == 70) | (torch.arange(20) == 3)[:, None]
    assert torch.equal(~run_with("short", target, case).isfinite(), spoilt)


@pytest.mark.parametrize("mode", ["bf16", "fp8_block"])
@pytest.mark.parametrize("early_share", [0.01, 0.5, 0.99])
def test_down_may_start_while_up_still_reads_sorted_input(target, mode, early_share):
    if target.is_emulated:
        pytest.skip("the emulator runs blocks one after another")
    case = moe_case(mode, tokens=3000, experts=8, topk=2, hidden=2048, inter=256, device="cuda")
    is_late = torch.arange(6000, device="cuda").view(3000, 2) >= 6000 * early_share
    case["topk_ids"] = case["topk_ids"] % 4 + 4 * is_late
    want = itfs.asm_moe(**case)
    assert_close(want, reference.moe(**case), reference.moe_bound(case))
    for _ in range(20):
        assert_same_bits(run_with("sorted", target, case), want)
