"""itfs.MoE, and its batched form."""

import copy
import io

import pytest
import torch

import itfs
from itfs import Gate, MoE, Weights, reference
from itfs.ops.moe.batched import batched_moe
from itfs.ops.moe.checks import moe_problem
from itfs.ops.moe.launch import run_moe
from itfs.reference import cases
from itfs.reference.cases import moe_case
from itfs.runtime import calls
from tests.ops import exact, layouts
from tests.ops.judge import FLOAT32_NOISE, assert_exact, assert_moe, assert_same_bits
from tests.targets import put

GPT_OSS = Gate(limit=7, alpha=1.702, up_offset=1)
KEPT = (
    "activation",
    "a16",
    "w1_bias",
    "w2_bias",
    "expert_mask",
    "expert_map",
    "routed_scale",
    "weight_on_input",
)
modes = pytest.mark.parametrize("mode", ["bf16", "fp8_block", "fp8_block_input", "fp8_a16", "nvfp4"])


def layer_of(case):
    w1, w2 = (
        Weights(case[f"w{n}"], case[f"fc{n}_scale"]) if f"fc{n}_scale" in case else case[f"w{n}"]
        for n in (1, 2)
    )
    return MoE(w1, w2, **{name: case[name] for name in KEPT if name in case})


def call(layer, case, **options):
    inputs = (case[name] for name in ("hidden_states", "topk_weight", "topk_ids"))
    return layer(*inputs, x_scale=case.get("a8_scale"), **options)


@modes
def test_it_gives_the_bits_of_asm_moe(target, mode):
    case = target.put(moe_case(mode, bias=True))
    layer = layer_of(case)
    assert layer.workspace_size(16, 2) == itfs.moe_workspace_size(**case)
    workspace = layouts.dirty([layer.workspace_size(16, 2)], torch.uint8, target.device)
    assert_same_bits(call(layer, case, workspace=workspace), itfs.asm_moe(**case))


@modes
@pytest.mark.parametrize("tokens", [2, 150])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_map_in_any_order_with_a_scale_of_the_sum(target, mode, tokens, dtype):
    case, _ = exact.moe_case(mode, tokens=tokens, inter=192)
    places = torch.tensor([2, -1, 0, 1, -1, 2], dtype=dtype)
    ids = cases.Draw("cpu", seed=0).integers(-1, 6, tokens, 2)
    local = torch.cat([places, torch.tensor([-1])])[ids]
    want = reference.moe(**case | {"topk_ids": local}) / 4
    case = target.put(case | {"expert_map": places, "topk_ids": ids, "routed_scale": 0.25})
    assert_exact(call(layer_of(case), case), want, case, FLOAT32_NOISE)


@pytest.mark.parametrize("mode", ["bf16", "fp8_block", "nvfp4"])
@pytest.mark.parametrize("tokens", [2, 150])
def test_the_weight_on_the_input_comes_before_the_bias(target, mode, tokens):
    case = moe_case(mode, tokens=tokens, topk=1, bias=True)
    case["topk_weight"] = 2.0 ** cases.Draw("cpu", seed=0).integers(-2, 1, tokens, 1)
    weighted = {"hidden_states": case["hidden_states"] * case["topk_weight"].bfloat16()}
    on_device = target.put(case | {"weight_on_input": True})
    assert_moe(call(layer_of(on_device), on_device), case | weighted | {"topk_weight": torch.ones(tokens, 1)})


def test_ids_may_be_uint32(target):
    case = moe_case()
    case["topk_ids"][::3, 0] = -1
    want = itfs.asm_moe(**target.put(case))
    case = target.put(case | {"topk_ids": case["topk_ids"].view(torch.uint32)})
    assert_same_bits(call(layer_of(case), case), want)


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0), (3, 1, 2)])
def test_any_leading_axes(leading):
    case = moe_case("fp8_input", tokens=torch.Size(leading).numel())
    layer, want = layer_of(case), itfs.asm_moe(**case)
    by_token = ("hidden_states", "topk_weight", "topk_ids", "a8_scale")
    shaped = {name: case[name].view(*leading, case[name].shape[1]) for name in by_token}
    output = torch.empty(*leading, 256, dtype=torch.bfloat16)
    assert call(layer, shaped, output=output) is output
    for got in (output, call(layer, shaped), call(layer, case | {"hidden_states": shaped["hidden_states"]})):
        assert torch.equal(got, want.view(*leading, 256))


