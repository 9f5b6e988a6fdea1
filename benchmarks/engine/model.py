"""Random weights for a model. vLLM's worker imports this module, as its extension."""

import re
import zlib
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_FP8_DEVIATION = 50  # of the stored values: Gaussian ones stay below 448
_MXFP4_EXPONENTS = 119, 121  # with uniform nibbles, these give gpt-oss's rows a norm of about 1


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    """The same weights in every engine, large enough that the experts decide the logits."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        parameters = dict(model.named_parameters())
        for name, w in parameters.items():
            generator = torch.Generator(w.device).manual_seed(zlib.crc32(name.encode()))
            if "norm" in name:
                w.fill_(1)
            elif w.dtype == torch.uint8:
                w.random_(*_MXFP4_EXPONENTS if name.endswith("scale") else (0, 256), generator=generator)
            elif name.endswith(("bias", "sinks")):
                w.normal_(0, 0.05, generator=generator)
            elif name.endswith("weight"):
                # Attention averages tokens: at full strength it would send all to the same experts.
                gain = 0.25 if "o_proj" in name else 1
                deviation = 1 if "embed" in name else gain / w.shape[-1] ** 0.5
                if (scale := parameters.get(f"{name}_scale_inv")) is not None:
                    scale.uniform_(0.5, 1.5, generator=generator).mul_(deviation / _FP8_DEVIATION)
                    deviation = _FP8_DEVIATION
                w.copy_(torch.empty_like(w, dtype=torch.bfloat16).normal_(0, deviation, generator=generator))


class Extension:
    get_model: Any

    def kernel_classes(self) -> list[str]:
        methods = [getattr(module, "quant_method", None) for module in self.get_model().modules()]
        kernels = [method.moe_kernel.fused_experts for method in methods if hasattr(method, "moe_kernel")]
        kernels += [method.fp8_linear for method in methods if hasattr(method, "fp8_linear")]
        return sorted({f"{type(k).__module__.partition('.')[0]}'s {type(k).__name__}" for k in kernels})

    def keep_layers(self, count: int) -> None:
        """A later layer then reads zeros, and adds nothing."""
        for name, w in self.get_model().named_parameters():
            if (match := re.search(r"layers\.(\d+)\..*(norm|bias)", name)) and int(match[1]) >= count:
                w.data.zero_()

    def zero_experts(self) -> None:
        for name, w in self.get_model().named_parameters():
            if name.endswith("w2_weight"):
                w.data.view(torch.uint8).zero_()
