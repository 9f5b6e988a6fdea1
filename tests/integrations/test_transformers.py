import pytest
import torch

import itfs
from itfs import reference
from itfs.reference import cases

transformers = pytest.importorskip("transformers", minversion="5.17")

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


def config_for(case, **changes):
    experts, hidden, inter = case["w2"].shape
    sizes = {"num_local_experts": experts, "hidden_size": hidden, "intermediate_size": inter}
    return transformers.MixtralConfig(**sizes, **changes, experts_implementation="itfs")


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


def fp8_layer(case, **changes):
    class FP8Experts(finegrained_fp8.FP8Experts):
        pass

    decorate = use_experts_implementation(experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    layer = decorate(FP8Experts)(config_for(case, **changes), block_size=[128, 128])
    names = {"gate_up_proj": "w1", "down_proj": "w2"}
    names |= {"gate_up_proj_scale_inv": "fc1_scale", "down_proj_scale_inv": "fc2_scale"}
    layer.load_state_dict({theirs: case[ours] for theirs, ours in names.items()})
    return layer


def run(layer, case):
    return layer(case["hidden_states"], case["topk_ids"], case["topk_weight"])


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("granitemoe", "cpu"),
        ("mixtral", "cpu"),
        pytest.param("mixtral", "cuda", marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_a_model_gives_the_logits_of_eager(kind, device):
    model, tokens = tiny_model(kind).to(device), torch.arange(14, device=device).view(2, 7)
    got = model(tokens).logits
    model.set_experts_implementation("eager")
    assert reference.worst_row_error(got, model(tokens).logits) < 0.02


def test_a_model_compiles_whole_and_refuses_to_train():
    model, tokens = tiny_model("mixtral"), torch.arange(7)[None]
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
    case, fp8, tokens = cases.moe_case(), cases.moe_case("fp8_block"), torch.arange(3)[None]
    normalising = experts_layer(case)
    normalising.has_post_expert_norm = True
    fp4 = fp8 | {"w1": fp8["w1"].view(torch.int8)[..., ::2]}
    for call, message in (
        (lambda: tiny_model("gpt_oss")(tokens), "GptOssExperts: .*transposed"),
        (lambda: tiny_model("mixtral", torch.float32)(tokens), "MixtralExperts: .*dtype=torch.bfloat16"),
        (lambda: tiny_model("mixtral", intermediate_size=20)(tokens), "MixtralExperts: .*multiple of 8"),
        (lambda: run(normalising, case), "ToyExperts: it normalises"),
        (lambda: run(experts_layer(case, is_concatenated=False), case), "ToyExperts: .*interleaved"),
        (lambda: run(fp8_layer(fp8, swiglu_limit=10.0), fp8), "FP8Experts: its gate"),
        (lambda: run(experts_layer(fp8 | {"fc2_scale": None}), fp8), "no down_proj_scale_inv"),
        (lambda: run(experts_layer(fp8).to(torch.bfloat16), fp8), "ToyExperts: .*after the last cast"),
        (lambda: run(experts_layer(fp4), fp4), "ToyExperts: .*FP4"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