def test_it_copies_nothing_and_sees_every_update(device):
    case, other = (put(moe_case("fp8_block", seed=seed), device) for seed in (0, 1))
    case["w2"] = torch.nn.Parameter(case["w2"], requires_grad=False)
    layer = layer_of(case)
    call(layer, case)
    case["w1"].copy_(other["w1"])
    case["fc1_scale"].mul_(2)
    case["w2"].data = other["w2"]
    assert_same_bits(call(layer, case), itfs.asm_moe(**case))
    case["w2"].data = other["w2"][:4]
    with pytest.raises(ValueError, match="w2 must be"):
        call(layer, case)


def test_an_assignment_takes_effect_or_is_refused():
    case = moe_case(bias=True)
    layer = layer_of(case)
    call(layer, case)
    layer.w2_bias = case["w2_bias"] = torch.nn.Parameter(case["w2_bias"] + 1, requires_grad=False)
    assert_same_bits(call(layer, case), itfs.asm_moe(**case))
    for name, value in (("routed_scale", 2), ("expert_map", torch.arange(8))):
        with pytest.raises(AttributeError, match=name):
            setattr(layer, name, value)


def test_layers_that_are_alike_share_one_prepared_call():
    with calls.recorded() as seen:
        for seed, scale in ((0, 2), (1, 2), (1, 3)):
            case = moe_case("mxfp4", seed=seed, activation=Gate(limit=7)) | {"routed_scale": scale}
            assert_moe(call(layer_of(case), case), case)
    assert len(seen) == 2


@pytest.mark.parametrize("mode", ["bf16", "fp8_block", "nvfp4", "uint4"])
def test_a_cast_leaves_quantised_values_and_scales_alone(mode):
    case = moe_case(mode, bias=True)
    layer = layer_of(case)
    before = dict(layer.named_buffers())
    torch.nn.Sequential(layer).to(torch.float16)
    cast = {name for name, tensor in layer.named_buffers() if tensor is not before[name]}
    assert cast == {"w1_bias", "w2_bias", *(("w1", "w2") if mode == "bf16" else ())}
    case |= {name: case[name].half() for name in (*cast, "hidden_states")}
    assert_same_bits(call(layer, case), itfs.asm_moe(**case))
    assert all(tensor.is_meta for tensor in layer.to("meta", torch.bfloat16).buffers())


def test_it_is_copied_saved_and_hooked_as_any_module():
    case = moe_case("uint4_zero", activation=GPT_OSS)
    layer, other = layer_of(case), layer_of(moe_case("uint4_zero", activation=GPT_OSS, seed=1))
    want, file = call(layer, case), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    other.load_state_dict(layer.state_dict())
    for twin in (copy.deepcopy(layer), torch.load(file, weights_only=False), other):
        assert_same_bits(call(twin, case), want)
    layer.register_forward_hook(lambda module, inputs, result: -result)
    assert_same_bits(call(layer, case), -want)
    assert "uint4, experts=8, hidden=256, inter=128" in repr(layer)


def test_a_subclass_may_have_a_forward_with_other_arguments():
    case = moe_case()

    class Routed(MoE):
        def forward(self, x, *, sign):
            return sign * super().forward(x, case["topk_weight"], case["topk_ids"])

    assert_same_bits(Routed(case["w1"], case["w2"])(case["hidden_states"], sign=-1), -itfs.asm_moe(**case))


def test_shuffled_weights_cannot_take_the_place_of_a_layers_own():
    case = moe_case()
    layer, shuffled = layer_of(case), case["w1"].clone()
    shuffled.is_shuffled = True
    with pytest.raises(ValueError, match="w1 must be row-major"):
        layer.w1 = shuffled


