"""What every module with transformers' experts interface has, and where it keeps its weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from itfs.abi import Dtype
from itfs.formats import FORMATS
from itfs.ops import checks
from itfs.ops.storage import Parts
from itfs.ops.weight_stack import Weights

NAME = "itfs"
_SUFFIXES = Parts("", "_scale", "_zero_point", "_global_scale")


def has_interface(module: Any) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def experts_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if has_interface(module)]


def projections(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def matrices(layer: Any, name: str) -> Tensor:
    """[experts, outputs, inputs], whichever way the layer stores them."""
    stored = getattr(layer, name)
    return stored.mT if layer.is_transposed else stored


def refusal(layer: Any, reason: str) -> ValueError:
    return ValueError(f'experts_implementation="{NAME}" cannot compute {type(layer).__name__}: {reason}')


@dataclass(frozen=True)
class Packing:
    """Quantised weights as a layer's parameters, each named by its projection and a suffix.

    They are integers, which a cast of the model leaves alone. The values are bytes [E, R, C / n, 16], so
    a transformers that doesn't know the format fails on their shape, and can't load them as plain weights.
    """

    format: str
    block_shape: tuple[int, int] | None = None
    a16: bool = True
    suffixes: Parts = _SUFFIXES

    def packed(self, weights: Weights) -> Parts:
        values = weights.values.view(torch.uint8).unflatten(2, (-1, 16))
        scale, overall = weights.scale, weights.global_scale
        assert scale is not None
        scale = scale.float().view(torch.int32) if self._has_float_scales else scale.view(torch.uint8)
        return Parts(
            values, scale, weights.zero_point, None if overall is None else overall.view(torch.int32)
        )

    def empty(self, shape: torch.Size, zero_point: bool) -> Parts:
        """What `packed` gives for matrices of this shape, on the meta device."""
        row, (experts, rows, columns) = FORMATS[self.format], shape
        high, wide = self.block_shape or (1, columns if self._has_float_scales else row.groups[0])
        grid = (experts, checks.ceil_div(rows, high), checks.ceil_div(columns, wide))
        with torch.device("meta"):
            return Parts(
                torch.empty(experts, rows, columns * row.bits // 128, 16, dtype=torch.uint8),
                torch.empty(grid, dtype=torch.int32 if self._has_float_scales else torch.uint8),
                torch.empty(grid, dtype=torch.uint8) if zero_point else None,
                torch.empty(experts, dtype=torch.int32) if row.global_scale else None,
            )

    def store(self, layer: Any, name: str, parts: Parts) -> None:
        delattr(layer, name)
        for suffix, part in zip(self.suffixes, parts, strict=True):
            if part is not None:
                layer.register_parameter(name + suffix, torch.nn.Parameter(part, requires_grad=False))
        layer.itfs_packing = self

    def weights(self, layer: Any, name: str, interleaved: bool) -> Weights:
        values, scale, zero_point, overall = (getattr(layer, name + suffix, None) for suffix in self.suffixes)
        assert values is not None and scale is not None
        if self._has_float_scales:
            scale = scale.view(torch.float32)
        elif Dtype.FP8 in FORMATS[self.format].scale_dtypes:
            scale = scale.view(torch.float8_e4m3fn)
        return Weights(
            values.flatten(2).view(checks.stored(FORMATS[self.format])[0]),
            scale,
            format=self.format,
            block_shape=self.block_shape,
            zero_point=zero_point,
            global_scale=None if overall is None else overall.view(torch.float32),
            interleaved=interleaved,
        )

    @property
    def _has_float_scales(self) -> bool:
        return Dtype.FP32 in FORMATS[self.format].scale_dtypes
