"""What each weight format's bytes mean to the kernels, wherever its rows and scales lie."""

import dataclasses
import random

import pytest
import torch

import itfs
from itfs import Gate, Weights, reference
from itfs.modes import MODES, Mode
from itfs.ops import packing
from itfs.ops.moe.checks import moe_problem
from itfs.ops.moe.launch import run_moe
from itfs.reference.cases import FP8, Draw, moe_case
from itfs.runtime import memo
from tests.ops import exact, layouts
from tests.ops.judge import FLOAT32_NOISE, assert_close, assert_exact, assert_moe, assert_same_bits

E8M0 = torch.float8_e8m0fnu
GROUPED = ["mxfp4", "nvfp4", "mxfp8", "uint4", "uint4_zero"]
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def check_exact(target, mode, **options):
    case, want = exact.moe_case(mode, **options)
    assert_exact(itfs.asm_moe(**target.put(case)), want, case, FLOAT32_NOISE)


def rebuilt(w, **changes):
    return Weights(**w._parts._asdict() | w._hints._asdict() | changes)


def w2_as_the_kernel_reads_it(target, w2):
    """Token t's h is 1 in column t alone, so its result is that column of w2."""
    size = w2.shape[2]
    one_hot = torch.eye(size, w2.shape[1])
    w1 = exact.unscaled(w2.format, one_hot[None])
    routing = {"topk_weight": torch.ones(size, 1), "topk_ids": torch.zeros(size, 1, dtype=torch.int32)}
    case = {"hidden_states": one_hot.bfloat16(), "w1": w1, "w2": w2, "activation": "relu2", **routing}
    return itfs.asm_moe(**target.put(case)).T


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_every_fp4_byte_and_a_wide_range_of_scales(target, format):
    values = torch.arange(1024).remainder(256).byte().view(1, 64, 16)
    numbers = torch.stack((FP4[values.int() & 15], FP4[values.int() >> 4]), -1).flatten(2).double()
    if format == "mxfp4":
        scale = torch.arange(64, 192, 2).byte().view(1, 64, 1)
        want = numbers * 2.0 ** (scale.double() - 127)
    else:
        scale = torch.arange(128).clamp(max=126).byte().view(1, 64, 2).view(FP8)
        want = numbers * scale.double().repeat_interleave(16, 2)
    assert_exact(w2_as_the_kernel_reads_it(target, Weights(values, scale, format=format)), want[0])


@pytest.mark.parametrize("byte", [191, 200, 254])
def test_a_scale_past_the_gpus_range_gives_the_right_result_or_one_that_is_not_finite(target, byte):
    values, scale = torch.full((1, 64, 16), 0x11).byte(), torch.full((1, 64, 1), byte).byte()
    got = w2_as_the_kernel_reads_it(target, Weights(values, scale, format="mxfp4")).double()
    assert ((got == 0.5 * 2.0 ** (byte - 127)) | ~got.isfinite()).all()


def test_every_nibble_with_every_zero_point(target):
    nibbles, zeros = torch.arange(64).expand(1, 64, 64) % 16, torch.arange(128).view(1, 64, 2) // 3 % 16
    words, scale = packing.pack_nibbles(nibbles).view(torch.int32), torch.full((1, 64, 2), 0.25)
    w2 = Weights(words, scale, format="uint4", zero_point=zeros.byte())
    want = (nibbles - zeros.repeat_interleave(32, 2)) / 4
    assert_exact(w2_as_the_kernel_reads_it(target, w2), want[0].double())


@pytest.mark.parametrize("scales", [(1, 64), (1, 128), "channel"])
@pytest.mark.parametrize("zero_point", [False, True])
def test_uint4_is_exact_in_every_size_of_group(target, scales, zero_point):
    check_exact(target, Mode("uint4", scales, zero_point=zero_point), tokens=7, hidden=1152, inter=384)


@pytest.mark.portable
def test_uint4_is_exact_as_awq_has_it(target):
    check_exact(target, Mode("uint4", (1, 128), zero_point=True), tokens=13)


@pytest.mark.parametrize("mode", ["bf16", "fp8", "fp8_split", "fp8_block", "int4", *GROUPED])
@pytest.mark.parametrize("tokens", [2, 150])
def test_interleaved_rows_with_their_scales_and_bias(target, mode, tokens):
    check_exact(target, mode, tokens=tokens, inter=192, bias=True, interleaved=True)


@pytest.mark.parametrize("weights", ["fp8", "int8"])
@pytest.mark.parametrize(("block", "inter"), [(128, 96), (128, 192), (128, 352), (64, 176), (32, 48)])
def test_blocks_that_start_afresh_at_the_up_half(target, weights, block, inter):
    check_exact(target, Mode(weights, (block, block), split=True), tokens=40, inter=inter)


