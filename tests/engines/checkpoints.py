"""Tiny random checkpoints, stored as each quantiser stores them, and the float32 models that they stand for.

Nothing here uses itfs, so a layout that it misreads is not also miswritten.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Glm4MoeConfig, GptOssConfig, Qwen3MoeConfig

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])
LAYERS = 2
SIZES = {
    "vocab_size": 256,
    "hidden_size": 256,
    "num_hidden_layers": LAYERS,
    "num_experts_per_tok": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.05,
}
ATTENTION = [f"model.layers.{n}.self_attn.{p}_proj" for n in range(LAYERS) for p in "qkvo"]
ROUTERS = [f"model.layers.{n}.mlp.gate" for n in range(LAYERS)]
NOT_EXPERTS = ["lm_head", *ATTENTION, *ROUTERS]


@dataclass(frozen=True)
class Checkpoint:
    path: str
    dtype: str
    reference: torch.nn.Module


@dataclass(frozen=True)
class Form:
    store: Callable | None = None  # from a matrix to its tensors by suffix, and the matrix that they mean
    config: dict | None = None
    dtype: str = "bfloat16"
    quantises: str = ".experts."


def _largest(w, rows, columns):
    """The largest magnitude in each block."""
    return w.abs().unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))


def _spread(scale, w):
    rows, columns = (size // blocks for size, blocks in zip(w.shape, scale.shape, strict=True))
    return scale.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def _eight_bits(w, dtype, block, name="weight_scale"):
    rows, columns = (size or whole for size, whole in zip(block, w.shape, strict=True))
    scale = _largest(w, rows, columns) / (448 if dtype == FP8 else 127)
    values = w / _spread(scale, w)
    values = (values if dtype == FP8 else values.round()).to(dtype)
    return {"weight": values, name: scale if any(block) else scale[0]}, values.float() * _spread(scale, w)


def _integers(w, bits, group, symmetric, dtype):
    """Signed values, scales and signed zero points, by groups, and the matrix that they mean."""
    top = 2 ** (bits - 1)
    scale = (_largest(w, 1, group or w.shape[1]) / (top - 1)).to(dtype)
    zero = torch.zeros(scale.shape) if symmetric else torch.randint(-3, 3, scale.shape)
    values = ((w / _spread(scale, w)).round() + _spread(zero, w)).clamp(-top, top - 1)
    return values.char(), scale, zero.char(), (values - _spread(zero, w)) * _spread(scale, w)


def _packed(w, bits, group, symmetric=True):
    values, scale, zero, meant = _integers(w, bits, group, symmetric, torch.bfloat16)
    tensors = {"weight_packed": pack_to_int32(values, bits), "weight_scale": scale}
    if not symmetric:
        tensors["weight_zero_point"] = pack_to_int32(zero, bits, packed_dim=0)
    return tensors | {"weight_shape": torch.tensor(w.shape)}, meant


def _gptq(w):
    values, scale, zero, meant = _integers(w, 4, 64, True, torch.float16)
    qweight, qzeros = pack_to_int32(values, 4).T, pack_to_int32(zero.T - 1, 4)
    g_idx = torch.arange(w.shape[1], dtype=torch.int32) // 64
    return {"qweight": qweight, "scales": scale.T, "qzeros": qzeros, "g_idx": g_idx}, meant


def _awq(w):
    values, scale, zero, meant = _integers(w, 4, 128, False, torch.float16)
    qweight, qzeros = (
        pack_to_int32(t.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)
        for t in (values, zero)
    )
    return {"qweight": qweight, "scales": scale.T, "qzeros": qzeros}, meant


def _fp4(w, scale):
    values = E2M1[((w / _spread(scale, w))[..., None] - E2M1).abs().argmin(-1)]
    return pack_fp4_to_uint8(values), values * _spread(scale, w)


def mxfp4(w):
    exponent = (_largest(w, 1, 32) / 6).log2().ceil()
    values, meant = _fp4(w, exponent.exp2())
    return {"weight_packed": values, "weight_scale": (exponent + 127).byte()}, meant


def _quark_mxfp4(w):
    tensors, meant = mxfp4(w)
    return {"weight": tensors.pop("weight_packed"), **tensors}, meant


def _nvfp4(w):
    divisor = 448 * 6 / w.abs().max()
    scale = (_largest(w, 1, 16) / 6 * divisor).to(FP8)
    values, meant = _fp4(w, scale.float() / divisor)
    return {"weight_packed": values, "weight_scale": scale, "weight_global_scale": divisor[None]}, meant


def _modelopt_nvfp4(w):
    tensors, meant = _nvfp4(w)
    values, scale, divisor = tensors.values()
    scalars = {"weight_scale_2": 1 / divisor[0], "input_scale": torch.tensor(1.0)}
    return {"weight": values, "weight_scale": scale, **scalars}, meant


def _mxfp8(w):
    exponent = (_largest(w, 1, 32) / 448).log2().ceil()
    scale = _spread(exponent.exp2(), w)
    values = (w / scale).to(FP8)
    return {"weight": values, "weight_scale": (exponent + 127).byte()}, values.float() * scale


def _compressed(layout, kind, bits, strategy, inputs=None, **weights):
    number = {"type": kind, "num_bits": bits, "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": number | {"strategy": strategy, **weights},
        "input_activations": inputs and number | {"dynamic": True, **inputs},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": f"{layout}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": NOT_EXPERTS,
    }


def _fp8(ignored, **more):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ignored, **more}


_BY_TOKEN = {"strategy": "token"}
_MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
_QUARK_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_QUARK = {
    "quant_method": "quark",
    "global_quant_config": {
        "weight": _QUARK_MX | {"is_dynamic": False},
        "input_tensors": _QUARK_MX | {"is_dynamic": True},
    },
    "layer_quant_config": {},
    "layer_type_quant_config": {},
    "exclude": NOT_EXPERTS,
    "export": {"kv_cache_group": [], "pack_method": "reorder"},
}
_fp8_block = partial(_eight_bits, dtype=FP8, block=(128, 128), name="weight_scale_inv")

FORMS = {
    "bf16": Form(),
    "fp16": Form(dtype="float16"),
    "fp8_block": Form(_fp8_block, _fp8(NOT_EXPERTS, weight_block_size=[128, 128])),
    "fp8_block_linear": Form(_fp8_block, _fp8(ROUTERS, weight_block_size=[128, 128]), quantises="_proj."),
    "fp8_tensor": Form(partial(_eight_bits, dtype=FP8, block=(0, 0)), _fp8(NOT_EXPERTS)),
    "fp8_channel": Form(
        partial(_eight_bits, dtype=FP8, block=(1, 0)), _compressed("float", "float", 8, "channel", _BY_TOKEN)
    ),
    "int8": Form(
        partial(_eight_bits, dtype=torch.int8, block=(1, 0)),
        _compressed("int", "int", 8, "channel", _BY_TOKEN),
    ),
    "int8_a16": Form(partial(_packed, bits=8, group=0), _compressed("pack", "int", 8, "channel")),
    "int4": Form(partial(_packed, bits=4, group=32), _compressed("pack", "int", 4, "group", group_size=32)),
    "int4_zp": Form(
        partial(_packed, bits=4, group=128, symmetric=False),
        _compressed("pack", "int", 4, "group", group_size=128, symmetric=False),
    ),
    "gptq": Form(
        _gptq,
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False},
        "float16",
    ),
    "awq": Form(
        _awq,
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
        | {"modules_to_not_convert": NOT_EXPERTS},
        "float16",
    ),
    "mxfp4": Form(mxfp4, _compressed("mxfp4-pack", "float", 4, "group", **_MX)),
    "mxfp4_quark": Form(_quark_mxfp4, _QUARK),
    "mxfp8": Form(_mxfp8, _compressed("mxfp8", "float", 8, "group", {"strategy": "group", **_MX}, **_MX)),
    "nvfp4": Form(_nvfp4, _compressed("nvfp4-pack", "float", 4, "tensor_group", group_size=16)),
    "nvfp4_modelopt": Form(
        _modelopt_nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": NOT_EXPERTS},
    ),
}


def qwen3():
    return Qwen3MoeConfig(**SIZES, moe_intermediate_size=256, num_experts=8, norm_topk_prob=True)


def glm4():
    """It has a shared expert, and DeepSeek-V3's router: sigmoid, bias, groups and a routed scale."""
    router = {"n_group": 4, "topk_group": 3, "routed_scaling_factor": 1.5}
    return Glm4MoeConfig(
        **SIZES, **router, moe_intermediate_size=256, n_routed_experts=8, first_k_dense_replace=0
    )