@pytest.mark.parametrize("dynamic", [None, True])
def test_torch_compile_traces_every_form_whole(device, dynamic):
    torch.compiler.reset()
    case = moe_case("nvfp4", interleaved=True, bias=True, activation=GPT_OSS, device=device)
    layer = layer_of(case | {"routed_scale": 2.5, "expert_map": torch.arange(8, device=device).flip(0)})
    w1, w2, counts = case["w1"], case["w2"], torch.full((8,), 99, dtype=torch.int32, device=device)

    def forms(x, weight, ids):
        made = Weights(w1.values, w1.scale, format="nvfp4", global_scale=w1.global_scale, interleaved=True)
        return (
            layer(x[None], weight[None], ids[None]),
            itfs.asm_moe(x, made, w2, weight, ids, activation=Gate(limit=1.5, soft_caps=(4, None))),
            batched_moe(layer, x.expand(8, -1, -1), counts, expected_rows=len(x)),
        )

    compiled = torch.compile(forms, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for tokens in (5, 11):
        inputs = [case[name][:tokens] for name in ("hidden_states", "topk_weight", "topk_ids")]
        for got, want in zip(compiled(*inputs), forms(*inputs), strict=True):
            assert torch.equal(got, want)
        w2.global_scale.mul_(2)


def test_it_exports_and_has_no_backward_pass():
    case = moe_case("mxfp4", activation=GPT_OSS)
    layer, inputs = layer_of(case), tuple(case[name] for name in ("hidden_states", "topk_weight", "topk_ids"))
    exported = torch.export.export(layer, inputs).module()
    inputs[0].mul_(2)
    assert_same_bits(exported(*inputs), layer(*inputs))
    with pytest.raises(NotImplementedError, match=r"itfs\.MoE is for inference"):
        layer(inputs[0].requires_grad_(), *inputs[1:]).sum().backward()


@pytest.mark.gpu
def test_a_graph_replays_with_new_counts_routing_and_weights():
    case = moe_case("fp8_block", experts=3, device="cuda") | {"routed_scale": 2.5}
    rows, layer, graph = cases.batched(case, [1, 2, 3]), layer_of(case), torch.cuda.CUDAGraph()
    del rows["routed_scale"]
    output = torch.zeros_like(rows["hidden_states"])
    with torch.cuda.graph(graph):
        got = call(layer, case)
        batched_moe(layer, rows["hidden_states"], rows["counts"], output=output)
    rows["counts"].copy_(torch.tensor([16, 0, 5]))
    case["topk_ids"].copy_(case["topk_ids"].flip(0))
    case["fc2_scale"].mul_(2)
    graph.replay()
    assert_moe(got, case)
    assert_moe(output, rows)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("w1", {"w1": None}),
        ("itfs.Weights", {"w1": torch.zeros(8, 256, 128, dtype=torch.uint8)}),
        ("w2", {"w2": torch.zeros(8, 128, 256).bfloat16()}),
        ("w2", {"w2": Weights.quantize(torch.zeros(8, 256, 128), "mxfp4")}),
        ("w2", {"w2": Weights(torch.zeros(8, 256, 128).bfloat16(), interleaved=True)}),
        ("w1_bias", {"w1_bias": torch.zeros(8, 128)}),
        ("expert_map", {"expert_map": torch.zeros(8)}),
        ("expert_map", {"expert_map": torch.arange(8), "expert_mask": torch.ones(8).bool()}),
        ("routed_scale", {"routed_scale": 0}),
        ("routed_scale", {"routed_scale": torch.ones(1)}),
        ("weight_on_input", {"weight_on_input": "yes"}),
    ],
)
def test_a_wrong_layer_is_refused_when_it_is_made(name, options):
    case = moe_case()
    with pytest.raises((TypeError, ValueError), match=name):
        MoE(**{"w1": case["w1"], "w2": case["w2"]} | options)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", {"hidden_states": torch.zeros(16, 256)}),
        ("x", {"hidden_states": torch.zeros(16, 128).bfloat16()}),
        ("x", {"hidden_states": [1.0]}),
        ("x_scale", {"a8_scale": torch.ones(16, 1)}),
        ("x_scale", {"hidden_states": torch.zeros(16, 256).to(cases.FP8)}),
        ("topk_ids", {"topk_ids": None}),
        ("expert_map", {"expert_map": torch.tensor([0, 8])}),
    ],
)
def test_a_wrong_call_is_refused_in_the_layers_own_words(name, change):
    case, output = moe_case("fp8") | change, torch.full((16, 256), 3.0, dtype=torch.bfloat16)
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        call(layer_of(case), case, output=output)
    assert (output == 3).all()


