import importlib
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch

import itfs
from itfs import reference
from itfs.integrations.transformers import experts
from itfs.reference import cases

transformers = pytest.importorskip("transformers", minversion="5.17")

from safetensors import torch as safetensors  # noqa: E402
from transformers.activations import ACT2FN  # noqa: E402
from transformers.integrations import finegrained_fp8  # noqa: E402
from transformers.integrations.moe import use_experts_implementation  # noqa: E402

TINY = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 100,
    "initializer_range": 0.1,
}


@pytest.fixture(scope="module", autouse=True)
def registered():
    itfs.register_transformers()


def tiny_model(kind, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY | changes)
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, experts_implementation="itfs"
    ).eval()


def config_for(case):
    count, hidden, inter = case["w2"].shape
    sizes = {"num_local_experts": count, "hidden_size": hidden, "intermediate_size": inter}
    return transformers.MixtralConfig(**sizes, experts_implementation="itfs")


def experts_layer(case, activation="silu", **traits):
    """A module as a model defines one, holding the weights of `case`."""

    @use_experts_implementation(**traits)
    class ToyExperts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn = ACT2FN[activation]
            for name, layer in (
                ("gate_up_proj" if traits.get("has_gate", True) else "up_proj", 1),
                ("down_proj", 2),
            ):
                self.register_buffer(name, case[f"w{layer}"])
                self.register_buffer(f"{name}_bias", case.get(f"w{layer}_bias"))
                self.register_buffer(f"{name}_scale_inv", case.get(f"fc{layer}_scale"))

    return ToyExperts(config_for(case))


