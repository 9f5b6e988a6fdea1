"""A layer with a router and a shared expert."""

import copy
import io

import pytest
import torch
from torch._subclasses import FakeTensorMode

import itfs
from itfs import Gate, MoE, Router, Weights, reference
from itfs.ops.moe.batched import batched_moe
from itfs.ops.moe.block import block_of
from itfs.reference.cases import Draw, moe_case
from itfs.runtime import calls
from itfs.tuning import choices
from tests.ops import exact, layouts
from tests.ops.judge import FLOAT32_NOISE, assert_exact, assert_moe, assert_same_bits
from tests.targets import Target, put

HELD = ("activation", "a16", "w1_bias", "w2_bias", "expert_mask", "expert_map", "routed_scale")
HELD += ("weight_on_input", "batch_invariant", "router", "shared")
PASSED = ("topk_weight", "topk_ids", "logits", "shared_weight", "padding")
GROUPED = {"scores": "sigmoid", "groups": 4, "top_groups": 2, "group_top": 2, "scale": 2.5}


def stacks(case):
    shape = case.get("block_shape")
    return tuple(
        Weights(case[f"w{n}"], case[f"fc{n}_scale"], block_shape=shape)
        if f"fc{n}_scale" in case
        else case[f"w{n}"]
        for n in (1, 2)
    )


def layer_of(case):
    return MoE(*stacks(case), **{name: case[name] for name in HELD if name in case})


def call(layer, case, **options):
    passed = {name: case[name] for name in PASSED if name in case}
    return layer(case["hidden_states"], x_scale=case.get("a8_scale"), **passed | options)


def run(case, device):
    """With a dirty workspace of just the promised size."""
    layer, tokens = layer_of(case), len(case["hidden_states"])
    size = layer.workspace_size(tokens, case["topk_ids"].shape[1] if "topk_ids" in case else None)
    return call(layer, case, workspace=layouts.dirty([size], torch.uint8, device))


def with_logits(case, ids=None, **rule):
    (tokens, topk), ids, draw = case["topk_ids"].shape, ids or len(case["w1"]), Draw("cpu", seed=2)
    router = Router(topk, selection_bias=draw.normal(ids) / 8 if rule else None, **rule)
    rest = {name: value for name, value in case.items() if name not in ("topk_ids", "topk_weight")}
    return rest | {"router": router, "logits": draw.normal(tokens, ids)}


def with_shared(case, mode, **sizes):
    shared = stacks(moe_case(mode, experts=1, seed=3, **sizes))
    return case | {
        "shared": shared,
        "shared_weight": Draw("cpu", seed=3).uniform(0, 1, len(case["hidden_states"])),
    }


def whole_block(shared_mode="fp8_block", **sizes):
    return with_shared(with_logits(moe_case("fp8_block", **sizes), **GROUPED), shared_mode)


def exact_with_shared(mode, tokens, shared_mode=None, shared_inter=192, **options):
    """The last expert of an exact case becomes the shared one, so the sums stay exact."""
    case, _ = exact.moe_case(mode, tokens=tokens, experts=4, topk=3, hidden=256, inter=192, **options)
    w1, w2 = stacks(case)
    shared = w1[3:], w2[3:]
    if shared_mode:
        other, _ = exact.moe_case(shared_mode, tokens=1, experts=1, topk=3, hidden=256, inter=shared_inter)
        shared = stacks(other)
    case = {
        name: value
        for name, value in case.items()
        if name not in ("fc1_scale", "fc2_scale", "block_shape", "output")
    }
    case |= {name: case[name][:3] for name in ("w1_bias", "w2_bias") if name in case}
    weight, ids = case["topk_weight"], case["topk_ids"]
    routing = {"topk_weight": weight[:, :2], "topk_ids": ids[:, :2] % 3, "shared_weight": weight[:, 2]}
    return case | routing | {"w1": w1[:3], "w2": w2[:3], "shared": shared}


def assert_exact_on(target, case):
    want = reference.moe(**case).bfloat16().double()
    assert_exact(run(target.put(case), target.device), want, case, FLOAT32_NOISE)


