"""Bytes that other libraries packed give the result of their own dequantisation."""

import pytest
import torch
from transformers import GptOssConfig, GraniteMoeConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts

import itfs
from itfs import reference
from itfs.reference import cases
from tests.ops.judge import assert_close
from tests.targets import put

SIZES = {
    "num_local_experts": 3,
    "hidden_size": 256,
    "intermediate_size": 128,
    "experts_implementation": "eager",
}


def inputs(draw):
    routing = cases.routing(20, 3, 2)
    return draw.normal(20, 256).bfloat16(), routing["topk_ids"].long(), routing["topk_weight"]


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "MXFP4A16", "NVFP4A16"])
@torch.no_grad()
def test_compressed_tensors(device, scheme):
    pytest.importorskip("compressed_tensors")
    from examples import granite_four_bit

    experts, draw = GraniteMoeExperts(GraniteMoeConfig(**SIZES)).bfloat16(), cases.Draw("cpu", seed=0)
    for parameter in experts.parameters():
        parameter.copy_((draw.normal(*parameter.shape) + draw.normal(*parameter.shape[:2], 1) / 2) / 16)
    experts.gate_up_proj[:, 128:] *= 3  # so that gate and up differ in their global scales
    assert granite_four_bit.worst_row_error(experts, inputs(draw), scheme, device) < reference.BOUND_16_BIT


@torch.no_grad()
def test_gpt_oss_in_transformers_mxfp4_form(device):
    owner, draw, stacks = GptOssExperts(GptOssConfig(**SIZES)), cases.Draw("cpu", seed=0), []
    for name, rows, groups in (("gate_up_proj", 256, 8), ("down_proj", 256, 4)):
        blocks, scales = draw.integers(0, 255, 3, rows, groups, 16), draw.integers(121, 124, 3, rows, groups)
        blocks, scales = blocks.byte(), scales.byte()
        getattr(owner, name).copy_(convert_moe_packed_tensors(blocks, scales))
        getattr(owner, f"{name}_bias").copy_(draw.normal(3, rows))
        stacks.append(itfs.Weights(blocks, scales, format="mxfp4", interleaved=name == "gate_up_proj"))
    gate = itfs.Gate(limit=owner.limit, alpha=owner.alpha, up_offset=1)
    layer = itfs.MoE(*stacks, activation=gate, w1_bias=owner.gate_up_proj_bias, w2_bias=owner.down_proj_bias)
    x, ids, weight = inputs(draw)
    got = layer.to(device)(*put((x, weight, ids), device))
    assert_close(got, owner(x.float(), ids, weight).double(), reference.BOUND_16_BIT)
