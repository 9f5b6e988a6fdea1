"""What the operations should give, in float64 torch, and made-up arguments to try them on."""

from itfs.reference.formulas import (
    ACTIVATIONS,
    BOUND_16_BIT,
    BOUND_FP8,
    BOUND_GEMM,
    BOUND_INT8,
    gated,
    gemm,
    mm,
    moe,
    moe_bound,
    route,
    row_errors,
    worst_row_error,
)

__all__ = [
    "ACTIVATIONS",
    "BOUND_16_BIT",
    "BOUND_FP8",
    "BOUND_GEMM",
    "BOUND_INT8",
    "gated",
    "gemm",
    "mm",
    "moe",
    "moe_bound",
    "route",
    "row_errors",
    "worst_row_error",
]