def make(form, folder, zeroed=False, model=qwen3):
    """Writes a two-layer model. With `zeroed`, its experts give zero and its reference's still do not."""
    form, file = FORMS[form], Path(folder, "model.safetensors")
    torch.manual_seed(0)
    config = model()
    AutoModelForCausalLM.from_config(config, dtype=getattr(torch, form.dtype)).save_pretrained(folder)

    stored, meant = {}, {}
    for name, w in load_file(file).items():
        # A steep router gives the last chosen expert little weight, so a near tie for its place is harmless.
        # Gate and up differ in size, so that one's scale can't pass for the other's.
        w = w * next(
            (f for part, f in ((".gate.", 3), ("up_proj", 0.5), ("down_proj", 2)) if part in name), 1
        )
        if name.endswith("correction_bias"):
            # A sigmoid's weights are alike, so a near tie would matter. This bias leaves none, and puts
            # the best expert in the worst group.
            stored[name] = meant[name] = torch.tensor([20.0, -40, 8, 2, 6, 0, 4, -2])
            continue
        tensors, meant[name] = {"weight": w}, w
        if form.store and form.quantises in name:
            tensors, meant[name] = form.store(w.float())
        if zeroed and "down_proj" in name:
            factor = next(
                key for key in ("weight_scale_inv", "weight_scale", "scales", "weight") if key in tensors
            )
            tensors[factor] = torch.zeros_like(tensors[factor])
        stored |= {name.removesuffix("weight") + key: t.contiguous() for key, t in tensors.items()}

    save_file(meant, file)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    file.unlink()  # the reference may still map the old file
    save_file(stored, file)
    if form.config:
        config.quantization_config = form.config
    config.architectures, config.dtype = [type(reference).__name__], form.dtype
    config.save_pretrained(folder)
    return Checkpoint(str(folder), form.dtype, reference)