def test_scales_for_gate_and_up_mean_the_same_in_every_spelling(target):
    case = target.put(moe_case("fp8_split"))
    want = itfs.asm_moe(**case)
    assert case["fc1_scale"].shape == (8, 2, 1)
    assert_same_bits(itfs.asm_moe(**case | {"fc1_scale": case["fc1_scale"][..., 0]}), want)
    by_channel = case | {"fc1_scale": case["fc1_scale"].repeat_interleave(128, 1)}
    assert_close(want, reference.moe(**by_channel), reference.moe_bound(case))


def test_blocks_that_may_have_been_quantised_apart_warn_once_and_keep_their_meaning(recwarn):
    memo.clear()
    for tokens in (3, 4):
        case = moe_case("fp8_block", tokens=tokens, inter=352)
        got = itfs.asm_moe(**case)
    assert [str(each.message).count("split_scales=True") for each in recwarn] == [1]
    memo.clear()
    w1 = Weights(case.pop("w1"), case.pop("fc1_scale"))
    assert_same_bits(itfs.asm_moe(**case, w1=w1), got)
    itfs.asm_moe(**moe_case("fp8_block", inter=320))  # apart, these would have another shape
    assert len(recwarn) == 1


@pytest.mark.parametrize("mode", ["fp8", "fp8_tensor", "fp8_block", "int8_block", "int4"])
@pytest.mark.parametrize("dtype", [torch.float16, E8M0], ids=["fp16", "e8m0"])
def test_scales_in_fp16_and_e8m0(target, mode, dtype):
    case, want = exact.moe_case(mode, tokens=9, hidden=1184, inter=192)
    case |= {name: case[name].to(dtype) for name in ("fc1_scale", "fc2_scale")}
    assert_exact(itfs.asm_moe(**target.put(case)), want, case, FLOAT32_NOISE)


def test_mxfp4_means_the_same_in_every_spelling():
    case = moe_case("mxfp4")
    w1, want = case.pop("w1"), itfs.asm_moe(**moe_case("mxfp4"))
    for change in (
        {"values": w1.values.view(torch.int8)},
        {"values": w1.values.view(torch.float4_e2m1fn_x2)},
        {"values": w1.values.unflatten(2, (-1, 16))},
        {"scale": w1.scale.view(E8M0), "block_shape": None},
    ):
        assert_same_bits(itfs.asm_moe(**case, w1=rebuilt(w1, **change)), want)
        assert torch.equal(rebuilt(w1, **change).dequantize(), w1.dequantize())


@pytest.mark.parametrize("mode", ["bf16", "fp8_block", "int4", "mxfp4", "uint4_zero"])
@pytest.mark.parametrize("tokens", [2, 150])
def test_padded_rows_and_experts(target, mode, tokens):
    case, want = exact.moe_case(mode, tokens=tokens, inter=192)
    case = target.put(case)
    for name in ("w1", "w2"):
        w = case[name]
        is_stack = isinstance(w, Weights)
        case[name] = rebuilt(w, values=layouts.padded(w.values)) if is_stack else layouts.padded(w)
    assert_exact(itfs.asm_moe(**case), want, case, FLOAT32_NOISE)


@pytest.mark.parametrize("mode", GROUPED)
@pytest.mark.parametrize("tokens", [2, 70])
def test_a_nan_scale_gives_nan_in_its_row_of_weights_alone(target, mode, tokens):
    case = moe_case(mode, tokens=tokens, experts=1, topk=1)
    scale = case["w2"].scale
    scale[0, 5, -1] = 0xFF if scale.dtype == torch.uint8 else torch.nan
    got = itfs.asm_moe(**target.put(case)).cpu()
    assert torch.equal(got.isnan(), (torch.arange(256) == 5).expand(tokens, 256))


@pytest.mark.parametrize("mode", GROUPED)
@pytest.mark.parametrize("tokens", [3, 70])
def test_outliers_leave_the_ordinary_columns_right(target, mode, tokens):
    mode, draw = MODES[mode], Draw("cpu", seed=0)
    case = moe_case(mode, tokens=tokens, experts=2, hidden=512, inter=256)
    w1, w2 = (draw.normal(*case[name].shape) / 16 for name in ("w1", "w2"))
    case["hidden_states"][::2, 17] *= 100
    w1[:, 256 + 40] *= 100  # a column of h
    w2[:, 300] *= 1000  # a column of the result
    for name, w in (("w1", w1), ("w2", w2)):
        case[name] = Weights.quantize(w.bfloat16(), mode.weights, mode.scales, mode.zero_point)
    got, ordinary = itfs.asm_moe(**target.put(case)).cpu(), torch.arange(512) != 300
    want = reference.moe(**target.as_multiplied(case))
    assert_close(got[:, ordinary], want[:, ordinary], reference.BOUND_16_BIT)


