"""AITER's names, called as its users call them, and its shuffles undone."""

from types import SimpleNamespace

import pytest
import torch

import itfs
from itfs.compat import aiter
from itfs.compat.aiter import ActivationType, QuantType
from itfs.reference.cases import Draw, moe_case
from tests.ops.judge import assert_moe
from tests.targets import put


def positional(case):
    return [case[name] for name in ("hidden_states", "w1", "w2", "topk_weight", "topk_ids")]


def scales(case):
    return {"w1_scale": case.get("fc1_scale"), "w2_scale": case.get("fc2_scale")}


def test_asm_moe_takes_block_shape_then_the_mask_then_the_activation(device):
    case = moe_case("fp8_block64", experts=3, activation="gelu")
    case |= {"expert_mask": torch.tensor([0, 1, 1, 0, 1], dtype=torch.int32)}
    given = put(case, device)
    given["w1"] = aiter.shuffle_weight(given["w1"], layout=(32, 16))
    theirs = SimpleNamespace(name="Gelu")  # a member of a C++ enum
    rest = (None, None, False, None, (64, 64), given["expert_mask"], theirs)
    assert_moe(aiter.asm_moe(*positional(given), *scales(given).values(), *rest), case)


def test_local_expert_hash_picks_the_rows_of_the_smooth_scale(device):
    case = moe_case("int8_smooth", experts=3) | {"expert_mask": torch.tensor([1, 0, 1, 1, 0])}
    given = put(case | {"local_expert_hash": torch.tensor([2, -1, 0, 1, -1], dtype=torch.int32)}, device)
    given["fc1_smooth_scale"] = given["fc1_smooth_scale"][[1, 2, 0]]
    assert_moe(aiter.asm_moe(**given), case)


@pytest.mark.parametrize(
    ("mode", "quant_type"),
    [
        ("bf16", QuantType.No),
        ("fp8_tensor", QuantType.per_Tensor),
        ("int8", 2),
        ("fp8_block", QuantType.per_1x128),
        ("fp8_block_input", QuantType.per_128x128),
        ("fp8_input", QuantType.per_Token),
    ],
)
def test_fused_moe_reads_scales_by_quant_type(device, mode, quant_type):
    case = moe_case(mode, bias=True)
    given = put(case, device)
    options = {"a1_scale": given.get("a8_scale"), "bias1": given["w1_bias"], "bias2": given["w2_bias"]}
    got = aiter.fused_moe(
        *positional(given), quant_type=quant_type, dtype=torch.bfloat16, **scales(given), **options
    )
    assert_moe(got, case)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_per_1x32_is_an_mx_format(format):
    x, w1, w2, *routing = positional(moe_case())
    w1, w2 = (itfs.Weights.quantize(w, format) for w in (w1, w2))
    options = {"quant_type": QuantType.per_1x32, "w1_scale": w1.scale, "w2_scale": w2.scale}
    got = aiter.fused_moe(x, w1.values, w2.values, *routing, **options)
    assert torch.equal(got, itfs.asm_moe(x, w1, w2, *routing))


@pytest.mark.parametrize(
    ("options", "gate"),
    [
        ({"swiglu_limit": 0.5}, {"limit": 0.5}),
        ({"activation": ActivationType.Swiglu}, {"limit": 7, "alpha": 1.702, "up_offset": 1}),
        ({"activation": ActivationType.Situv2, "beta": 0.5, "linear_beta": 2}, {"soft_caps": (0.5, 2)}),
    ],
)
def test_the_gates_get_their_numbers(options, gate):
    arguments = positional(moe_case())
    assert torch.equal(
        aiter.fused_moe(*arguments, **options), itfs.asm_moe(*arguments, activation=itfs.Gate(**gate))
    )


def test_doweight_stage1_weights_the_input():
    case = moe_case(topk=1)
    case["topk_weight"] = torch.full_like(case["topk_weight"], 0.5)
    weighted = {"hidden_states": case["hidden_states"] / 2, "topk_weight": case["topk_weight"] * 2}
    assert_moe(aiter.fused_moe(*positional(case), doweight_stage1=True), case | weighted)


def test_tokens_past_num_local_tokens_go_to_no_expert(device):
    case = moe_case(tokens=5)
    given, count = put(case, device), torch.tensor([3], dtype=torch.int32, device=device)
    case["topk_ids"] = torch.cat([case["topk_ids"][:3], torch.full_like(case["topk_ids"][3:], -1)])
    assert_moe(aiter.fused_moe(*positional(given), num_local_tokens=count), case)
    routing = given["topk_ids"], given["topk_weight"]
    ids, _, _, counts, buffer = aiter.moe_sorting(*routing, 8, 64, torch.float16, 16, None, count)
    want, *_, (length, _) = itfs.moe_sorting(case["topk_ids"], case["topk_weight"], 8, 16)
    assert counts.tolist() == [length, 3] and torch.equal(ids[:length].cpu(), want[:length])
    assert torch.equal(buffer.cpu(), torch.zeros(5, 64, dtype=torch.float16))


