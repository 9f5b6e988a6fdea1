"""asm_moe's results in every mode, against exact cases and the float64 reference."""

import enum
import random

import pytest
import torch

import itfs
from itfs import reference
from itfs.abi import Activation
from itfs.modes import MODES, Mode
from itfs.ops.moe.checks import moe_problem
from itfs.reference.cases import moe_case
from itfs.runtime import calls
from tests.ops import exact, layouts
from tests.ops.judge import FLOAT32_NOISE, assert_close, assert_exact, assert_moe, assert_same_bits
from tests.targets import put

ONE_OF_EACH_KIND = ["bf16", "fp16", "fp8", "fp8_block", "fp8fnuz", "int8_smooth", "int8_a16", "int4"]


def tile_sized(mode, inter):
    """With block scales, the tile mainloop takes gated layers only in multiples of 64."""
    return inter + inter % 64 * (MODES[mode].scales == (128, 128))


@pytest.mark.smoke
@pytest.mark.portable
@pytest.mark.parametrize("mode", MODES)
def test_exact(target, mode):
    case, want = exact.moe_case(mode, tokens=13, inter=tile_sized(mode, 160))
    assert_exact(itfs.asm_moe(**target.put(case)), want, case, FLOAT32_NOISE)


@pytest.mark.parametrize("mode", MODES)
def test_exact_over_many_tiles_ungated_with_biases_in_fp16(target, mode):
    sizes = {"tokens": 300, "hidden": 672, "inter": 416}
    case, want = exact.moe_case(mode, **sizes, gated=False, bias=True, dtype=torch.float16)
    assert_exact(itfs.asm_moe(**target.put(case)), want, case, FLOAT32_NOISE)


