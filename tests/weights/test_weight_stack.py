"""itfs.Weights: its conversions against their definitions, and its refusals."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import itfs
from itfs import Weights, reference
from itfs.formats import FORMATS
from itfs.ops import packing, weight_stack
from itfs.reference.cases import FP8, Draw, moe_case

# What rounding Gaussian weights to each format costs, with a little room.
ERRORS = {"bf16": 0.002, "fp16": 0.0003, "fp8": 0.03, "fp8fnuz": 0.03, "int8": 0.009, "int4": 0.13}
ERRORS |= {"mxfp4": 0.125, "nvfp4": 0.1, "mxfp8": 0.03, "uint4": 0.13}
FORMS = [
    *((format, None, False) for format in FORMATS),
    ("fp8", (128, 128), False),
    ("int8", (32, 64), False),
    ("uint4", (1, 32), True),
    ("uint4", (1, 128), False),
    ("uint4", (1, 256), True),
]
forms = pytest.mark.parametrize(("format", "block_shape", "zero_point"), FORMS)


def gaussian(*shape, seed=0):
    return Draw("cpu", seed).normal(*shape)


def words_of(nibbles):
    """Nibble j of each word from place j of the last axis."""
    return (nibbles.long() << torch.arange(0, 32, 4)).sum(-1).to(torch.uint32).view(torch.int32)


@forms
def test_quantize_comes_close_and_knows_its_shape(format, block_shape, zero_point, monkeypatch):
    monkeypatch.setattr(weight_stack, "_CHUNK_ELEMENTS", 50_000)
    w = gaussian(3, 96, 256) * torch.tensor([1, 0.01, 50])[:, None, None]
    stack = Weights.quantize(w, format, block_shape, zero_point)
    assert (stack.format, stack.shape, len(stack)) == (format, w.shape, 3)
    assert (stack.zero_point is not None) == zero_point
    assert reference.worst_row_error(stack.dequantize().flatten(1), w.flatten(1)) < ERRORS[format]
    assert torch.equal(stack[1:].dequantize(torch.bfloat16), stack.dequantize()[1:].bfloat16())
    assert stack.to("meta").device.type == "meta" and stack.to("meta").shape == w.shape


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    form=st.sampled_from([form for form in FORMS if FORMATS[form[0]].named]),
    size=st.integers(-30, 30),
    outlier=st.sampled_from([0, 1, 100]),
    shift=st.sampled_from([0, 5]),
)
def test_no_weight_is_clipped_or_lost_at_any_size(form, size, outlier, shift):
    w = (gaussian(2, 4, 256) + shift) * 2.0**size
    w[0, 0, :128] *= outlier
    stack = Weights.quantize(w, *form)
    group = (stack.block_shape or (1, 256))[1]
    error, largest = (t.abs().unflatten(2, (-1, group)).amax(3) for t in (stack.dequantize() - w, w))
    assert (error <= largest * (1 / 16 if form[0] == "mxfp8" else 1 / 4)).all()


@pytest.mark.parametrize("format", [name for name, row in FORMATS.items() if row.named])
def test_zeros_stay_zeros_and_a_nan_stays_a_nan(format):
    w = torch.zeros(2, 2, 64)
    w[1, 0, 3] = torch.nan
    back = Weights.quantize(w, format).dequantize()
    assert not back[0].any() and back[1, 0, 3].isnan()


def test_fp4_rounds_ties_to_even():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7])
    codes = packing.unpack_nibbles(packing.to_e2m1(torch.cat([ties, -ties])))
    assert codes.tolist() == [code + sign for sign in (0, 8) for code in (0, 2, 2, 4, 4, 6, 6, 7)]


@forms
def test_join_keeps_each_halfs_own_scales(format, block_shape, zero_point):
    gate, up = (
        Weights.quantize(gaussian(2, 80, 256, seed=size) * size, format, block_shape, zero_point)
        for size in (1, 7)
    )
    assert torch.equal(
        Weights.join(gate, up).dequantize(), torch.cat([gate.dequantize(), up.dequantize()], 1)
    )


def test_join_takes_scales_by_tensor_and_parts_that_one_half_lacks():
    values, w = gaussian(2, 16, 32).to(FP8), gaussian(2, 16, 32)
    nvfp4 = Weights.quantize(w, "nvfp4")
    for gate, up in (
        (Weights(values, torch.tensor([1.0, 2])), Weights(values, torch.tensor([[3.0], [4]]))),
        (Weights.quantize(w, "uint4"), Weights.quantize(w + 1, "uint4", zero_point=True)),
        (nvfp4, Weights(nvfp4.values.view(torch.int8), nvfp4.scale, format="nvfp4")),
    ):
        want = torch.cat([gate.dequantize(), up.dequantize()], 1)
        assert torch.equal(Weights.join(gate, up).dequantize(), want)


@pytest.mark.parametrize(("group", "symmetric"), [*itertools.product([32, 128, 256], [False, True])])
def test_gptq_and_awq_checkpoints(group, symmetric):
    draw, (inputs, outputs) = Draw("cpu", seed=0), (256, 24)
    n, z = draw.integers(0, 15, 2, inputs, outputs), draw.integers(0, 15, 2, inputs // group, outputs)
    z = torch.full_like(z, 8) if symmetric else z
    scales = draw.uniform(0.5, 1, *z.shape).half()
    want = ((n - z.repeat_interleave(group, 1)) * scales.float().repeat_interleave(group, 1)).mT

    qweight, qzeros = words_of(n.unflatten(1, (-1, 8)).mT), words_of((z - 1).unflatten(2, (-1, 8)) % 16)
    gptq = Weights.from_gptq(qweight, scales, qzeros, torch.arange(inputs).expand(2, -1) // group)
    qweight, qzeros = (words_of(t.unflatten(2, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]) for t in (n, z))
    for stack in (gptq, Weights.from_awq(qweight, scales, qzeros)):
        assert stack.format == "uint4" and (stack.zero_point is None) == symmetric
        assert torch.equal(stack.dequantize(), want)


def test_it_holds_the_callers_tensors():
    values, scale = (
        torch.zeros(2, 16, 64, dtype=torch.uint8)[..., :32],
        torch.zeros(2, 16, 2, dtype=torch.uint8),
    )
    stack = Weights(values, scale, format="mxfp4")
    assert stack.values is values and stack.scale is scale and stack.block_shape == (1, 32)


BYTES, WORDS = torch.zeros(2, 192, 48, dtype=torch.uint8), torch.zeros(2, 192, 12, dtype=torch.int32)
EIGHTS, BY_32 = torch.zeros(2, 320, 96).to(FP8), torch.ones(2, 192, 3)
GPTQ = (WORDS.mT, BY_32.mT, torch.zeros(2, 3, 24, dtype=torch.int32))
MXFP4 = Weights(BYTES, BY_32.byte(), format="mxfp4")


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("values is uint8.*format=", lambda: Weights(BYTES, BY_32.byte())),
        ("^format", lambda: Weights(BYTES, BY_32.byte(), format="fp4")),
        ("^values", lambda: Weights(WORDS, BY_32.byte(), format="mxfp4")),
        ("^values", lambda: Weights(BYTES[0], BY_32.byte(), format="mxfp4")),
        ("^values", lambda: Weights(BYTES.view(2, 192, 6, 8), BY_32.byte(), format="mxfp4")),
        ("^values", lambda: Weights(BYTES[:1].expand(2, -1, -1), BY_32.byte(), format="mxfp4")),
        ("columns of values", lambda: Weights(BYTES[..., :40], BY_32.byte(), format="mxfp4")),
        ("^scale", lambda: Weights(BYTES, format="mxfp4")),
        ("^scale", lambda: Weights(BYTES, BY_32, format="mxfp4")),
        ("^scale", lambda: Weights(BYTES, BY_32.to(FP8), format="nvfp4")),
        ("^scale", lambda: Weights(BYTES, BY_32.byte().mT.contiguous().mT, format="mxfp4")),
        ("^scale", lambda: Weights(BYTES, BY_32.byte().to("meta"), format="mxfp4")),
        ("^scale", lambda: Weights(EIGHTS.bfloat16(), torch.ones(2))),
        ("^scale.*group must divide", lambda: Weights(WORDS, torch.ones(2, 192, 2), format="uint4")),
        ("^scale.*split_scales=True", lambda: Weights(EIGHTS, torch.ones(2, 4, 1))),
        ("^scale", lambda: Weights(EIGHTS, torch.ones(2), split_scales=True)),
        ("^block_shape.*divides", lambda: Weights(WORDS, BY_32, format="uint4", block_shape=(1, 64))),
        ("^block_shape", lambda: Weights(BYTES, BY_32.byte(), format="mxfp4", block_shape=(32, 32))),
        ("^zero_point.*16", lambda: Weights(WORDS, BY_32, format="uint4", zero_point=16 * BY_32.byte())),
        ("^zero_point", lambda: Weights(WORDS, BY_32, format="uint4", zero_point=BY_32.int())),
        ("^zero_point", lambda: Weights(WORDS, BY_32, format="uint4", zero_point=BY_32.byte()[:, :24])),
        ("^zero_point", lambda: Weights(WORDS, torch.ones(2), zero_point=torch.ones(2).byte())),
        ("^global_scale", lambda: Weights(BYTES, BY_32.byte(), format="mxfp4", global_scale=torch.ones(2))),
        ("^interleaved", lambda: Weights(EIGHTS, torch.ones(2), interleaved="yes")),
        ("^split_scales", lambda: Weights(EIGHTS, torch.ones(2, 4, 1), interleaved=True, split_scales=True)),
        ("desc_act", lambda: Weights.from_gptq(*GPTQ, g_idx=torch.arange(96) % 3)),
        ("^qweight", lambda: Weights.from_awq(*GPTQ)),
        ("^scales", lambda: Weights.from_gptq(GPTQ[0], GPTQ[1][:, :2], GPTQ[2])),
        ("^qzeros", lambda: Weights.from_gptq(*GPTQ[:2], GPTQ[2][..., :12])),
        ("^up must be like gate", lambda: Weights.join(MXFP4, MXFP4[:1])),
        ("^gate", lambda: Weights.join(BYTES, MXFP4)),
        ("^w must", lambda: Weights.quantize(torch.ones(2, 4, 48), "mxfp4")),
        ("^zero_point", lambda: Weights.quantize(torch.ones(2, 4, 64), "mxfp4", zero_point=True)),
        ("^device", lambda: MXFP4.to(torch.float16)),
        ("^fc1_scale", lambda: itfs.asm_moe(**moe_case("mxfp4"), fc1_scale=BY_32)),
        ("^block_shape", lambda: itfs.asm_moe(**moe_case("mxfp4"), block_shape=(1, 32))),
        ("^per_tensor", lambda: itfs.asm_moe(**moe_case("mxfp8"), per_tensor_quant_scale=torch.ones(1))),
        ("^fc2_scale", lambda: itfs.asm_moe(**moe_case("fp8", hidden=512) | {"fc2_scale": torch.ones(8, 2)})),
    ],
)
def test_bad_input_is_named(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
