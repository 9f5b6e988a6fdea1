"""itfs, through its public functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import itfs
from benchmarks.contenders.base import Contender, Run
from benchmarks.data import GemmCase, MoeCase, column_major


def moe(case: MoeCase, **options: Any) -> Run:
    asm_moe, arguments = itfs.asm_moe, [case.arguments(copy) for copy in range(case.copies)]
    return lambda copy: asm_moe(*arguments[copy], **options)


def gemm(case: GemmCase) -> Run:
    """A's scales are column-major, as the peers get them."""
    mode, out = case.cell.mode, case.new_output()
    if mode != "masked":
        out = out.flatten(0, 1)
    if mode == "low-latency":
        mm_fp8, a, alpha = itfs.mm_fp8, case.a[0], (case.a_scale * case.b_scale).view(1)
        prepared = [itfs.prepare_low_latency_gemm_weights(b[0]) for b in case.b_copies]
        return lambda copy: mm_fp8(a, prepared[copy], alpha, out=out)

    lhs = case.a.flatten(0, 1), column_major(case.a_scale.flatten(0, 1))
    if mode == "normal":
        fp8_gemm, rhs = itfs.fp8_gemm, [(b[0], case.b_scale[0]) for b in case.b_copies]
        return lambda copy: fp8_gemm(lhs, rhs[copy], out)

    grouped, rhs, selector = (
        itfs.fp8_grouped_gemm,
        [(b, case.b_scale) for b in case.b_copies],
        case.selector(),
    )
    if mode == "contiguous":
        return lambda copy: grouped(lhs, rhs[copy], out, m_indices=selector)
    lhs, rows = (case.a, column_major(case.a_scale)), case.cell.tokens
    return lambda copy: grouped(lhs, rhs[copy], out, masked_m=selector, expected_m=rows)


def _tuned(prepare: Callable[[Any], Run], case: Any) -> Run:
    run = prepare(case)
    with itfs.autotune():
        run(0)
    return run


def _variants(prepare: Callable[[Any], Run]) -> tuple[Contender, ...]:
    # The cold and the warm one differ only in the process that they are given.
    untuned = (Contender(name, prepare) for name in ("itfs", "itfs-cold", "itfs-warm"))
    return (*untuned, Contender("itfs-tuned", partial(_tuned, prepare)))


MOE = (*_variants(moe), Contender("itfs-invariant", partial(moe, batch_invariant=True)))
GEMM = _variants(gemm)
