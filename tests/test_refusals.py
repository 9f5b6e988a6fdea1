"""The list of expected refusals can fail, in both directions, and has no idle rule."""

import dataclasses

import pytest
import torch

from itfs.abi import Dtype, Mainloop
from itfs.ops.moe.checks import moe_problem
from itfs.reference.cases import moe_case
from tests import refusals
from tests.targets import PLANNED_ARCHS, check_gpu_plans
from tests.test_plan import gemm, moe

pytestmark = pytest.mark.skipif(not PLANNED_ARCHS, reason="the stand-in drivers are written for x86-64")


def batched_problem():
    case = moe_case("bf16", experts=2, tokens=4, hidden=256, inter=256)
    rows = {"hidden_states": torch.stack([case["hidden_states"]] * 2), "counts": torch.tensor([4, 1]).int()}
    return moe_problem({"w1": case["w1"], "w2": case["w2"], **rows})


def refused_problems():
    normal = gemm("normal", 8)
    return [
        moe("bf16", 257),
        moe("bf16", 8, batch_invariant=1),
        batched_problem(),
        moe("fp8fnuz", 8),
        moe("fp8_block", 8, a16=1),
        moe("fp8_a16", 8).resized(output_stride=2**31),
        moe("fp8_block32", 8),
        moe("fp8_block", 8, inter=160),
        gemm("normal", 2049),
        gemm("contiguous", 128),
        dataclasses.replace(normal, sizes={**normal.sizes, "a_dtype": Dtype.FP8FNUZ}),
    ]


@pytest.mark.parametrize("rule", refusals.RULES, ids=lambda rule: rule.reason)
def test_a_refusal_fails_without_its_rule(rule, monkeypatch):
    check_gpu_plans(refused_problems())
    monkeypatch.setattr(refusals, "RULES", [other for other in refusals.RULES if other != rule])
    with pytest.raises(pytest.fail.Exception, match="Unexpected refusal"):
        check_gpu_plans(refused_problems())


def test_a_rule_fails_once_its_calls_are_served(monkeypatch):
    outdated = refusals.Rule(Mainloop.STAGED, "one token", lambda call: call.tokens == 1)
    monkeypatch.setattr(refusals, "RULES", [*refusals.RULES, outdated])
    with pytest.raises(pytest.fail.Exception, match="Unexpected support by STAGED: one token"):
        check_gpu_plans([moe("bf16", 1)])