def fp8_layer(case, block_size=(128, 128)):
    class FP8Experts(finegrained_fp8.FP8Experts):
        pass

    decorate = use_experts_implementation(experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    layer = decorate(FP8Experts)(config_for(case), block_size=block_size)
    names = {"gate_up_proj": "w1", "down_proj": "w2"}
    names |= {"gate_up_proj_scale_inv": "fc1_scale", "down_proj_scale_inv": "fc2_scale"}
    for theirs, ours in names.items():
        setattr(layer, theirs, torch.nn.Parameter(case[ours], requires_grad=False))
    return layer


def run(layer, case):
    return layer(case["hidden_states"], case["topk_ids"], case["topk_weight"])


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("granitemoe", "cpu"),
        ("mixtral", "cpu"),
        ("gpt_oss", "cpu"),
        pytest.param("mixtral", "cuda", marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_a_model_gives_the_logits_of_eager(kind, device):
    model, tokens = tiny_model(kind).to(device), torch.arange(14, device=device).view(2, 7)
    got = model(tokens).logits
    model.set_experts_implementation("eager")
    assert reference.worst_row_error(got, model(tokens).logits) < 0.02


@pytest.mark.parametrize(("kind", "format"), [("mixtral", None), ("gpt_oss", None), ("mixtral", "nvfp4")])
def test_a_model_compiles_whole_and_refuses_to_train(kind, format):
    model, tokens = tiny_model(kind), torch.arange(7)[None]
    if format:
        itfs.quantize_experts(model, format)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        first, eager, after_eager = (run(tokens).logits for run in (compiled, model, compiled))
    assert torch.equal(first, eager) and torch.equal(after_eager, eager)
    with pytest.raises(NotImplementedError, match="no backward"):
        model(tokens, labels=tokens).loss.backward()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("swish", "silu"),
        ("gelu", "gelu"),
        ("gelu_new", "gelu_tanh"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("relu2",) * 2,
    ],
)
@pytest.mark.parametrize("gated", [True, False])
def test_activations_and_biases_are_passed_on(theirs, ours, gated):
    case = cases.moe_case(activation=ours, gated=gated, bias=True)
    layer = experts_layer(case, theirs, has_gate=gated, has_bias=True)
    assert torch.equal(run(layer, case), itfs.asm_moe(**case))


@pytest.mark.parametrize(
    ("mode", "make_layer"), [("int8", experts_layer), ("fp8", experts_layer), ("fp8_block", fp8_layer)]
)
def test_quantised_experts_find_their_scales(mode, make_layer):
    case = cases.moe_case(mode)
    assert torch.equal(run(make_layer(case), case), itfs.asm_moe(**case))


def test_activations_keep_16_bits_unless_the_checkpoint_quantises_them(monkeypatch):
    seen, case = [], cases.moe_case("fp8_block")
    monkeypatch.setattr(experts, "asm_moe", lambda x, a16, **rest: seen.append(a16) or x)
    run(experts_layer(case), case)
    run(fp8_layer(case), case)
    for options in ({}, {"a16": False}):
        itfs.quantize_experts(model := tiny_model("mixtral"), "int8", **options)
        model(torch.arange(3)[None])
    assert seen == [True, False, True, False]


@pytest.mark.parametrize(
    ("format", "block_size", "inter"),
    [("mxfp4", (128, 128), 64), ("mxfp8", (1, 32), 64), ("fp8", (128, 128), 160), ("fp8", None, 64)],
)
def test_transformers_fp8_layer_holds_fp4_mxfp8_and_halves_that_were_quantised_apart(
    format, block_size, inter
):
    case = cases.moe_case(inter=inter)
    block = (128, 128) if format == "fp8" else None
    gate, up, w2 = (itfs.Weights.quantize(w, format, block) for w in (*case["w1"].chunk(2, 1), case["w2"]))
    if block_size is None:
        gate, up, w2 = (itfs.Weights(w.values, w.scale.amax((1, 2), True)) for w in (gate, up, w2))
    w1 = itfs.Weights.join(gate, up)
    stored = {}
    for number, w in enumerate((w1, w2), 1):
        stored[f"w{number}"] = w.values.view(torch.int8) if format == "mxfp4" else w.values
        stored[f"fc{number}_scale"] = w.scale if format == "fp8" else w.scale.view(torch.float8_e8m0fnu)
    layer = fp8_layer(case | stored, block_size)
    layer.limit = 0.5
    want = itfs.asm_moe(**case | {"w1": w1, "w2": w2, "activation": itfs.Gate(limit=0.5)})
    assert torch.equal(run(layer, case), want)


def test_float32_states_from_autocast_are_converted():
    case = cases.moe_case()
    got = run(experts_layer(case), case | {"hidden_states": case["hidden_states"].float()})
    assert got.dtype == torch.float32 and torch.equal(got, itfs.asm_moe(**case).float())


@pytest.mark.parametrize("activation", ["relu", "gelu_10", "quick_gelu", "mish"])
def test_another_activation_is_refused_even_after_a_good_one(activation):
    layer = experts_layer(case := cases.moe_case())
    run(layer, case)
    layer.act_fn = ACT2FN[activation]
    with pytest.raises(ValueError, match="ToyExperts: its gate or activation"):
        run(layer, case)


def test_layers_that_cannot_be_computed_are_refused_by_name():
    fp8, tokens = cases.moe_case("fp8_block"), torch.arange(3)[None]
    for call, message in (
        (lambda: tiny_model("mixtral", torch.float32)(tokens), "MixtralExperts: .*dtype=torch.bfloat16"),
        (lambda: tiny_model("mixtral", intermediate_size=20)(tokens), "MixtralExperts: .*multiple of 8"),
        (lambda: run(experts_layer(fp8 | {"fc2_scale": None}), fp8), "no down_proj_scale_inv"),
        (lambda: run(experts_layer(fp8).to(torch.bfloat16), fp8), "ToyExperts: .*after the last cast"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


class Shrunk:
    """An architecture's default configs, with small sizes and gate limits that the test's values pass."""

    def __init__(self, configs):
        self.configs, self._experts_implementation = configs, "eager"

    def __getattr__(self, name):
        if name.endswith(("size", "dim")):
            return 32 if "inter" in name or "ffn" in name else 64
        if re.search(r"(num|n)_.*experts$", name):
            return 0 if "zero" in name else 4
        if name in ("swiglu_limit", "swiglu_limits"):
            return [0.5] if name.endswith("s") else 0.5
        for config in self.configs:
            if hasattr(config, name):
                return getattr(config, name)
        raise AttributeError(name)


def experts_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(
            r"^@use_experts_implementation.*\nclass (\w+)", path.read_text(), re.MULTILINE
        ):
            yield importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name


@torch.no_grad()
def test_every_architecture_with_the_experts_interface_matches_its_own_code():
    case, errors = cases.moe_case(experts=4, hidden=64), {}
    case["topk_ids"] = case["topk_ids"].long()
    for module, name in experts_classes():
        kinds = (kind for kind in vars(module).values() if inspect.isclass(kind))
        configs = [kind() for kind in kinds if transformers.PreTrainedConfig in kind.__mro__[1:]]
        config = Shrunk(sorted(configs, key=lambda config: "Text" not in type(config).__name__))
        kind = getattr(module, name)
        layer = kind(config, 0) if "layer_idx" in inspect.signature(kind).parameters else kind(config)
        torch.manual_seed(0)
        for parameter in layer.parameters():
            parameter.copy_(torch.randn_like(parameter).bfloat16() / 4)
        want = run(layer, case | {"hidden_states": case["hidden_states"].float()})
        config._experts_implementation = "itfs"
        errors[name] = reference.worst_row_error(run(layer.bfloat16(), case), want)
    assert len(errors) > 40 and {name: error for name, error in errors.items() if not error < 0.01} == {}


def logits(model):
    with torch.no_grad():
        return model(torch.arange(14).view(2, 7)).logits


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {}),
        ("mixtral", {"format": "fp8", "block_shape": (128, 128)}),
        ("granitemoe", {"format": "int8", "a16": False}),
        ("granitemoe", {"format": "int4"}),
        ("granitemoe", {"format": "mxfp8"}),
        ("mixtral", {"format": "nvfp4"}),
        ("gpt_oss", {"format": "mxfp4"}),
        ("mixtral", {"format": "uint4", "block_shape": (1, 32), "zero_point": True}),
    ],
)
def test_a_quantised_model_is_saved_and_loaded_whole(kind, options, tmp_path):
    model, rounded = tiny_model(kind), tiny_model(kind)
    rounding = {"format": "fp8"} | {name: value for name, value in options.items() if name != "a16"}
    for layer in (layer for layer in rounded.modules() if hasattr(layer, "has_gate")):
        for w in (layer.gate_up_proj.data, layer.down_proj.data):
            w = w.mT if layer.is_transposed else w
            w.copy_(itfs.Weights.quantize(w.contiguous(), **rounding).dequantize())
    model.set_experts_implementation("eager")
    itfs.quantize_experts(model, **options)
    want = logits(model)
    assert reference.worst_row_error(want, logits(rounded)) < 0.02
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.to(torch.bfloat16).save_pretrained(folder)
        model = load(folder)
        assert torch.equal(logits(model), want)


