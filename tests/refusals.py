"""The calls that a forced mainloop is expected to refuse, which are the only ones that a test may skip.

The list holds both ways. A refusal that no rule gives is lost support, and a call that is served in spite
of a rule means that the rule is out of date. Either fails the test, naming the call.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import pytest

from itfs.abi import Dtype, Layout, Mainloop
from itfs.formats import FORMATS
from itfs.runtime.library import Library
from itfs.runtime.problem import Choice, Problem

STREAM, STAGED, TILE = Mainloop.STREAM, Mainloop.STAGED, Mainloop.TILE


class Call(NamedTuple):
    arch: str
    op: str
    weights: str
    sizes: Mapping[str, int]

    def __getattr__(self, name: str) -> int:
        """A size by its name in the C ABI, where one that is left out is 0."""
        return self.sizes.get(name, 0)


class Rule(NamedTuple):
    mainloop: Mainloop
    reason: str
    applies: Callable[[Call], object]


def _is_weight_only(call: Call) -> bool:
    if call.op != "moe":
        return False
    row = FORMATS[call.weights]
    return bool(row.groups or (row.has_scales and call.a16))


def _has_blocks(call: Call) -> bool:
    return not FORMATS[call.weights].groups and bool(call.fc1_block_columns or call.fc2_block_columns)


def _has_fine_blocks(call: Call) -> bool:
    blocks = (
        (call.fc1_block_rows >> call.interleaved, call.fc1_block_columns),
        (call.fc2_block_rows, call.fc2_block_columns),
    )
    return not _is_weight_only(call) and any(
        columns and (columns != 128 or rows < 64) for rows, columns in blocks
    )


def _up_starts_inside_a_block(call: Call) -> bool:
    is_fused = call.gated and not (call.split_scales or call.interleaved)
    return bool(is_fused and not _is_weight_only(call) and call.fc1_block_columns and call.inter % 64)


def _gemm_rows(call: Call) -> int:
    return min(call.m, call.expected_m or call.m) if call.layout == Layout.MASKED else call.m


RULES = (
    Rule(STREAM, "over 2,048 token-slot pairs", lambda c: c.tokens * c.topk > 2048),
    Rule(STREAM, "over 2,048 rows", lambda c: _gemm_rows(c) > 2048),
    Rule(STREAM, "groups along the rows", lambda c: c.layout in (Layout.CONTIGUOUS, Layout.OFFSETS)),
    Rule(STREAM, "the batched form", lambda c: c.is_batched),
    Rule(STREAM, "batch_invariant", lambda c: c.batch_invariant),
    Rule(STAGED, "batch_invariant where TILE serves", lambda c: c.batch_invariant and not reason(TILE, c)),
    Rule(TILE, "a GPU other than Hopper", lambda c: c.arch != "sm_90a"),
    Rule(TILE, "fnuz weights", lambda c: c.weights == "fp8fnuz"),
    Rule(TILE, "an fnuz `a`", lambda c: c.op == "gemm" and c.a_dtype != Dtype.FP8),
    Rule(TILE, "a16 with scale blocks", lambda c: _is_weight_only(c) and _has_blocks(c)),
    Rule(TILE, "a16 with output rows 4 GiB apart", lambda c: _is_weight_only(c) and c.output_stride >= 2**31),
    Rule(TILE, "scale blocks under 64 x 128", _has_fine_blocks),
    Rule(TILE, "a gate that ends inside a block", lambda c: _up_starts_inside_a_block(c)),
)


def reason(mainloop: Mainloop, call: Call) -> str | None:
    return next((rule.reason for rule in RULES if rule.mainloop == mainloop and rule.applies(call)), None)


def checked(
    problem: Problem, mainloop: Mainloop, arch: str, library: Library, processors: int = 0
) -> str | None:
    """Why `arch`'s library refuses the problem on this mainloop, if it does. Fails if the rules disagree."""
    is_batched = problem.arguments.get("counts") is not None
    call = Call(arch, problem.op, problem.weights, {**problem.sizes, "is_batched": is_batched})
    expected = reason(mainloop, call)
    try:
        library.plan(problem.outline(Choice(mainloop)), processors)
    except ValueError as error:
        if not expected:
            pytest.fail(f"Unexpected refusal by {mainloop.name}: {error}. See tests/refusals.py. {call}")
        return expected
    if expected:
        pytest.fail(f"Unexpected support by {mainloop.name}: {expected}. See tests/refusals.py. {call}")
    return None
