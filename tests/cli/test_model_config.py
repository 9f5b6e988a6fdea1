"""What --model makes of each family's config.json and of each quantiser's notes."""

import json
import re

import pytest
import torch

from itfs.cli.input import model_config
from itfs.cli.input.json_input import InputError
from itfs.cli.input.quantization import Quantization
from tests.cli.processes import INPUTS

CONFIG = json.loads((INPUTS / "config.json").read_text(encoding="utf-8"))
SIZES = "12 experts, top 2, hidden 256, intermediate 256"
FP8 = CONFIG["quantization_config"]
FP8_BLOCKS = "fp8 in 128 x 128 blocks (fp8_block)"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.json"


def layer_of(path, tp=1, ep=1, quant=(), **changes):
    path.write_text(json.dumps(CONFIG | changes, indent=1))
    return model_config.read(str(path), tp, ep, quant)


def scheme(kind, bits, strategy, targets=("Linear",), **more):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, **more}
    return {"weights": weights, "input_activations": {"num_bits": 8}, "targets": targets}


def compressed(*schemes, **more):
    groups = {f"group_{number}": each for number, each in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **more}


def quark(weight, **more):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}, **more}


def mixed(**algorithms):
    layers = {f"model.layers.3.mlp.{name}.0.w1": {"quant_algo": algo} for name, algo in algorithms.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def test_ranks_split_the_layer_and_no_expert_is_lost(path):
    layer = layer_of(path, tp=2, ep=8, num_experts=60)
    assert (layer.experts, layer.inter) == (8, 128)
    assert "60 experts (8 on each of 4 ranks, 7 on each of 4)" in str(layer)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_experts": None, "n_routed_experts": 12},
        {"num_local_experts": 12},
        {"num_experts": None, "moe_num_experts": [12, 12]},
        *(
            {"num_experts_per_tok": None, key: 2}
            for key in ("moe_k", "moe_topk", "moe_top_k", "num_experts_per_token", "top_k_experts")
        ),
        {"moe_intermediate_size": None, "intermediate_size": 256},
        {"moe_intermediate_size": None, "expert_ffn_hidden_size": 256, "ffn_hidden_size": 512},
        {"model_type": "inkling", "intermediate_size": 256, "dense_intermediate_size": 512},
        *(
            {"hidden_size": 512, key: 256}
            for key in ("moe_latent_size", "moe_hidden_size", "routed_expert_hidden_size")
        ),
        {"moe_latent_size": None, "moe_shared_expert_intermediate_size": 512, "swiglu_limits_shared": [7]},
        {"hidden_size": 64, "text_config": CONFIG | {"quantization_config": None}},
        {"hidden_size": 64, "thinker_config": {"text_config": CONFIG}},
    ],
)
def test_each_family_s_keys_are_understood(path, changes):
    assert str(layer_of(path, **changes)) == f"{SIZES}, gated silu, {FP8_BLOCKS}"


OPENAI = "gated silu (limit=7, alpha=1.702, up_offset=1)"


@pytest.mark.parametrize(
    ("changes", "gate"),
    [
        ({"mlp_hidden_act": "relu2"}, "ungated relu2"),
        ({"model_type": "nemotron_h", "hidden_act": None}, "ungated relu2"),
        ({"hidden_act": None, "hidden_activation": "gelu_pytorch_tanh"}, "gated gelu_tanh"),
        ({"swiglu_limit": 10.0}, "gated silu (limit=10)"),
        ({"swiglu_limit": 0}, "gated silu"),
        ({"model_type": "glm5_next_text"}, "gated silu (limit=10)"),
        ({"model_type": "glm5_next_text", "swiglu_limit": None}, "gated silu"),
        ({"hidden_act": "swigluoai"}, OPENAI),
        ({"model_type": "minimax_m3_vl_text", "swiglu_alpha": 1.702, "swiglu_limit": 7}, OPENAI),
        ({"model_type": "gpt_oss"}, f"{OPENAI}, interleaved, biases"),
        ({"swiglu_alpha": 1.5, "swiglu_beta": 0.5}, "gated silu (alpha=1.5, up_offset=0.5)"),
        ({"expert_swiglu_limit_list": [0, 0]}, "gated silu"),
        ({"expert_swiglu_limit_list": [4, 4]}, "gated silu (limit=4, limit_after=True)"),
        (
            {"swiglu_limits": [0, None, 7]},
            "gated silu (limit=7, limit_after=True; the limit is 7 in 1 of 3 layers)",
        ),
        ({"hidden_act": "situ", "activation_situ_beta": 4}, "gated silu (soft_caps=(4, None))"),
        ({"mlp_gate_softcap": 4.0, "mlp_up_softcap": 25.0}, "gated silu (soft_caps=(4, 25))"),
    ],
)
def test_the_line_gives_the_gate_s_numbers(path, changes, gate):
    assert str(layer_of(path, **changes)) == f"{SIZES}, {gate}, {FP8_BLOCKS}"


