"""The public functions. They import transformers when they are called, since it is optional."""

from collections.abc import Sequence
from typing import Any


def register_transformers() -> None:
    """Makes `experts_implementation="itfs"` work in transformers 5.17 and later."""
    try:
        from itfs.integrations.transformers import hooks
    except ImportError as error:
        raise ImportError(f"register_transformers needs transformers 5.17 or later: {error}") from error
    hooks.install()


def quantize_experts(
    model: Any,
    format: str = "fp8",
    block_shape: Sequence[int] | None = None,
    *,
    zero_point: bool = False,
    a16: bool = True,
) -> None:
    """Quantises a loaded model's experts in place, and runs them on itfs. The model can then be saved.

    `format`, `block_shape` and `zero_point` are those of Weights.quantize, and `a16` is asm_moe's.
    """
    register_transformers()
    from itfs.integrations.transformers import quantizers

    quantizers.quantize(model, quantizers.ItfsConfig(format, block_shape, zero_point, a16))
