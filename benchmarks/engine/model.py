"""Qwen3-30B-A3B with random weights. vLLM's worker imports this module, as its extension."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_FP8_DEVIATION = 50  # of the stored values: Gaussian ones stay below 448


def write_config(folder: Path, weights: str, layers: int) -> None:
    config: dict[str, Any] = {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 8192,
    }
    if weights == "fp8":
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "ignored_layers": [f"model.layers.{layer}.mlp.gate" for layer in range(layers)],
        }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    """The same weights in every engine, large enough that the experts decide the logits."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        parameters = dict(model.named_parameters())
        for name, w in parameters.items():
            if "norm" in name:
                w.fill_(1)
            elif name.endswith("weight"):
                generator = torch.Generator(w.device).manual_seed(zlib.crc32(name.encode()))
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

    def zero_experts(self) -> None:
        for name, w in self.get_model().named_parameters():
            if name.endswith("w2_weight"):
                w.data.view(torch.uint8).zero_()