@pytest.mark.parametrize("mode", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("tokens", [1, 40, 700])
def test_every_tactic_is_exact(device, mode, tokens):
    case, want = exact.moe_case(mode, tokens=tokens, experts=4, hidden=1056, inter=tile_sized(mode, 288))
    case, want = put(case, device), want.to(device)
    problem = moe_problem(case)
    assert problem.tactics()[0] == problem.plan().tactic
    for tactic in problem.tactics():
        workspace = layouts.dirty([itfs.moe_workspace_size(**case)], torch.uint8, device)
        output = layouts.dirty(want.shape, case["hidden_states"].dtype, device)
        with calls.forced(tactic):
            itfs.asm_moe(**case, workspace=workspace, output=output)
        assert_exact(output, want, f"tactic {tactic:#x}", FLOAT32_NOISE)


@pytest.mark.parametrize("mode", MODES)
def test_error_bound_at_a_models_sizes(target, mode):
    case = moe_case(mode, tokens=33, experts=3, hidden=1024, inter=512, device=target.device)
    assert_close(itfs.asm_moe(**case), reference.moe(**case), reference.moe_bound(case), mode)


@pytest.mark.parametrize("mode", MODES)
def test_every_activation_gated_and_ungated(target, mode):
    for gated in (True, False):
        for activation in Activation:
            case = moe_case(mode, tokens=5, experts=2, hidden=128, gated=gated, activation=activation.name)
            assert_moe(itfs.asm_moe(**target.put(case)), case)


@pytest.mark.portable
@pytest.mark.parametrize("activation", Activation, ids=lambda activation: activation.name)
def test_activation_follows_its_curve(target, activation):
    """Closely enough to tell the two GELUs apart, which the error bound can't."""
    x = torch.linspace(-4, 4, 16 * 32).view(16, 32).half()
    identity = torch.eye(32).half()[None]
    case = {"hidden_states": x, "w1": identity, "w2": identity, "activation": activation}
    case |= {"topk_weight": torch.ones(16, 1), "topk_ids": torch.zeros(16, 1, dtype=torch.int32)}
    got = itfs.asm_moe(**target.put(case)).cpu().double()
    torch.testing.assert_close(got, reference.moe(**case), rtol=2e-3, atol=1e-4)


def test_activation_is_known_by_its_name_in_any_case_or_enum():
    case = moe_case(activation="gelu_tanh")
    want = itfs.asm_moe(**case)
    first, second = (enum.IntEnum("Kind", {name: 0}) for name in ("GeluTanh", "Silu"))
    for activation in ("GELU_Tanh", first.GeluTanh):
        assert_same_bits(itfs.asm_moe(**case | {"activation": activation}), want)
    assert_moe(itfs.asm_moe(**case | {"activation": second.Silu}), case | {"activation": "silu"})


@pytest.mark.parametrize(
    ("mode", "shapes", "block_shape"),
    [
        ("fp8", [(8, -1), (8, -1, 1)], None),
        ("fp8_tensor", [(8,), (8, 1), (8, 1, 1)], None),
        ("fp8_block", [(8, -1), (-1,)], [128, 128]),
    ],
)
def test_every_spelling_of_a_scale_means_the_same(mode, shapes, block_shape):
    case = moe_case(mode, experts=8)
    want = itfs.asm_moe(**case)
    for shape in shapes:
        scales = {name: case[name].view(shape) for name in ("fc1_scale", "fc2_scale")}
        assert_same_bits(itfs.asm_moe(**case | scales, block_shape=block_shape), want)


def test_each_layer_has_its_own_kind_of_scale(target):
    by_block, by_channel = moe_case("fp8_block", inter=256), moe_case("fp8", inter=256)
    for first, second in ((by_block, by_channel), (by_channel, by_block)):
        case = first | {"w2": second["w2"], "fc2_scale": second["fc2_scale"]}
        assert_moe(itfs.asm_moe(**target.put(case)), case)


@pytest.mark.parametrize("mode", ["bf16", "fp8_block", "int8_smooth"])
def test_output_may_be_the_input(target, mode):
    case = target.put(moe_case(mode, tokens=150, topk=4))
    want, x = itfs.asm_moe(**case), case["hidden_states"]
    assert itfs.asm_moe(**case, output=x) is x
    assert_same_bits(x, want)


@pytest.mark.parametrize(("source", "result"), [(0, 0), (0, 1), (1, 0)])
def test_input_and_output_may_be_halves_of_the_same_rows(device, source, result):
    case = put(moe_case(), device)
    halves = case["hidden_states"].repeat(1, 2).chunk(2, dim=1)
    got = itfs.asm_moe(**case | {"hidden_states": halves[source]}, output=halves[result][:])
    assert_same_bits(got, itfs.asm_moe(**case))


@pytest.mark.parametrize("mode", ["bf16", "fp8", "int4"])
def test_weights_on_the_cpu_need_no_alignment(mode):
    """Those of a mapped safetensors file have none."""
    case = moe_case(mode)
    moved = {name: layouts.misaligned(case[name]) for name in ("w1", "w2")}
    assert_same_bits(itfs.asm_moe(**case | moved), itfs.asm_moe(**case))


def test_scratch_for_the_quantised_input_changes_nothing(device):
    case = put(moe_case("int8"), device)
    a8 = torch.empty(16, 256, dtype=torch.int8, device=device)
    a8_scale = layouts.dirty([16, 1], torch.float32, device)
    assert_same_bits(itfs.asm_moe(**case, a8=a8, a8_scale=a8_scale), itfs.asm_moe(**case))


@pytest.mark.parametrize("mode", ["bf16", "fp8", "fp8_block", "int8_smooth", "int4"])
def test_batch_invariant_bits_do_not_depend_on_the_batch(device, mode):
    case = put(moe_case(mode, tokens=4096, topk=3, hidden=544, inter=tile_sized(mode, 160)), device)
    want = itfs.asm_moe(**case, batch_invariant=True)
    for rows in (slice(0, 1), slice(4095, 4096), slice(1000, 1007), slice(77, 141)):
        batch = {name: case[name][rows] for name in ("hidden_states", "topk_weight", "topk_ids")}
        assert_same_bits(itfs.asm_moe(**case | batch, batch_invariant=True), want[rows], rows)


@pytest.mark.parametrize("seed", range(8))
def test_random_modes_sizes_strides_and_routing(target, seed):
    check_random_cases(target, seed, count=6, most_tokens=400, largest=640)


@pytest.mark.smoke
@pytest.mark.portable
def test_random_small_cases(target):
    check_random_cases(target, seed=100, count=8, most_tokens=12, largest=160)


def check_random_cases(target, seed, count, most_tokens, largest):
    rng, checked = random.Random(seed), 0
    for _ in range(20 * count):
        case = random_case(rng, most_tokens, largest)
        if not target.serves(moe_problem(on_device := target.put(case))):
            continue
        strided = {"hidden_states", "topk_ids", "topk_weight", "a8_scale"} & case.keys()
        on_device |= {name: layouts.padded(on_device[name]) for name in sorted(strided) if rng.random() < 0.5}
        on_device["output"] = layouts.padded(on_device["output"])
        workspace = layouts.dirty([itfs.moe_workspace_size(**on_device) + 256], torch.int8, target.device)
        assert_moe(itfs.asm_moe(**on_device, workspace=workspace[:-256]), case)
        assert layouts.padding_is_intact(on_device["output"]), "a write beside the output's rows"
        assert (workspace[-256:] == -1).all(), "a write past the workspace"
        if (checked := checked + 1) == count:
            return
    pytest.skip(f"{target.mainloop.name} serves too few calls here")


def random_case(rng, most_tokens, largest):
    kind = rng.choice(["bf16", "fp16", "fp8", "fp8", "fp8fnuz", "int8", "int8", "int4"])
    quantized = kind not in ("bf16", "fp16")
    special = rng.choice([None, None, "a16", "fixed_scale", "input"]) if quantized else None
    block = (rng.choice([32, 64, 128]), rng.choice([32, 64, 128]))
    mode = Mode(
        kind,
        rng.choice(["tensor", "channel", (128, 128), block]) if quantized else "channel",
        smooth=rng.random() < 0.3,
        a16=special == "a16",
        fixed_scale=special == "fixed_scale",
        input=rng.choice(["fp8", "fp8fnuz", "int8"]) if special == "input" else None,
    )
    hidden, inter = (rng.randrange(64, largest + 1, mode.multiple) for _ in range(2))
    inter -= inter % 64 * (rng.random() < 0.3)
    tokens, experts = rng.randint(1, rng.choice([8, most_tokens])), rng.choice([1, 2, 3, 7])
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(kind)
    dtype = dtype or rng.choice([torch.bfloat16, torch.float16])
    case = moe_case(
        mode,
        tokens=tokens,
        experts=experts,
        topk=rng.choice([1, 2, 3, 5]),
        hidden=hidden,
        inter=inter,
        gated=rng.random() < 0.7,
        activation=rng.choice(list(Activation)).name,
        bias=rng.random() < 0.3,
        dtype=dtype,
        seed=rng.randrange(2**31),
    )
    if rng.random() < 0.3:
        mask = rng.sample([1] * experts + [0] * 3, experts + 3)
        case["expert_mask"] = torch.tensor(mask, dtype=rng.choice([torch.bool, torch.int32, torch.int64]))
        experts += 3
    if rng.random() < 0.6:  # skewed, with repeated and skipped ids
        ids, odds = range(-1, experts + 1), [rng.random() ** 3 for _ in range(experts + 2)]
        case["topk_ids"] = torch.tensor(rng.choices(ids, odds, k=case["topk_ids"].numel())).view(tokens, -1)
    floats = [torch.float32, torch.bfloat16, torch.float16]
    for names, dtypes in (
        (["topk_ids"], [torch.int32, torch.int64]),
        (["topk_weight", "fc1_smooth_scale", "fc2_smooth_scale"], floats),
        (["fc1_scale", "fc2_scale"], floats[:2]),
        (["w1_bias", "w2_bias"], [torch.float32, dtype]),
    ):
        case |= {name: case[name].to(rng.choice(dtypes)) for name in names if name in case}
    if mode.smooth and rng.random() < 0.5:
        del case[rng.choice(["fc1_smooth_scale", "fc2_smooth_scale"])]
    case["batch_invariant"] = rng.random() < 0.1
    return case | {"output": torch.empty(tokens, hidden, dtype=dtype)}
