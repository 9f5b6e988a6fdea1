"""Quantises a loaded model's experts, and loads checkpoints whose experts stay packed."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from itfs.formats import FORMATS
from itfs.integrations.transformers.gates import gate_of
from itfs.integrations.transformers.layers import NAME, Packing, experts_of, matrices, projections
from itfs.ops import checks
from itfs.ops.storage import Parts
from itfs.ops.weight_stack import Weights


class ItfsConfig(QuantizationConfigMixin):
    """The `quantization_config` of a model that quantize_experts made."""

    def __init__(
        self,
        format: str,
        block_shape: Sequence[int] | None = None,
        zero_point: bool = False,
        a16: bool = True,
        quant_method: Any = NAME,
    ) -> None:
        formats = [name for name, row in FORMATS.items() if row.has_scales]
        if format not in formats:
            raise ValueError(
                f"format must be {checks.one_of([repr(name) for name in formats])}, got {format!r}."
            )
        self.quant_method, self.format, self.block_shape = quant_method, format, block_shape
        self.zero_point, self.a16 = zero_point, bool(checks.flag("a16", a16))


class ItfsQuantizer(HfQuantizer):
    requires_calibration = True  # so a checkpoint is only loaded, and never quantised on the way
    is_trainable = False
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def packing(self) -> Packing:
        config: Any = self.quantization_config
        return Packing(config.format, config.block_shape and tuple(config.block_shape), config.a16)

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> list[Any]:
        """The checkpoint has the modules' own names, which a model's converters would take for others."""
        return []

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        packing, zero_point = self.packing(), getattr(self.quantization_config, "zero_point", False)
        for layer in experts_of(model):
            for name in projections(layer):
                packing.store(layer, name, packing.empty(matrices(layer, name).shape, zero_point))
            layer.config._experts_implementation = NAME
            layer._is_hf_initialized = True  # the model's initialiser expects its own parameters


class Mxfp4Quantizer(ItfsQuantizer):
    """gpt-oss's checkpoints as they are. transformers' own quantizer would expand or rearrange them."""

    def packing(self) -> Packing:
        return Packing("mxfp4", suffixes=Parts("_blocks", "_scales", "_zero_point", "_global_scale"))

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> list[Any]:
        return weight_conversions


@torch.no_grad()
def quantize(model: Any, config: ItfsConfig) -> None:
    layers = experts_of(model)
    if not layers:
        raise ValueError(
            f"model must have transformers' experts interface, and {type(model).__name__} has none."
        )
    if getattr(model.config, "quantization_config", None) is not None:
        raise ValueError("model must not be quantised already. Load its 16-bit weights.")

    def quantized(layer: Any, name: str, experts: slice) -> Weights:
        w = matrices(layer, name)[experts].contiguous()
        return Weights.quantize(w, config.format, config.block_shape, config.zero_point)

    for layer in layers:  # a trial on one expert, so that a refusal leaves the whole model as it was
        gate_of(layer)
        for name in projections(layer):
            if matrices(layer, name).is_meta:
                raise ValueError(f"model must hold its weights, but {name} is offloaded.")
            quantized(layer, name, slice(1))
    quantizer = ItfsQuantizer(config)
    packing = quantizer.packing()
    for layer in layers:
        for name in projections(layer):
            packing.store(layer, name, packing.packed(quantized(layer, name, slice(None))))
        layer.config._experts_implementation = NAME
    model.hf_quantizer, model.is_quantized, model.quantization_method = quantizer, True, NAME
    model._weight_conversions = []  # save_pretrained would undo them, and split the packed bytes
    quantizer.postprocess_model(model)