@pytest.mark.parametrize(
    ("changes", "remark"),
    [
        ({"model_type": "llama4_text"}, "; the routing weight multiplies the input"),
        ({"model_type": "muse_spark_text"}, "; the model normalises each expert's output"),
        ({"zero_expert_num": 6}, "; 6 more experts have no weights"),
        ({"model_type": "ernie4_5_vl_moe_text", "moe_intermediate_size": [256, 64]}, "the text's experts"),
    ],
)
def test_the_line_says_what_a_model_does_around_its_experts(path, changes, remark):
    line = str(layer_of(path, **changes))
    assert line.startswith(SIZES) and line.endswith(remark)


@pytest.mark.parametrize(
    ("stated", "want"),
    [
        (None, "bf16"),
        ({"quant_method": "fp8"}, "fp8 by tensor (fp8_tensor)"),
        ({"quant_method": "fbgemm_fp8"}, "fp8 by channel"),
        (FP8 | {"weight_block_size": [64, 32]}, "fp8 in 64 x 32 blocks"),
        (FP8 | {"expert_dtype": "fp4"}, "mxfp4"),
        (FP8 | {"expert_dtype": "fp8"}, FP8_BLOCKS),
        (FP8 | {"store_dtype": "mxfp4"}, "mxfp4"),
        (FP8 | {"expert_dtype": "fp4", "moe_quant_algo": "NVFP4"}, "nvfp4"),
        (FP8 | {"weight_block_size": [1, 32], "scale_fmt": "ue8m0"}, "mxfp8"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "mxfp8"),
        (NVFP4, "nvfp4"),
        (NVFP4 | {"quant_algo": None}, "bf16"),
        (mixed(experts="NVFP4", shared_experts="MXFP8"), "nvfp4"),
        (mixed(shared_experts="MXFP8"), "bf16"),
        (GPTQ, "uint4 in groups of 128"),
        (
            GPTQ | {"sym": False, "dynamic": {"-:.*attn.*": {}}},
            "uint4 in groups of 128 with zero points",
        ),
        (GPTQ | {"group_size": -1, "desc_act": True}, "uint4 by channel"),
        (AWQ, "uint4 in groups of 64 with zero points"),
        (quark(QUARK_FP4), "mxfp4"),
        (quark({"dtype": "fp8_e4m3", "qscheme": "per_channel"}), "fp8 by channel with 16-bit activations"),
        (quark({"dtype": "fp6_e2m3"}, layer_quant_config={"*.experts.*": {"weight": QUARK_FP4}}), "mxfp4"),
        (compressed(scheme("float", 8, "channel")), "fp8 by channel"),
        (compressed(scheme("int", 8, "tensor")), "int8 by tensor"),
        (
            compressed(scheme("int", 8, "block", block_structure=[128, 128])),
            "int8 in 128 x 128 blocks (int8_block)",
        ),
        (compressed(scheme("int", 4, "channel")), "uint4 by channel and int4 by channel"),
        (compressed(scheme("int", 4, "group", group_size=32)), "uint4 in groups of 32"),
        (
            compressed(scheme("int", 4, "group", group_size=32, symmetric=False)),
            "uint4 in groups of 32 with zero points (uint4_zero)",
        ),
        (compressed(scheme("float", 4, "group", group_size=32)), "mxfp4"),
        (compressed(scheme("float", 4, "tensor_group", group_size=16)), "nvfp4"),
        (compressed(scheme("float", 8, "group", group_size=32), format="mxfp8-quantized"), "mxfp8"),
        (
            compressed(scheme("int", 3, "group", ["re:.*self_attn.*"]), scheme("int", 8, "channel")),
            "int8 by channel",
        ),
        (
            compressed(
                scheme("float", 8, "channel"),
                scheme("float", 4, "group", [r"re:.*experts\.\d+\.(gate|up|down)_proj"], group_size=32),
            ),
            "mxfp4",
        ),
        (NVFP4 | {"ignore": ["*.mlp.shared_experts.*", "lm_head"]}, "nvfp4"),
        (NVFP4 | {"ignore": ["model.layers.0.mlp.experts*"]}, "nvfp4 and bf16"),
        (FP8 | {"modules_to_not_convert": ["mlp.experts"]}, "bf16"),
    ],
)
def test_the_line_names_the_experts_format(path, stated, want):
    assert str(layer_of(path, quantization_config=stated)) == f"{SIZES}, gated silu, {want}"


