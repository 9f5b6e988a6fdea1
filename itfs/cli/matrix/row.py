"""One row of the feature matrix, as each rank runs it."""

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from itfs import reference
from itfs.cli.matrix.expert_kernels import Kernel
from itfs.ops.moe.launch import run_moe
from itfs.parallel.expert_parallel import ExpertParallel
from itfs.reference import cases

_PER_EXPERT = (
    "w1",
    "w2",
    "fc1_scale",
    "fc2_scale",
    "fc1_smooth_scale",
    "fc2_smooth_scale",
    "w1_bias",
    "w2_bias",
)
_MODEL_SIZE = 1024  # from here on, rounding alone stays within a mode's stated bound


class Sizes(NamedTuple):
    tokens: int  # of each rank
    hidden: int
    inter: int
    experts: int


class Row(NamedTuple):
    mode: str
    topk: int
    kernel: str
    dispatch: str  # ExpertParallel's, or "all_to_all_fixed"
    chunk_tokens: int | None


class Outcome(NamedTuple):
    error: float  # of the worst token
    bound: float
    refusal: str  # the kernel's own words, if it does not take this call


def evaluate(row: Row, kernel: Kernel, sizes: Sizes, device_type: str) -> Outcome:
    case, want, bound = _expected(row.mode, row.topk, sizes, device_type)
    moe = ExpertParallel(
        sizes.experts,
        dispatch=row.dispatch.removesuffix("_fixed"),
        max_tokens=sizes.tokens + 8 if row.dispatch.endswith("_fixed") else None,  # some rows are padding
        chunk_tokens=row.chunk_tokens,
    )
    refusals = []

    def compute(**arguments: Any) -> Tensor:
        try:
            return kernel(**arguments)
        except (TypeError, ValueError) as refusal:
            refusals.append(str(refusal))
            # Keeps the ranks in step, and raises if the fault is the arguments' and not this kernel's.
            return run_moe(**arguments)

    moe._kernel = compute
    first = 0 if row.dispatch == "all_reduce" else dist.get_rank() * sizes.tokens
    mine = slice(first, first + sizes.tokens)
    got = moe(**shard(case, mine, moe.local_experts))
    return Outcome(reference.worst_row_error(got, want[mine]), bound, "".join(refusals[:1]))


def shard(case: dict[str, Any], tokens: slice, experts: range) -> dict[str, Any]:
    """One rank's part of asm_moe's arguments."""
    weights = {name: case[name][experts.start : experts.stop] for name in _PER_EXPERT if name in case}
    return cases.token_rows(case, tokens) | weights


@functools.lru_cache(maxsize=1)  # rows come sorted by mode and topk
def _expected(mode: str, topk: int, sizes: Sizes, device_type: str) -> tuple[dict[str, Any], Tensor, float]:
    case = _layer(mode, sizes, device_type)
    case = case | cases.routing(len(case["hidden_states"]), sizes.experts, topk, device=device_type)
    want = reference.moe(**case)
    return (
        case,
        want,
        reference.moe_bound(case, want if min(sizes.hidden, sizes.inter) < _MODEL_SIZE else None),
    )


@functools.lru_cache(maxsize=1)
def _layer(mode: str, sizes: Sizes, device_type: str) -> dict[str, Any]:
    """The same on every rank: all the experts, and all the ranks' tokens."""
    whole = sizes._replace(tokens=sizes.tokens * dist.get_world_size())
    return cases.moe_case(mode, **whole._asdict(), device=torch.device(device_type))