@pytest.mark.parametrize("rule", [{}, GROUPED, {"scores": "sqrt_softplus", "normalize": False}], ids=repr)
@pytest.mark.parametrize(("mode", "tokens"), [("bf16", 1), ("fp8_block", 3), ("mxfp4", 8), ("fp8_block", 70)])
@pytest.mark.smoke
def test_logits_give_the_bits_of_the_routers_own_choice(target, mode, tokens, rule):
    case = target.put(with_logits(moe_case(mode, tokens=tokens, experts=12, topk=3, hidden=128), **rule))
    got = run(case, target.device)
    assert_same_bits(got, layer_of(case)(case["hidden_states"], *case["router"](case["logits"])))
    assert_moe(got, case)


@pytest.mark.portable
def test_a_small_block_on_every_target(target):
    case = with_logits(moe_case(tokens=3, experts=8, hidden=64, inter=64), **GROUPED)
    case = with_shared(case, "bf16", hidden=64, inter=64) | {"routed_scale": 0.5}
    assert_moe(run(target.put(case), target.device), case)


@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize("table", ["expert_mask", "expert_map"])
def test_logits_have_a_column_for_each_global_expert(target, table, tokens):
    case = with_logits(moe_case(tokens=tokens, experts=5, topk=4, hidden=128), ids=8, **GROUPED)
    places = torch.tensor([4, -1, 0, 1, -1, 3, 2, -1])
    case |= {table: places if table == "expert_map" else places >= 0, "logits": case["logits"].bfloat16()}
    on_device = target.put(case)
    assert_moe(run(on_device | {"logits": layouts.padded(on_device["logits"])}, target.device), case)


@pytest.mark.parametrize("tokens", [4, 70])
def test_a_nan_logit_spoils_only_its_row_and_padding_goes_to_no_routed_expert(target, tokens):
    case = whole_block(tokens=tokens) | {"padding": torch.arange(tokens) % 4 == 2}
    case["logits"][1:3, 5] = torch.nan
    got, want = run(target.put(case), target.device).cpu(), reference.moe(**case)
    assert got[1].isnan().all() and not want[2].isnan().any()
    others = torch.arange(tokens) != 1
    assert reference.worst_row_error(got[others], want[others]) < reference.BOUND_FP8


@pytest.mark.parametrize("tokens", [1, 5, 150])
@pytest.mark.parametrize("mode", ["bf16", "fp8_block", "fp8_block_input", "int8", "nvfp4", "uint4_zero"])
@pytest.mark.smoke
def test_a_shared_expert_like_the_routed_ones_is_in_their_call(target, mode, tokens):
    with calls.recorded() as seen:
        assert_exact_on(target, exact_with_shared(mode, tokens))
    assert len(seen) == 1


@pytest.mark.parametrize("tokens", [1, 5, 150])
@pytest.mark.parametrize(
    ("mode", "shared_mode", "inter"),
    [
        ("mxfp4", "fp8_block", 192),
        ("uint4_zero", "uint4", 192),
        ("fp8_block", "bf16", 192),
        ("bf16", "bf16", 320),
    ],
)
def test_a_shared_expert_may_have_a_format_and_a_size_of_its_own(target, mode, shared_mode, inter, tokens):
    assert_exact_on(target, exact_with_shared(mode, tokens, shared_mode, inter))