def test_fp4_experts_may_be_stated_outside_the_quantisation_config(path):
    assert layer_of(path, expert_dtype="fp4").quantizations == (Quantization("mxfp4"),)


def test_modelopt_s_own_file_is_read_unless_config_json_says_it_all(path):
    path.with_name("hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert layer_of(path, quantization_config=None).quantizations == (Quantization("nvfp4"),)
    assert layer_of(path).quantizations == (Quantization("fp8_block"),)
    path.with_name("hf_quant_config.json").write_text('{"quantization":\n{"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(InputError, match=r"hf_quant_config\.json, line 2: quant_algo must be"):
        layer_of(path, quantization_config=None)


def test_quant_adds_to_the_stated_mode_and_settles_an_open_one(path):
    assert layer_of(path, quant=["fp16"]).quantizations == (Quantization("fp8_block"), Quantization("fp16"))
    assert layer_of(path, quant=["mxfp4"], model_type="deepseek_v4").quantizations == (Quantization("mxfp4"),)


def quantized(stated, key, cause):
    return {"quantization_config": stated}, key, cause


@pytest.mark.parametrize(
    ("changes", "key", "cause"),
    [
        ({"tp": 3}, "moe_intermediate_size", "256 / --tp 3 is 85.3333, not a multiple of 16"),
        ({"tp": 4, "quantization_config": GPTQ}, "moe_intermediate_size", "not a multiple of 128"),
        ({"ep": 13}, "num_experts", "too few for --ep 13"),
        ({"num_experts": 2048}, "num_experts", "limit of 1,024 a rank"),
        ({"num_local_experts": 8}, "num_local_experts", "but num_experts is 12"),
        ({"num_experts_per_tok": 13}, "num_experts_per_tok", "from 1 to 12"),
        ({"hidden_size": 65_552}, "hidden_size", "to 65,536"),
        ({"hidden_size": [256, 512]}, "hidden_size", "must be one number"),
        ({"expert_latent_dim": 64}, "expert_latent_dim", "not understood"),
        ({"enable_moe_block": False}, "enable_moe_block", "not a mixture-of-experts model"),
        ({"hidden_act": "{{7*7}}"}, "hidden_act", "got '{{7*7}}'"),
        ({"swiglu_power": 2}, "swiglu_power", "not understood"),
        ({"swiglu_alpha": 1.702}, "swiglu_alpha", "not understood without"),
        ({"swiglu_limit": -1}, "swiglu_limit", "must be 0, or a number"),
        ({"swiglu_limit": float("nan")}, "swiglu_limit", "must be 0, or a number"),
        ({"swiglu_limit": 7, "swiglu_limits": [7]}, "swiglu_limits", "has one already"),
        ({"swiglu_limit": 7, "hidden_act": "relu2"}, "swiglu_limit", "the activation is relu2"),
        ({"hidden_act": "situ", "activation_situ_beta": None}, "activation_situ_beta", "is missing"),
        ({"expert_dtype": "fp6"}, "expert_dtype", "got 'fp6'"),
        ({"expert_dtype": "fp4", "quantization_config": None}, "expert_dtype", "nothing says how"),
        ({"model_type": "deepseek_v4"}, "quantization_config", "expert_dtype is missing"),
        quantized({"quant_method": "bitsandbytes"}, "quant_method", "got 'bitsandbytes'"),
        quantized(FP8 | {"weight_block_size": [1, 128]}, "weight_block_size", "each 32, 64 or 128"),
        quantized(NVFP4 | {"group_size": 32}, "group_size", "16 for nvfp4"),
        quantized(mixed(experts="INT8_PB_WO"), "quant_algo", "got 'INT8_PB_WO'"),
        quantized(GPTQ | {"desc_act": True}, "desc_act", "not supported"),
        quantized(GPTQ | {"bits": 8}, "bits", "got '8'"),
        quantized(GPTQ | {"group_size": 16}, "group_size", "one of 32, 64, 128"),
        quantized(GPTQ | {"dynamic": {"+:.*": {"bits": 8}}}, "+:.*", "may change the experts"),
        quantized(AWQ | {"version": "gemv"}, "version", "got 'gemv'"),
        quantized(quark({"dtype": "fp6_e2m3"}), "dtype", "got 'fp6_e2m3'"),
        quantized(compressed(scheme("int", 2, "group")), "num_bits", "2-bit int"),
        quantized(compressed(scheme("int", 8, "channel", symmetric=False)), "symmetric", "zero points"),
        quantized(compressed(scheme("int", 8, "group", group_size=128)), "strategy", "scaled by group"),
        quantized(compressed(scheme("int", 4, "group", actorder="group")), "actorder", "not supported"),
        ({"quantization_config": None, "dtype": "float32"}, "dtype", "unless --quant"),
        ({"text_config": {"dtype": "float16", "moe_num_experts": 0}}, "moe_num_experts", "from 1 to 4,096"),
    ],
)
def test_a_bad_model_is_refused_at_the_line_of_its_key(path, changes, key, cause):
    with pytest.raises(InputError, match=re.escape(cause)) as refusal:
        layer_of(path, **changes)
    line = int(re.search(r", line (\d+): ", refusal.value.message)[1])
    assert f'"{key}"' in path.read_text().splitlines()[line - 1]


def test_a_dense_model_is_refused(path):
    with pytest.raises(InputError, match="not a mixture-of-experts model"):
        layer_of(path, num_experts=None)


@pytest.mark.parametrize(
    ("family", "block"),
    [
        ("longcat_flash", "LongcatFlashMoE"),
        ("kimi_linear", "KimiLinearMoE"),
        ("mixtral", "MixtralSparseMoeBlock"),
    ],
)
def test_the_sizes_are_those_of_transformers_own_experts(path, family, block):
    config = pytest.importorskip("transformers").AutoConfig.for_model(family)
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config.to_json_file(path)
    layer = model_config.read(str(path), more_modes=["bf16"])
    with torch.device("meta"):
        experts = getattr(modeling, block)(config).experts
    assert experts.down_proj.shape == (layer.all_experts, layer.hidden, layer.inter)


def test_a_model_is_a_file_a_folder_or_a_hub_id(monkeypatch, path):
    hub, errors = pytest.importorskip("huggingface_hub"), pytest.importorskip("huggingface_hub.errors")
    plain, asked = layer_of(path, quantization_config=None), []

    def download(model, name):
        asked.append((model, name))
        if not path.with_name(name).exists():
            raise errors.EntryNotFoundError(name)
        return path.with_name(name)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.chdir(path.parent)
    path.with_name("models").mkdir()
    for mistyped in ("models/small", "other/config.json"):
        with pytest.raises(InputError, match="No such file"):
            model_config.read(mistyped)
    assert model_config.read(str(path.parent)) == model_config.read("maker/small-moe") == plain
    assert asked == [("maker/small-moe", "config.json"), ("maker/small-moe", "hf_quant_config.json")]
    path.with_name("hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert model_config.read("maker/small-moe").quantizations == (Quantization("fp8_tensor"),)
