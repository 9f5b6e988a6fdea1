"""Runs calls with every tactic of one mainloop."""

import re
from pathlib import Path

import torch

from itfs.runtime import calls
from itfs.runtime.problem import Choice
from tests.ops import layouts
from tests.ops.grouping import live_rows
from tests.targets import guarded

KERNELS = Path(__file__).parents[2] / "kernels"


def results(exact_calls, mainloop):
    """For each tactic of each (function, case, result): what it gave, what it should give, and its plan."""
    for function, case, want in exact_calls:
        with calls.forced(mainloop), calls.recorded() as seen:
            dtype = function(**case).dtype
        problem, _ = seen[0]
        if "lhs" in case:
            want = want.masked_fill(~live_rows(case)[..., None], torch.nan)  # left dirty
        for tactic in (tactic for tactic in problem.tactics() if tactic & 0xFF == mainloop):
            plan = problem.plan(Choice(tactic))
            buffers = {"output" if problem.op == "moe" else "out": layouts.dirty(want.shape, dtype, "cpu")}
            if problem.op == "moe":
                buffers["workspace"] = layouts.dirty([plan.workspace_bytes // 16 + 1, 16], torch.uint8, "cpu")
            with calls.forced(tactic):
                got = function(**guarded(case | buffers))
            yield got, want, plan


def declared_kernels(prefix):
    sources = (KERNELS / "moe.cu").read_text() + (KERNELS / "gemm.cu").read_text()
    return set(re.findall(rf"{prefix}\w+", sources))