def make_gpt_oss(folder):
    """Writes a two-layer gpt-oss as it is released: MXFP4, biases, and gate and up rows interleaved."""
    file = Path(folder, "model.safetensors")
    torch.manual_seed(0)
    config = GptOssConfig(**SIZES, intermediate_size=96, num_local_experts=8, sliding_window=16)
    reference = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).float().eval()
    stored = {}
    for name, w in reference.requires_grad_(False).named_parameters():
        if name.endswith("proj_bias"):
            w.copy_(torch.randn(w.shape).bfloat16() / (1 if "gate_up" in name else 8))
        if name.endswith("router.weight"):
            w *= 4
        if not name.endswith("_proj"):
            stored[name] = w.bfloat16()
            continue
        # transformers holds [E, inputs, outputs]. The gate is made large enough to reach its limit.
        tensors, meant = mxfp4(w.mT.flatten(0, 1) * (4 if "gate_up" in name else 0.25))
        stored[f"{name}_blocks"] = tensors["weight_packed"].reshape(len(w), w.shape[2], -1, 16)
        stored[f"{name}_scales"] = tensors["weight_scale"].reshape(len(w), w.shape[2], -1)
        w.copy_(meant.view(w.mT.shape).mT)
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, file)
    config.architectures, config.dtype = ["GptOssForCausalLM"], "bfloat16"
    config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": NOT_EXPERTS}
    config.save_pretrained(folder)
    return Checkpoint(str(folder), "bfloat16", reference)