def test_a_quantised_model_fails_to_load_without_itfs_or_with_a_tensor_missing(tmp_path, monkeypatch):
    itfs.quantize_experts(model := tiny_model("mixtral"))
    model.save_pretrained(tmp_path)
    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    with monkeypatch.context() as unregistered, pytest.raises(RuntimeError, match="mismatch"):
        unregistered.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "itfs")
        load(tmp_path)
    kept = {name: tensor.clone() for name, tensor in tensors.items() if "down_proj_scale" not in name}
    safetensors.save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks .*down_proj_scale"):
        load(tmp_path)


@pytest.mark.parametrize("options", [{"format": "bf16"}, {"block_shape": (1, 64)}, {"zero_point": True}])
def test_a_refusal_to_quantise_leaves_the_model_as_it_was(options):
    model = tiny_model("mixtral")
    want = logits(model)
    with pytest.raises(ValueError, match=next(iter(options))):
        itfs.quantize_experts(model, **options)
    assert torch.equal(logits(model), want)


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe"])
def test_scales_that_were_attached_by_hand_are_never_dropped(kind, tmp_path):
    model = tiny_model(kind)
    for layer in [layer for layer in model.modules() if hasattr(layer, "has_gate")]:
        for name in ("gate_up_proj", "down_proj"):
            q, scale = itfs.quantize(getattr(layer, name), torch.float8_e4m3fn)
            setattr(layer, name, torch.nn.Parameter(q, requires_grad=False))
            layer.register_buffer(f"{name}_scale_inv", scale)
    with pytest.raises(ValueError, match="quantize_experts"):
        model.save_pretrained(tmp_path)
    transformers.PreTrainedModel.save_pretrained.__wrapped__(model, tmp_path)
    with pytest.raises(ValueError, match="would be dropped"):
        load(tmp_path)


def test_gpt_oss_runs_from_its_mxfp4_checkpoint_without_being_expanded(tmp_path):
    model = tiny_model("gpt_oss")
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        count, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (count, rows, columns // 32), dtype=torch.uint8)
    model.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    model.config.save_pretrained(tmp_path)
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    expanded = load(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    packed = load(tmp_path, experts_implementation="itfs")
    ours, theirs = (each.model.layers[0].mlp.experts for each in (packed, expanded))
    case = cases.moe_case(experts=4, hidden=64)
    want = run(theirs.float(), case | {"hidden_states": case["hidden_states"].float()})
    assert reference.worst_row_error(run(ours, case), want) < 0.01
    packed.save_pretrained(tmp_path / "again")
    saved = safetensors.load_file(tmp_path / "again/model.safetensors")
    assert saved.keys() == tensors.keys() and all(torch.equal(saved[name], tensors[name]) for name in saved)


def test_experts_that_never_reach_itfs_give_a_warning():
    with pytest.warns(UserWarning, match="no effect on Llama4TextExperts"):
        model = tiny_model("llama4_text", intermediate_size_mlp=32, head_dim=32)
    with pytest.warns(UserWarning, match="no effect on Llama4TextExperts"):
        model.set_experts_implementation("itfs")
    with pytest.raises(ValueError, match="experts interface"):
        itfs.quantize_experts(model)
    attention = {"rope_theta": 1e4}
    config = transformers.DbrxConfig(d_model=32, n_heads=2, n_layers=1, vocab_size=100, attn_config=attention)
    with pytest.warns(UserWarning, match="no effect on DbrxExperts"), torch.device("meta"):
        transformers.AutoModel.from_config(config, experts_implementation="itfs")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "experts_implementation")
        tiny_model("qwen2_moe", num_experts=4, moe_intermediate_size=32, shared_expert_intermediate_size=32)
