"""Which of a layer's parameters hold its weights, and what their bytes mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import itfs

PROJECTIONS = ("w13", "w2")  # SGLang's prefixes for the fused gate and up, and for down


@dataclass(frozen=True)
class Layout:
    """The first four fields are the names of parameters, less the projection's prefix."""

    values: str = "weight"
    scale: str | None = None
    zero_point: str | None = None
    global_scale: str | None = None
    format: str | None = None
    block_shapes: tuple[Sequence[int] | None, Sequence[int] | None] = (None, None)
    a16: bool | None = None
    quantize_after_loading: bool = False

    def tensors(self, layer: Any, projection: str) -> list[Any]:
        names = self.values, self.scale, self.zero_point, self.global_scale
        return [None if name is None else getattr(layer, f"{projection}_{name}") for name in names]

    def weights(
        self, layer: Any, projection: str, part: slice | None, gated: bool = False, interleaved: bool = False
    ) -> Any:
        """All the experts, or a `part` of them."""
        values, scale, zero_point, global_scale = (
            tensor if tensor is None or part is None else tensor[part]
            for tensor in self.tensors(layer, projection)
        )
        block_shape = self.block_shapes[PROJECTIONS.index(projection)]
        return itfs.Weights(
            values,
            scale,
            format=self.format,
            block_shape=block_shape,
            zero_point=zero_point,
            global_scale=global_scale,
            interleaved=interleaved,
            split_scales=gated and not interleaved and block_shape is not None,
        )


def layout_of(method: Any) -> Layout:
    """The parameters that one of SGLang's quantisation methods or schemes has created, as they are loaded."""
    match type(method).__name__:
        case "UnquantizedFusedMoEMethod":
            return Layout()
        case "Fp8MoEMethod" if method.quant_config.is_checkpoint_fp8_serialized:
            return _fp8(method)
        case "Fp8MoEMethod" if not method.block_quant:
            return Layout(scale="weight_scale", quantize_after_loading=True)
        case "ModelOptFp8MoEMethod" if method.quant_config.is_checkpoint_fp8_serialized:
            return Layout(scale="weight_scale")
        case "W8A8FP8MoEMethod" | "W8A8Int8MoEMethod":
            return Layout(scale="weight_scale")
        case "QuarkW8A8FP8MoE":
            return Layout(scale="weight_scale", a16=method.input_qscheme is None)
        case "BlockInt8MoEMethod":
            block = method.quant_config.weight_block_size
            return Layout(scale="weight_scale_inv", block_shapes=(block, block))
        case "Mxfp4MoEMethod":
            return Layout(scale="weight_scale", format="mxfp4")
        case "QuarkW4A4MXFp4MoE" if method.is_checkpoint_mxfp4_serialized:
            return Layout(scale="weight_scale", format="mxfp4")
        case "ModelOptNvFp4FusedMoEMethod":
            return Layout(scale="weight_scale", global_scale="weight_scale_2", format="nvfp4")
        case name:
            raise ValueError(f"it does not read these weights of SGLang's {name}")


def _fp8(method: Any) -> Layout:
    if method.is_fp4_expert or method.use_mxfp8:
        return Layout(scale="weight_scale_inv", format="mxfp4" if method.is_fp4_expert else "mxfp8")
    if not method.block_quant:
        return Layout(scale="weight_scale")
    block = method.weight_block_size
    return Layout(scale="weight_scale_inv", block_shapes=(block, method.w2_weight_block_size or block))
