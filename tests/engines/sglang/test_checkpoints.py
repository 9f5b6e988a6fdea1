"""Each form of checkpoint through SGLang's loader: a layer's experts against transformers' own."""

import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt.layers.quantization import get_quantization_config
from transformers import AutoModelForCausalLM, Glm4MoeConfig

import itfs
from tests.engines import checkpoints
from tests.engines.sglang.loading import (
    EXPERTS,
    as_rank,
    checkpoint,
    configure,
    empty_layer,
    expected,
    load,
    row_error,
    tokens,
)

# With 8-bit activations the documented bound is 8%, and with 16-bit ones 1%.
NARROW = ("fp8_block", "fp8_channel", "fp8_tensor", "int8")
FORMS = [form for form in checkpoints.FORMS if form not in ("fp8_block_linear", "mxfp4_quark")] + ["gpt_oss"]


def experts_of(model):
    return model.model.layers[1].mlp.experts


def error_of(form, layers, bound=None):
    """The error of the layers' summed results, as a share of the bound."""
    x, routing = tokens(dtype=getattr(torch, checkpoint(form).dtype))
    with torch.no_grad():
        want = experts_of(checkpoint(form).reference)(
            x.float(), routing.topk_ids.long(), routing.topk_weights
        )
    got = sum(layer(x.clone(), routing).float() for layer in layers)
    return row_error(got, want) / (bound or (0.08 if form in NARROW else 0.01))


@pytest.mark.parametrize("form", FORMS)
def test_the_experts_compute_what_the_checkpoint_means(form, monkeypatch):
    built = []
    monkeypatch.setattr(
        itfs, "MoE", lambda *args, cls=itfs.MoE, **options: built.append(options) or cls(*args, **options)
    )
    # SGLang has gpt-oss's attention only in kernels for GPUs and AMX. This test calls none.
    attention = "triton" if form == "gpt_oss" else "torch_native"
    layer = experts_of(load(checkpoint(form).path, attention_backend=attention))
    assert error_of(form, [layer]) < 1
    assert len(built) == checkpoints.LAYERS
    assert built[0]["a16"] or not form.endswith("_a16")

    held = {tensor.data_ptr() for tensor in layer.quant_method.experts(layer).buffers()}
    assert held <= {parameter.data_ptr() for parameter in layer.parameters()}, "there is a second copy"


@pytest.mark.parametrize(
    "form",
    ["fp16", "fp8_block", "fp8_block_a16", "fp8_tensor", "int8_a16", "int4_zp", "awq", "nvfp4", "mxfp4"],
)
@pytest.mark.parametrize("split, ranks", [("tp", 4), ("ep", 2)])
def test_the_ranks_parts_add_up(form, split, ranks, monkeypatch):
    """Four ranks cut blocks and groups of 128 in two."""
    monkeypatch.setattr("sglang.srt.layers.quantization.fp8._is_cpu", False)  # it cuts them only on a GPU
    layers = []
    for rank in range(ranks):
        with as_rank(**{f"moe_{split}_size": ranks, f"moe_{split}_rank": rank}):
            layers.append(experts_of(load(checkpoint(form).path)))
    assert error_of(form, layers) < 1
    assert error_of(form, layers[1:]) > 1


@pytest.mark.parametrize("form", ["int4_zp", "gptq", "nvfp4"])
def test_converted_weights_can_be_updated_in_place(form):
    model = load(checkpoint(form).path)
    for parameter in experts_of(model).parameters():
        parameter.view(torch.uint8).zero_()
    assert error_of(form, [experts_of(model)]) > 1
    model.load_weights(load_file(Path(checkpoint(form).path, "model.safetensors")).items())
    assert error_of(form, [experts_of(model)]) < 1


def renamed(form, scale="weight_scale", values=None, exponents=None):
    """Stores a matrix as `form` does, under other names and in other dtypes."""

    def store(w):
        tensors, meant = checkpoints.FORMS[form].store(w)
        stored, factor = tensors.values()
        return {
            "weight": stored.view(values or stored.dtype),
            scale: factor.view(exponents or factor.dtype),
        }, meant

    return store


def int8_blocks(w):
    values, scale = itfs.quantize(w, torch.int8, (128, 128))
    return {"weight": values, "weight_scale_inv": scale}, values * scale.kron(torch.ones(128, 128))


def quark(weight, inputs):
    scheme = {"weight": weight, "input_tensors": inputs}
    export = {"kv_cache_group": [], "pack_method": "reorder"}
    layers = {"layer_quant_config": {}, "layer_type_quant_config": {}, "exclude": []}
    return {
        "quant_method": "quark",
        "global_quant_config": scheme,
        "export": export,
        **layers,
        "packed_modules_mapping": {},
    }


FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
QUARK_FP4 = {
    "dtype": "fp4",
    "qscheme": "per_group",
    "group_size": 32,
    "scale_format": "e8m0",
    "is_dynamic": False,
}
# SGLang's name for a quantisation, its configuration, and how it stores a matrix.
OTHER_METHODS = {
    "DeepSeek-V4": (
        "fp8",
        FP8_CONFIG,
        renamed("mxfp4", "weight_scale_inv", torch.int8, torch.float8_e8m0fnu),
    ),
    "MiniMax-M3": (
        "mxfp8",
        FP8_CONFIG | {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        renamed("mxfp8", "weight_scale_inv"),
    ),
    "w8a8_int8": ("w8a8_int8", {}, renamed("int8")),
    "w8a8_fp8": ("w8a8_fp8", {"quant_method": "w8a8_fp8"}, renamed("fp8_channel")),
    "blockwise_int8": ("blockwise_int8", FP8_CONFIG | {"quant_method": "blockwise_int8"}, int8_blocks),
    "ModelOpt FP8": ("modelopt_fp8", {"quant_algo": "FP8"}, renamed("fp8_tensor")),
    "Quark FP8": ("quark", quark(QUARK_FP8, QUARK_FP8), renamed("fp8_tensor")),
    "Quark MXFP4": ("quark", quark(QUARK_FP4, QUARK_FP4 | {"is_dynamic": True}), renamed("mxfp4")),
}
WIDE_METHODS = ("DeepSeek-V4", "MiniMax-M3", "Quark MXFP4")


@pytest.mark.parametrize("name", OTHER_METHODS)
def test_a_layer_of_each_other_quantisation(name):
    method, config, store = OTHER_METHODS[name]
    configure(checkpoint("bf16").path)
    config = get_quantization_config(method).from_config(config)
    config.is_fp4_experts = name == "DeepSeek-V4"
    layer, meant = empty_layer(quant_config=config), {}
    torch.manual_seed(0)
    for expert, (shard, size) in itertools.product(
        range(EXPERTS), {"w1": 0.1, "w3": 0.03, "w2": 0.1}.items()
    ):
        tensors, meant[shard, expert] = store(torch.randn(256, 256) * size)
        for suffix, tensor in tensors.items():
            key = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
            getattr(layer, key).weight_loader(
                getattr(layer, key), tensor, key, shard_id=shard, expert_id=expert
            )
    layer.quant_method.process_weights_after_loading(layer)
    gate, up, down = (torch.stack([meant[shard, e] for e in range(EXPERTS)]) for shard in ("w1", "w3", "w2"))
    x, routing = tokens()
    want = expected(SimpleNamespace(w13_weight=torch.cat([gate, up], 1), w2_weight=down), x, routing)
    assert row_error(layer(x, routing), want) < (0.01 if name in WIDE_METHODS else 0.08)


def test_a_16_bit_checkpoint_is_quantised_on_request(monkeypatch):
    monkeypatch.setattr(
        "sglang.srt.layers.quantization.fp8.Fp8LinearMethod.process_weights_after_loading", print
    )
    layer = experts_of(load(checkpoint("bf16").path, quantization="fp8"))
    assert layer.w13_weight.dtype == layer.w2_weight.dtype == torch.float8_e4m3fn
    assert error_of("bf16", [layer], bound=0.08) < 1


def test_a_model_that_scales_the_sum_itself_is_not_scaled_twice(tmp_path):
    torch.manual_seed(0)
    sizes = {"moe_intermediate_size": 64, "intermediate_size": 64, "n_routed_experts": 8}
    config = Glm4MoeConfig(**checkpoints.SIZES, **sizes, first_k_dense_replace=0, routed_scaling_factor=2.5)
    reference = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    reference.save_pretrained(tmp_path)
    x, _ = tokens()
    with torch.no_grad():
        want = reference.float().model.layers[1].mlp(x.float()[None])[0]
        assert row_error(load(str(tmp_path)).model.layers[1].mlp.forward_normal(x), want) < 0.02


@pytest.mark.parametrize(
    "form, old, new, reason",
    [
        ("gptq", '"desc_act": false', '"desc_act": true', "desc_act"),
        ("gptq", '"bits": 4', '"bits": 8', "4 bits, not 8"),
        ("int4", '"group_size": 32', '"group_size": 32, "actorder": "group"', "actorder"),
        ("int8_a16", '"symmetric": true', '"symmetric": false', "asymmetric int8"),
    ],
)
def test_a_checkpoint_that_itfs_cannot_compute_stops_the_start(form, old, new, reason, tmp_path):
    config = Path(shutil.copytree(checkpoint(form).path, tmp_path / "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text())).replace(old, new))
    with pytest.raises(ValueError, match=rf"itfs cannot compute model\.layers\.0\.mlp\.experts: .*{reason}"):
        load(str(config.parent))


def test_a_tensor_in_another_dtype_than_the_configuration_says_is_not_cast():
    model = load(checkpoint("mxfp4").path)
    with pytest.raises(ValueError, match=r"weight_scale must be torch\.uint8, .* got torch\.bfloat16"):
        model.load_weights(
            [("model.layers.0.mlp.experts.0.up_proj.weight_scale", torch.ones(256, 8).bfloat16())]
        )
