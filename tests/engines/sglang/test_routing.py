"""A block's top-k hands its logits to itfs where that gives SGLang's own choice, and only there."""

from unittest import mock

import pytest
import torch
from sglang.srt.layers.moe import topk as routers
from sglang.srt.layers.moe.topk import BypassedTopKOutput, SharedExpertsConfig, TopK

from itfs.integrations.sglang import engine, hooks
from tests.engines.sglang.loading import EXPERTS, TOPK, checkpoint, configure, random_layer, row_error, tokens

BIAS = torch.linspace(-0.4, 0.4, EXPERTS).roll(3)
GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 3}
DEEPSEEK_V3 = GROUPS | {"correction_bias": BIAS, "routed_scaling_factor": 2.5}
ON_WEIGHTS = {"routed_scaling_factor": 1.5, "apply_routed_scaling_factor_on_output": True}
ROUTINGS = {
    "Qwen3": {},
    "Qwen2": {"renormalize": False},
    "MiniMax": {"scoring_func": "sigmoid", "correction_bias": BIAS},
    "DeepSeek-V2": GROUPS | {"renormalize": False},
    "DeepSeek-V3": DEEPSEEK_V3,
    "DeepSeek-V4": {"scoring_func": "sqrtsoftplus", "correction_bias": BIAS} | ON_WEIGHTS,
}


@pytest.fixture(autouse=True)
def configured(monkeypatch):
    configure(checkpoint("bf16").path)
    monkeypatch.setattr(engine, "is_cuda", lambda: True)


def build(routing, name="DeepseekV2MoE", slots=0):
    block = type(name, (torch.nn.Module,), {})()
    sizes = {"num_experts": EXPERTS + slots, "top_k": TOPK + slots, "num_fused_shared_experts": slots}
    block.experts = random_layer(routed_scaling_factor=2.5, **sizes)
    block.topk = TopK(
        TOPK, layer_id=0, shared_experts=SharedExpertsConfig(num_fused_shared_experts=slots), **routing
    )
    block.topk._forward_method = block.topk.forward_native
    block.experts.quant_method.process_weights_after_loading(hooks.build_model(lambda: block).experts)
    return block


def route(block, **options):
    x, routing = tokens()
    return block.topk(x, routing.router_logits, **options)


def error(block):
    """Against the same experts on the ids of SGLang's own router."""
    (x, routing), handed = tokens(), route(block)
    assert isinstance(handed, BypassedTopKOutput)
    want = block.experts(x.clone(), block.topk.forward_native(x, routing.router_logits))
    return row_error(block.experts(x, handed), want.float())


@pytest.mark.parametrize("name", ROUTINGS)
def test_a_known_router_chooses_as_sglangs_does(name):
    assert error(build(ROUTINGS[name])) < 0.01


def test_the_shared_expert_that_sglang_stores_last_is_not_scaled_and_follows_new_data():
    block = build(DEEPSEEK_V3, slots=1)
    assert error(block) < 0.01
    block.experts.w2_weight.data = -block.experts.w2_weight.data
    block.experts.quant_method.process_weights_after_loading(block.experts)
    assert error(block) < 0.01


@pytest.mark.parametrize(
    "routing, options",
    [
        ({}, {"name": "UnknownBlock"}),
        ({"correction_bias": BIAS}, {}),
        ({"custom_routing_function": lambda **_: tokens()[1][:2]}, {}),
        (DEEPSEEK_V3 | {"fused_shared_experts_scaling_factor": 0.5}, {"slots": 1}),
        (DEEPSEEK_V3 | {"routed_scaling_factor": 2.0}, {"slots": 1}),
    ],
    ids=["unknown block", "softmax with a bias", "a function", "a weighted slot", "another scale"],
)
def test_any_other_router_stays_with_sglang(routing, options):
    assert not isinstance(route(build(routing, **options)), BypassedTopKOutput)


def test_a_step_that_masks_or_records_the_ids_is_routed_by_sglang(monkeypatch):
    block, real = build({}), torch.tensor(4)
    assert (route(block, num_token_non_padded=real).topk_ids[4:] == -1).all()
    with mock.patch.object(routers, "resolve_routing_inputs", return_value=(real, None)):
        assert (route(block).topk_ids[4:] == -1).all()
    monkeypatch.setattr(routers, "get_global_experts_capturer", capturer := mock.Mock())
    assert route(block).topk_ids is capturer().capture.call_args.kwargs["topk_indices"]
