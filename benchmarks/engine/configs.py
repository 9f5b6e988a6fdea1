"""The models that the engines run."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]
    gib: int  # of the GPU's memory, for one engine
    most_difference: float  # between the mean logprobs of two back ends


_QWEN3_30B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
    "num_hidden_layers": 48,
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
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "ignored_layers": [f"model.layers.{layer}.mlp.gate" for layer in range(48)],
}
_GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "dtype": "bfloat16",
    "num_hidden_layers": 24,
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 150000.0, "original_max_position_embeddings": 4096}
    | {"factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    "quantization_config": {"quant_method": "mxfp4"},
}

MODELS = {
    "gpt-oss": Model(_GPT_OSS_20B, 18, 0.1),
    "qwen3-fp8": Model(_QWEN3_30B | {"quantization_config": _BLOCK_FP8}, 35, 0.15),
    "qwen3-bf16": Model(_QWEN3_30B, 64, 0.05),
}