@pytest.mark.parametrize("tokens", [2, 150])
@pytest.mark.parametrize("shared_mode", [None, "fp8_block"])
@pytest.mark.parametrize(
    "options",
    [
        {"routed_scale": 0.5},
        {"shared_weight": None},
        {"expert_mask": torch.tensor([1, 0, 1, 1]).bool()},
        {"expert_map": torch.tensor([2, -1, 0]), "routed_scale": 2},
        {"weight_on_input": True},
        {"bias": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_routed_experts_options_leave_the_shared_one_alone(target, options, shared_mode, tokens):
    case = exact_with_shared("bf16", tokens, shared_mode, bias="bias" in options)
    if "weight_on_input" in options:
        case["topk_weight"] = case["topk_weight"].sign()  # relu2 would take a weight of 2 to its third power
    assert_exact_on(target, case | {name: value for name, value in options.items() if name != "bias"})


@pytest.mark.parametrize(
    ("target", "mode", "tokens"),
    [
        pytest.param(Target("cpu", "sm_90a"), "bf16", 1, marks=pytest.mark.emulated),
        *(
            pytest.param(Target("cuda"), mode, tokens, marks=pytest.mark.gpu)
            for mode in ("bf16", "fp8_block", "mxfp4")
            for tokens in (1, 7, 40)
        ),
    ],
    indirect=["target"],
)
def test_every_tactic_is_exact_from_logits_with_a_shared_expert(target, mode, tokens):
    case = with_logits(exact_with_shared(mode, tokens))
    left_out = torch.arange(tokens)[:, None] % 3 == torch.arange(3)
    case |= {"router": Router(2, scale=2), "logits": -9.0 * left_out}  # each weight is 1
    want, case = reference.moe(**case).round(decimals=6), target.put(case)
    for tactic in block_of(case).routed.tactics():
        with calls.forced(tactic):
            assert_exact(run(case, target.device), want, f"tactic {tactic:#x}", FLOAT32_NOISE)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("shared_mode", ["fp8_block", "bf16"])
def test_the_output_may_be_the_input(target, shared_mode, tokens):
    case = whole_block(shared_mode, tokens=tokens, activation=Gate(limit=1.5, alpha=1.7, up_offset=1))
    case["shared_weight"] = case["shared_weight"].bfloat16()[:, None]
    on_device = target.put(case)
    x = on_device["hidden_states"] = layouts.padded(on_device["hidden_states"])
    assert call(layer_of(on_device), on_device, output=x) is x
    assert_moe(x, case)
    assert layouts.padding_is_intact(x)


@pytest.mark.parametrize("shared_mode", ["fp8_block", "bf16"])
def test_a_batch_invariant_row_does_not_depend_on_the_others(device, shared_mode):
    case = put(whole_block(shared_mode, tokens=70) | {"batch_invariant": True}, device)
    first = {name: case[name][:2] for name in ("hidden_states", "logits", "shared_weight")}
    assert_same_bits(run(case | first, device), run(case, device)[:2])


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0)])
def test_any_leading_axes(leading):
    tokens = torch.Size(leading).numel()
    case = whole_block("bf16", tokens=tokens) | {"padding": torch.arange(tokens) == 1}
    layer = layer_of(case)
    want = call(layer, case).view(*leading, 256)
    by_token = ("hidden_states", "logits", "shared_weight", "padding")
    shaped = {name: case[name].view(leading + case[name].shape[1:]) for name in by_token}
    with_axis, flat = (
        {"shared_weight": shaped["shared_weight"][..., None]},
        {"hidden_states": shaped["hidden_states"]},
    )
    for form in (shaped, shaped | with_axis, case | flat):
        assert torch.equal(call(layer, form), want)


def test_it_holds_the_callers_tensors_and_a_cast_leaves_the_bias_in_float32():
    case = whole_block("bf16")
    layer, bias = layer_of(case), case["router"].selection_bias
    call(layer, case)
    bias.copy_(bias.flip(0))
    case["shared"][1].mul_(2)
    assert_moe(call(layer, case), case)
    before = dict(layer.named_buffers())
    torch.nn.Sequential(layer).half()
    assert {name for name, now in layer.named_buffers() if now is not before[name]} == {
        "shared_w1",
        "shared_w2",
    }
    assert layer.router.selection_bias is bias
    assert all(tensor.is_meta for tensor in layer.to("meta", torch.bfloat16).buffers())
    assert layer.router.selection_bias.dtype == torch.float32
    for name in ("router", "shared"):
        with pytest.raises(AttributeError, match=f"{name} is fixed"):
            setattr(layer, name, case[name])


def test_it_is_copied_and_saved_as_any_module():
    case = whole_block()
    layer, other, file = layer_of(case), layer_of(whole_block()), io.BytesIO()
    for tensor in other.buffers():
        tensor.zero_()
    other.load_state_dict(layer.state_dict())
    torch.save(layer, file)
    file.seek(0)
    for twin in (copy.deepcopy(layer), torch.load(file, weights_only=False), other):
        assert_same_bits(call(twin, case), call(layer, case))


def test_torch_compile_traces_the_block_and_its_router_whole(device):
    torch.compiler.reset()
    case = put(whole_block("nvfp4"), device)
    layer = layer_of(case)

    def forms(x, logits, weight):
        routing = layer.router(logits[None], padding=weight[None] > 0.8)
        return layer(x[None], logits=logits[None], shared_weight=weight[None], padding=weight > 0.8), *routing

    compiled = torch.compile(forms, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 11):
        inputs = [case[name][:tokens] for name in ("hidden_states", "logits", "shared_weight")]
        for got, want in zip(compiled(*inputs), forms(*inputs), strict=True):
            assert torch.equal(got, want)
        layer.router.selection_bias.neg_()


