"""vLLM's fused_experts, called as vLLM calls it."""

import enum
from types import SimpleNamespace

import pytest
import torch

import itfs
from itfs import compat
from itfs.reference.cases import FP8, moe_case
from tests.ops.judge import assert_moe
from tests.targets import put

MoEActivation = enum.Enum("MoEActivation", {"GELU": "gelu", "RELU2_NO_MUL": "relu2_no_mul"})


def positional(case):
    return [case[name] for name in ("hidden_states", "w1", "w2", "topk_weight", "topk_ids")]


def quant_config(case, quant_dtype=None, block_shape=None, **more):
    scales = {"w1_scale": case.get("fc1_scale"), "w2_scale": case.get("fc2_scale")}
    biases = {name: case.get(name) for name in ("w1_bias", "w2_bias")}
    return SimpleNamespace(quant_dtype=quant_dtype, block_shape=block_shape, **scales, **biases, **more)


@pytest.mark.parametrize("activation", MoEActivation)
def test_vllms_activations_say_whether_there_is_a_gate(device, activation):
    name, gated = activation.value.removesuffix("_no_mul"), activation is MoEActivation.GELU
    case = moe_case(activation=name, gated=gated)
    assert_moe(compat.fused_experts(*positional(put(case, device)), activation), case)
    with pytest.raises(ValueError, match="activation"):
        compat.fused_experts(*positional(moe_case(gated=not gated)), activation)


@pytest.mark.parametrize(
    ("mode", "quant_dtype", "block_shape"),
    [("fp8", FP8, None), ("fp8_block", FP8, [128, 128]), ("fp8_a16", None, None), ("int8", torch.int8, None)],
)
def test_vllms_quant_config(device, mode, quant_dtype, block_shape):
    case = moe_case(mode, bias=True)
    given = put(case, device)
    config = quant_config(given, quant_dtype, block_shape, is_scale_transposed=True)
    assert_moe(compat.fused_experts(*positional(given), quant_config=config), case)


def test_scales_for_groups_of_one_row_are_refused_as_they_were_given():
    case = moe_case("int8_a16")
    with pytest.raises(ValueError, match=r"block_shape .* got \[0, 128\]"):
        compat.fused_experts(*positional(case), quant_config=quant_config(case, None, [0, 128]))


def test_vllms_expert_map_is_a_map(device):
    case, expert_map = moe_case(tokens=3, experts=3), torch.tensor([2, -1, 0, -1, 1], dtype=torch.int32)
    given = put(case | {"topk_ids": torch.tensor([[0, 1], [4, 2], [-1, 5]])}, device)
    got = compat.fused_experts(*positional(given), global_num_experts=5, expert_map=expert_map.to(device))
    assert_moe(got, case | {"topk_ids": torch.tensor([[2, -1], [1, 0], [-1, -1]])})


def test_rows_may_be_padded_as_on_rocm():
    case = moe_case()
    padded = {
        name: torch.nn.functional.pad(case[name], (0, 128), value=9)[..., :-128] for name in ("w1", "w2")
    }
    assert_moe(compat.fused_experts(*positional(case | padded)), case)


def test_the_routing_weight_may_go_on_the_input():
    case = moe_case(topk=1)
    case["topk_weight"] = torch.full_like(case["topk_weight"], 0.5)
    weighted = {"hidden_states": case["hidden_states"] / 2, "topk_weight": case["topk_weight"] * 2}
    assert_moe(compat.fused_experts(*positional(case), "silu", True), case | weighted)


@pytest.mark.parametrize(
    ("activation", "numbers", "gate"),
    [
        ("silu", {"gemm1_clamp_limit": 0.5}, {"limit": 0.5}),
        ("swiglustep", {"gemm1_clamp_limit": 0.5}, {"limit": 0.5, "limit_after": True}),
        ("swigluoai", {}, {"limit": 7, "alpha": 1.702, "up_offset": 1}),
        (
            "swigluoai_uninterleave",
            {"gemm1_clamp_limit": 1, "gemm1_alpha": 2, "gemm1_beta": 3},
            {"limit": 1, "alpha": 2, "up_offset": 3},
        ),
    ],
)
def test_the_gates_get_their_numbers(activation, numbers, gate):
    case = moe_case()
    want = itfs.asm_moe(*positional(case), activation=itfs.Gate(**gate))
    if activation == "swigluoai":
        case["w1"] = torch.stack(case["w1"].chunk(2, 1), 2).flatten(1, 2)
    got = compat.fused_experts(*positional(case), activation, quant_config=quant_config({}, **numbers))
    assert torch.equal(got, want)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *((name, {"format": name}) for name in ("mxfp4", "mxfp8", "nvfp4")),
        ("int4", {"format": "uint4", "block_shape": (1, 32)}),
        ("int4", {"format": "uint4", "block_shape": (1, 32), "zero_point": True}),
    ],
)
def test_packed_weights_are_read_by_their_name(theirs, ours):
    x, *plain, weight, ids = positional(moe_case())
    stacks, config = [itfs.Weights.quantize(w, **ours) for w in plain], quant_config({}, None, [0, 32])
    config.weight_quant_dtype = theirs
    for number, w in enumerate(stacks, 1):
        zeros = None if w.zero_point is None else w.zero_point[:, 0::2] + 16 * w.zero_point[:, 1::2]
        vars(config).update(
            {f"w{number}_scale": w.scale, f"w{number}_zp": zeros, f"g{number}_alphas": w.global_scale}
        )
    values = [w.values.view(torch.uint8) if theirs == "int4" else w.values for w in stacks]
    got = compat.fused_experts(x, *values, weight, ids, quant_config=config)
    assert torch.equal(got, itfs.asm_moe(x, *stacks, weight, ids))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "w1_bias",
            {"apply_router_weight_on_input": True, "quant_config": quant_config(moe_case(bias=True))},
        ),
        ("activation", {"activation": "situ"}),
        ("gemm1_clamp_limit", {"activation": "swigluoai_uninterleave"}),
        ("weight_quant_dtype", {"quant_config": quant_config({}, weight_quant_dtype="mxfp6_e3m2")}),
        ("quant_dtype", {"quant_config": quant_config({}, FP8, weight_quant_dtype="int4")}),
        ("expert_map", {"expert_map": torch.ones(8, dtype=torch.bool)}),
        ("global_num_experts", {"expert_map": torch.arange(8), "global_num_experts": 9}),
        ("quant_config", {"quant_config": "fp8"}),
        ("w1_zp", {"quant_config": quant_config({}, w1_zp=torch.zeros(8))}),
        ("gemm1_alpha", {"quant_config": quant_config({}, gemm1_alpha=1.702)}),
        ("quant_dtype", {"quant_config": quant_config({}, "nvfp4")}),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(name, options):
    with pytest.raises((ValueError, TypeError), match=name):
        compat.fused_experts(*positional(moe_case()), **options)


def test_importing_every_name_hides_none_of_the_libraries():
    names = {}
    exec("from itfs.compat import *", names)
    assert "fused_experts" in names and not names.keys() & {"aiter", "deep_gemm", "flashinfer", "vllm"}
