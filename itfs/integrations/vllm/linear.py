"""Linear layers in FP8 by 128 x 128 blocks, on `fp8_gemm`."""

from typing import Any

import torch
from torch import Tensor

import itfs
from itfs.integrations.serving import NAME
from itfs.integrations.vllm import internals


def install() -> None:
    internals.register_operator("itfs_fp8_gemm", _gemm, fake_impl=_product)
    # vLLM takes the first kernel that fits. Only on Hopper is ours known to be the faster.
    internals.LINEAR_KERNELS.insert(0 if internals.is_hopper() else len(internals.LINEAR_KERNELS), ItfsLinear)


class ItfsLinear(internals.LinearBase):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.quant_fp8 = internals.QuantFP8(
            static=False,
            group_shape=config.activation_quant_key.scale.group_shape,
            use_ue8m0=False,
            column_major_scales=True,
        )

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        chosen = internals.current_backend() == NAME and not internals.batch_invariant()
        return chosen, None if chosen else f"needs --moe-backend {NAME}, and is not batch invariant"

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        x, w = config.activation_quant_key.scale, config.weight_quant_key.scale
        rows, columns = config.weight_shape
        fits = not x.static and (x.group_shape, w.group_shape) == ((1, 128), (128, 128))
        fits = fits and not config.activation_scale_ue8m0 and rows % 8 == columns % 128 == 0
        fits = fits and config.out_dtype in (torch.bfloat16, torch.float16)
        return fits, None if fits else "needs 128 x 128 blocks, dynamic float32 scales and a 16-bit output"

    def input_quant_key(self) -> Any:
        """Lets the operation before this layer quantise its own output."""
        return self.config.activation_quant_key

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return torch.ops.vllm.itfs_fp8_gemm(A, As, B, Bs.float(), self.config.out_dtype)


def _product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


def _gemm(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns its result: an operator that wrote into an argument could cost a copy when compiled."""
    return itfs.fp8_gemm((a, a_scale), (b, b_scale), _product(a, a_scale, b, b_scale, dtype))
