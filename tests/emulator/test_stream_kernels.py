"""Each stream tactic on an emulated GPU. Between them they reach every stream kernel."""

import re
from pathlib import Path

import pytest
import torch

import itfs
from itfs.abi import Mainloop
from itfs.ops import calls
from itfs.ops.problem import Choice
from tests.emulator import emulate
from tests.ops import exact, layouts
from tests.ops.judge import FLOAT32_NOISE, assert_exact

pytestmark = [pytest.mark.emulated, pytest.mark.parametrize("arch", ["gfx942", "sm_120"])]
KERNELS = Path(__file__).parents[2] / "kernels"
KINDS = ("bf16", "fp8_block", "fp8_block32", "fp8_input", "int8_smooth", "int4", "int4_block", "gemm")


def exact_calls(kind):
    """One row has kernels of its own, a few reach the light ones, and 27 overflow the tallest."""
    if kind == "gemm":
        for m in (1, 27):
            case = exact.gemm_case("normal", m=m, n=136, k=1040)
            yield itfs.fp8_gemm, case, exact.gemm_result(case)
            yield itfs.mm_fp8, *exact.mm_case(m=m, n=96, k=1152, prepared=True)
    else:
        for tokens, hidden, inter in ((1, 544, 160), (3, 160, 288), (27, 288, 96)):
            yield itfs.asm_moe, *exact.moe_case(kind, tokens=tokens, experts=2, hidden=hidden, inter=inter)


def results(kind):
    """For each stream tactic of each call: what it gave, what it should give, and its plan."""
    for function, case, want in exact_calls(kind):
        with calls.forced(Mainloop.STREAM), calls.recorded() as seen:
            dtype = function(**case).dtype
        problem, _ = seen[0]
        for tactic in (tactic for tactic in problem.tactics() if tactic & 0xFF == Mainloop.STREAM):
            plan = problem.plan(Choice(tactic))
            buffers = {"output" if problem.op == "moe" else "out": layouts.dirty(want.shape, dtype, "cpu")}
            if problem.op == "moe":
                buffers["workspace"] = layouts.dirty([plan.workspace_bytes], torch.uint8, "cpu")
            with calls.forced(tactic):
                got = function(**case | buffers)
            yield got, want, plan


@pytest.mark.parametrize("kind", KINDS)
def test_every_stream_tactic_is_exact(arch, kind):
    with emulate(arch):
        for got, want, plan in results(kind):
            assert_exact(got, want, plan, 0.0 if kind == "gemm" else FLOAT32_NOISE)


def test_those_calls_reach_every_stream_kernel(arch):
    with emulate(arch, runs_kernels=False) as gpu:
        for kind in KINDS:
            list(results(kind))
    sources = (KERNELS / "moe.cu").read_text() + (KERNELS / "gemm.cu").read_text()
    declared = set(re.findall(r"itfs_stream\w+", sources))
    assert {launch.name for launch in gpu.launches if "stream" in launch.name} == declared