@pytest.mark.parametrize(
    "options",
    [
        {"shared_w1": torch.zeros(2)},
        {"shared_expert_id": 0},
        {"stage2_scatter": object()},
        {"gate_mode": "interleave"},
        {"activation": ActivationType.Situv2},
        {"activation": ActivationType.No},
        {"quant_type": QuantType.per_Token},
        {"quant_type": 99},
        {"a1_scale": torch.ones(8, 1, 16)},
        {"a2_scale": 1.0},
        {"dtype": torch.float32},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_computed_is_refused_by_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        aiter.fused_moe(*positional(moe_case()), **options)


@pytest.mark.parametrize("renormalize", [False, True])
def test_fused_topk_gives_the_best_of_a_softmax(renormalize):
    logits = torch.randn(5, 12, generator=torch.Generator().manual_seed(0))
    want, want_ids = logits.softmax(1).topk(3)
    weights, ids = aiter.fused_topk(torch.zeros(5, 64), logits, 3, renormalize)
    assert torch.equal(ids, want_ids.int())
    torch.testing.assert_close(weights, want / want.sum(1, keepdim=True) if renormalize else want)


def test_fused_topk_fills_the_callers_buffers_and_sends_padding_to_no_expert():
    x, logits = torch.zeros(3, 64), torch.eye(3, 4).bfloat16()
    ids, weights = torch.full((4, 2), 7, dtype=torch.int32), torch.full((4, 2), 7.0)
    got = aiter.fused_topk(
        x, logits, 1, True, ids[:, :1], weights[:, :1], torch.tensor([2], dtype=torch.int32)
    )
    assert ids.tolist() == [[0, 7], [1, 7], [-1, 7], [7, 7]]
    assert weights.tolist() == [[1, 7], [1, 7], [0, 7], [7, 7]]
    assert torch.equal(got[0], weights[:3, :1]) and torch.equal(got[1], ids[:3, :1])
    for name, options in (("topk_ids", {"topk_ids": ids}), ("gating_output", {"gating_output": logits[:2]})):
        with pytest.raises(ValueError, match=name):
            aiter.fused_topk(x, **{"gating_output": logits} | options, topk=1, renormalize=True)


def test_shuffled_weights_and_unbuilt_sorts_are_refused():
    x, w1, w2, weight, ids = positional(moe_case())
    w2.is_shuffled = True
    for function in (aiter.asm_moe, aiter.fused_moe):
        with pytest.raises(ValueError, match="from_aiter"):
            function(x, w1, w2, weight, ids)
    with pytest.raises(ValueError, match="output_aux"):
        aiter.moe_sorting(ids, weight, 8, 64, torch.bfloat16, output_aux=True)
    with pytest.raises(ValueError, match="use_int4"):
        aiter.shuffle_weight(w1, use_int4=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.uint8])
@pytest.mark.parametrize("layout", [(16, 16), (32, 16), (32, 32)])
@pytest.mark.parametrize(
    ("interleave", "gate_up"), [(False, False), (False, True), (True, False), (True, True)]
)
def test_from_aiter_undoes_each_shuffle(dtype, layout, interleave, gate_up):
    rows, columns = 128, 256
    w = Draw("cpu", seed=0).integers(0, 127, 2, rows, columns).to(dtype)
    n, j = torch.arange(rows)[:, None], torch.arange(columns)
    high, wide = layout[0], layout[1] if interleave else 16 // w.element_size()
    band = n // high
    if interleave and gate_up:  # a band of the gate's rows, then the same band of up's
        band = 2 * (n % (rows // 2) // high) + n // (rows // 2)
    shuffled = torch.empty(2, rows * columns, dtype=dtype)
    shuffled[:, band * high * columns + j // wide * high * wide + n % high * wide + j % wide] = w
    got = itfs.from_aiter(shuffled.view(w.shape), layout, is_guinterleave=interleave, gate_up=gate_up)
    assert got.is_contiguous() and torch.equal(got, w)


def test_from_aiter_refuses_a_layout_that_is_unknown_or_does_not_fit():
    w = torch.zeros(2, 48, 64, dtype=torch.int8)
    for layout, message in (((8, 16), "layout must"), ((32, 16), "tiles of 32 rows")):
        with pytest.raises(ValueError, match=message):
            itfs.from_aiter(w, layout)