def test_routing_with_other_leading_axes_is_refused():
    case = moe_case(tokens=6)
    with pytest.raises(ValueError, match="topk_weight must have x's leading axes"):
        layer_of(case)(
            case["hidden_states"].view(2, 3, -1), case["topk_weight"].view(3, 2, 2), case["topk_ids"]
        )


@pytest.mark.parametrize("mode", ["bf16", "fp8_input", "fp8_block_input", "int8", "mxfp4", "uint4_zero"])
@pytest.mark.parametrize(("rows", "counts"), [(4, [1, 0, 9, -2]), (150, [150, 0, 37, 129])])
def test_the_batched_form_uses_and_writes_only_the_live_rows(target, mode, rows, counts):
    case, _ = exact.moe_case(mode, tokens=rows, experts=4, topk=1, inter=192, bias=True)
    case = cases.batched(case, counts)
    want, dead = reference.moe(**case), torch.arange(rows) >= torch.tensor(counts)[:, None]
    one = {name: case[name][2] for name in ("hidden_states", "a8_scale") if name in case}
    one |= {"counts": None, "topk_ids": torch.full((rows, 1), 2), "topk_weight": (~dead[2, :, None]).float()}
    assert torch.equal(want[2], reference.moe(**case | one | {"output": None}))

    want[dead] = torch.nan
    case["hidden_states"].view(torch.uint8)[dead] = 0xFF
    if "a8_scale" in case:
        case["a8_scale"][dead] = torch.nan
    case = target.put(case)
    layer = layer_of(case | {"routed_scale": 3, "expert_map": torch.zeros(9, device=target.device).int()})
    output = layouts.padded(layouts.dirty(want.shape, torch.bfloat16, target.device))
    batched_moe(
        layer,
        layouts.padded(case["hidden_states"]),
        case["counts"],
        x_scale=layouts.column_major(case["a8_scale"]) if "a8_scale" in case else None,
        expected_rows=max(counts),
        output=output,
        workspace=layouts.dirty([moe_problem(case).plan().workspace_bytes], torch.uint8, target.device),
    )
    assert_exact(output, want, case, FLOAT32_NOISE)
    assert layouts.padding_is_intact(output)


def test_the_batched_output_may_be_the_input_and_no_other_part_of_it(device):
    case = put(cases.batched(moe_case("fp8_block", experts=3), [16] * 3), device)
    x, want = case["hidden_states"], run_moe(**case)
    buffer = torch.cat([x, x])
    with pytest.raises(ValueError, match="output"):
        run_moe(**case | {"hidden_states": buffer[:3]}, output=buffer[1:4])
    assert_same_bits(run_moe(**case, output=x[:]), want)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("counts", {"counts": torch.ones(3, dtype=torch.int64)}),
        ("counts", {"counts": torch.ones(4, dtype=torch.int32)}),
        ("x", {"x": torch.ones(4, 16, 256).bfloat16()}),
        ("x", {"x": torch.ones(16, 256).bfloat16()}),
        ("expected_rows", {"expected_rows": -1}),
    ],
)
def test_a_wrong_batched_call_is_refused(name, change):
    case = cases.batched(moe_case(experts=3), [1, 2, 3])
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        batched_moe(layer_of(case), **{"x": case["hidden_states"], "counts": case["counts"]} | change)


def test_the_tuner_times_a_mapped_and_a_batched_call_apart(device, tmp_path):
    case = moe_case("fp8_block", experts=3, topk=1, device=device)
    layer = layer_of(case | {"expert_map": torch.tensor([-1] * 60 + [2, 0, 1], device=device)})
    rows = cases.batched(case, [0, 0, 0])
    with itfs.autotune(tmp_path / "tuning.json"):
        call(layer, case)
        batched_moe(layer, rows["hidden_states"], rows["counts"], expected_rows=4)
    saved = (tmp_path / "tuning.json").read_text()
    assert "global_experts=63" in saved and "expected_rows<=4" in saved
