"""The peers' names, called as the peers' users call them."""

import enum
from types import SimpleNamespace

import pytest
import torch

from itfs import compat
from itfs.reference.cases import FP8, moe_case
from tests.cli.processes import python
from tests.ops import exact
from tests.ops.judge import assert_exact, assert_moe
from tests.targets import put

MoEActivation = enum.Enum("MoEActivation", {"GELU": "gelu", "RELU2_NO_MUL": "relu2_no_mul"})


def positional(case):
    return [case[name] for name in ("hidden_states", "w1", "w2", "topk_weight", "topk_ids")]


def quant_config(case, quant_dtype=None, block_shape=None, **more):
    scales = {"w1_scale": case.get("fc1_scale"), "w2_scale": case.get("fc2_scale")}
    biases = {name: case.get(name) for name in ("w1_bias", "w2_bias")}
    return SimpleNamespace(quant_dtype=quant_dtype, block_shape=block_shape, **scales, **biases, **more)


@pytest.mark.parametrize(
    ("name", "layout", "more"),
    [
        ("gemm_fp8_fp8_bf16_nt", "normal", ()),
        ("fp8_gemm_nt", "normal", ()),
        ("m_grouped_gemm_fp8_fp8_bf16_nt_contiguous", "contiguous", ()),
        ("m_grouped_fp8_gemm_nt_contiguous", "contiguous", ()),
        ("m_grouped_gemm_fp8_fp8_bf16_nt_masked", "masked", (16,)),
        ("m_grouped_fp8_gemm_nt_masked", "masked", (16,)),
    ],
)
def test_deepgemm(device, name, layout, more):
    case = exact.gemm_case(layout, k=256)
    want = exact.gemm_result(case)
    lhs, rhs, *selector = put(case, device).values()
    out = torch.zeros(want.shape, dtype=torch.bfloat16, device=device)
    getattr(compat, name)(lhs, rhs, out, *selector, *more)
    assert_exact(out, want)


def test_compat_needs_no_import_of_its_own():
    assert "fused_experts" in python("-c", "import itfs; print(itfs.compat.fused_experts)")


def test_flashinfer(device):
    case, want = exact.mm_case(m=4, n=64, k=256, prepared=True)
    out = torch.zeros(4, 64, dtype=torch.bfloat16, device=device)
    compat.trtllm_low_latency_gemm(*put(case, device).values(), out)
    assert_exact(out, want)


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
    config = quant_config(given, quant_dtype, block_shape)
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


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("apply_router_weight_on_input", {"apply_router_weight_on_input": True}),
        ("activation", {"activation": "swigluoai"}),
        ("expert_map", {"expert_map": torch.ones(8, dtype=torch.bool)}),
        ("global_num_experts", {"expert_map": torch.arange(8), "global_num_experts": 9}),
        ("quant_config", {"quant_config": "fp8"}),
        ("w1_zp", {"quant_config": quant_config({}, w1_zp=torch.zeros(8))}),
        ("gemm1_clamp_limit", {"quant_config": quant_config({}, gemm1_clamp_limit=7.0)}),
        ("quant_dtype", {"quant_config": quant_config({}, "nvfp4")}),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(name, options):
    with pytest.raises((ValueError, TypeError), match=name):
        compat.fused_experts(*positional(moe_case()), **options)