def test_fake_tensors_give_the_shape():
    case = whole_block("bf16")
    layer = layer_of(case)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = {name: mode.from_tensor(case[name]) for name in ("hidden_states", "logits")}
        assert call(layer, fakes).shape == (16, 256)


@pytest.mark.gpu
@pytest.mark.parametrize("shared_mode", ["fp8_block", "bf16"])
def test_a_graph_replays_with_new_logits(shared_mode):
    case, graph = put(whole_block(shared_mode, tokens=4), "cuda"), torch.cuda.CUDAGraph()
    layer = layer_of(case)
    with torch.cuda.graph(graph):
        got, (_, ids) = call(layer, case), layer.router(case["logits"])
    case["logits"].neg_()
    case["shared_weight"].mul_(2)
    graph.replay()
    assert_moe(got, case)
    assert torch.equal(ids, reference.route(layer.router, case["logits"])[1])


def test_the_tuner_times_both_calls_of_a_block_as_calls_from_ids(device, tmp_path):
    case = put(whole_block("bf16", tokens=4), device)
    with itfs.autotune(tmp_path / "tuning.json"):
        assert_moe(call(layer_of(case), case), case)
    saved = (tmp_path / "tuning.json").read_text()
    assert "topk=2 experts=8" in saved and "topk=1 experts=1" in saved
    from_ids = put(moe_case("fp8_block", tokens=4), device)
    assert choices.key_of(block_of(case).routed) == choices.key_of(block_of(from_ids).routed)


def test_the_batched_form_runs_only_the_routed_experts():
    case, counts = whole_block(), torch.full((8,), 16, dtype=torch.int32)
    x = case["hidden_states"].expand(8, -1, -1)
    assert_same_bits(batched_moe(layer_of(case), x, counts), batched_moe(MoE(*stacks(case)), x, counts))


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("router must be an itfs.Router", {"router": "softmax"}),
        ("topk must be at most", {"router": Router(9)}),
        ("groups must divide the 8", {"router": Router(2, groups=3)}),
        (r"selection_bias must be \[8\]", {"router": Router(2, selection_bias=torch.zeros(9))}),
        ("shared must be a pair", {"shared": zeros(1, 256, 256)}),
        ("shared must be a pair", {"shared": (zeros(1, 256, 256), None)}),
        ("In shared: w1 must be one expert", {"shared": (zeros(256, 256), zeros(256, 128))}),
        ("In shared: w1 must be one expert", {"shared": (zeros(2, 256, 256), zeros(2, 256, 128))}),
        ("In shared: w1 must be", {"shared": (zeros(1, 256, 128), zeros(1, 128, 128))}),
        ("In shared: w2 must be bf16", {"shared": (zeros(1, 256, 256), zeros(1, 256, 128).half())}),
    ],
)
def test_a_wrong_block_is_refused_when_it_is_made(message, change):
    with pytest.raises((TypeError, ValueError), match=message):
        layer_of(whole_block() | change)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        (r"logits must be \[16, 8\]", {"logits": torch.zeros(16, 9)}),
        ("logits must be float32", {"logits": torch.zeros(16, 8).double()}),
        ("logits must be a torch.Tensor", {"logits": [0.0]}),
        ("logits must be None in a layer with no router", {"router": None}),
        ("topk_ids must be None with logits", {"topk_ids": torch.zeros(16, 2).int()}),
        ("topk_weight must be a torch.Tensor", {"logits": None}),
        ("shared_weight must be None", {"shared": None}),
        (r"shared_weight must be \[16\]", {"shared_weight": torch.ones(15)}),
        ("shared_weight must be float32", {"shared_weight": torch.ones(16).int()}),
        ("padding must be bool", {"padding": torch.ones(16)}),
        (
            "padding must be None",
            {
                "logits": None,
                "padding": torch.ones(16).bool(),
                "topk_weight": zeros(16, 2),
                "topk_ids": zeros(16, 2).int(),
            },
        ),
        ("In shared: x must be bfloat16", {"hidden_states": zeros(16, 256).half()}),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_written(message, change):
    case = whole_block("bf16") | change
    output = torch.full_like(case["hidden_states"], 3)
    with pytest.raises((TypeError, ValueError), match=message):
        call(layer_of(case), case, output=output)
    assert (output == 3).all()