@pytest.mark.parametrize("mode", ["fp16", "fp8_a16", "mxfp4"])
def test_h_beyond_fp16_is_not_clipped_on_the_cpu(mode):
    case = moe_case(mode, dtype=torch.float16)
    case["hidden_states"] *= 400
    case["topk_weight"] /= 64
    want = reference.moe(**case)
    assert 64 * want.abs().max() > 65504 > want.abs().max()
    assert_close(itfs.asm_moe(**case), want, reference.BOUND_16_BIT)


@pytest.mark.parametrize("name", ["w1", "w2"])
def test_the_cpu_reads_the_zero_points_on_every_call(name):
    case = moe_case("uint4_zero", experts=2)
    output = itfs.asm_moe(**case).fill_(3)
    case[name].zero_point[-1, -1, -1] = 16
    with pytest.raises(ValueError, match=f"{name}'s zero_point"):
        itfs.asm_moe(**case, output=output)
    assert (output == 3).all()


@pytest.mark.parametrize("mode", GROUPED)
def test_a_tokens_bits_do_not_depend_on_the_batch(device, mode):
    case = moe_case(mode, tokens=200, experts=2, hidden=1152, device=device) | {"batch_invariant": True}
    alone = {name: case[name][77:78] for name in ("hidden_states", "topk_weight", "topk_ids")}
    assert_same_bits(itfs.asm_moe(**case | alone), itfs.asm_moe(**case)[77:78])


@pytest.mark.portable
@pytest.mark.parametrize("mode", ["mxfp4", "uint4"])
@pytest.mark.parametrize("form", [{"input": "fp8"}, {"smooth": True}, {}], ids=["fp8", "smoothed", "fp16"])
def test_an_input_that_must_be_converted_keeps_every_column(target, mode, form):
    sizes = {"tokens": 3, "experts": 2, "hidden": 160, "inter": 64}
    case = moe_case(dataclasses.replace(MODES[mode], **form), **sizes, dtype=torch.float16)
    assert_moe(itfs.asm_moe(**target.put(case)), case)


@pytest.mark.parametrize("seed", range(4))
def test_random_formats_gates_and_options(target, seed):
    check_random_cases(target, seed, most_tokens=200, most_hidden=2200, most_inter=400)


@pytest.mark.portable
def test_random_formats_gates_and_options_at_small_sizes(target):
    check_random_cases(target, seed=target.name, most_tokens=20, most_hidden=600, most_inter=200)


def check_random_cases(target, seed, **limits):
    rng, checked = random.Random(seed), 0
    for _ in range(12):
        case = random_case(rng, **limits)
        if target.serves(moe_problem(on_device := target.put(case))):
            assert_moe(run_moe(**on_device), case)
            checked += 1
    if not checked:
        pytest.skip(f"{target.mainloop.name} serves none of these calls")


def random_case(rng, most_tokens, most_hidden, most_inter):
    mode = MODES[
        rng.choice(["bf16", "fp8_a16", "fp8_block", "fp8_split", "int8_a16", "int4_a16", *GROUPED * 2])
    ]
    gated, interleaved = rng.random() < 0.8, rng.random() < 0.3
    mode = dataclasses.replace(mode, a16=True, smooth=rng.random() < 0.2)
    if mode.weights == "uint4":
        mode = dataclasses.replace(mode, scales=rng.choice(["channel", (1, 32), (1, 64), (1, 128)]))
    if mode.scales == (128, 128) and not interleaved:
        mode = dataclasses.replace(mode, split=True)
    if mode.weights != "bf16" and rng.random() < 0.2:
        mode = dataclasses.replace(mode, input="fp8")
    gates = [
        Gate(limit=1),
        Gate("gelu", limit=0.5, limit_after=True),
        Gate(limit=2, alpha=1.702, up_offset=1),
    ]
    experts = rng.choice([1, 2, 5])
    case = moe_case(
        mode,
        tokens=rng.randint(1, rng.choice([4, most_tokens])),
        experts=experts,
        topk=rng.randint(1, 3),
        hidden=mode.fitted(rng.randint(64, rng.choice([300, most_hidden]))),
        inter=mode.fitted(rng.randint(64, most_inter)),
        gated=gated,
        activation=rng.choice(["silu", *gates, Gate(soft_caps=(1, 2))]) if gated else "relu2",
        interleaved=interleaved,
        bias=rng.random() < 0.4,
        dtype=rng.choice([torch.bfloat16, torch.float16]),
        seed=rng.randrange(2**31),
    )
    if rng.random() < 0.4:
        case["expert_map"] = torch.tensor([rng.randrange(-1, experts) for _ in range(experts + 1)])
    return case | {"routed_scale": rng.choice([1, 2.5]), "weight_on_input": rng.random() < 0.3}
