"""The router and the shared expert run in the layer's call where itfs knows them, and only there."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import KernelConfig, VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.utils.torch_utils import set_default_torch_dtype

from itfs.integrations.vllm import internals
from tests.engines.checkpoints import FORMS
from tests.engines.vllm.layers import (
    EXPERTS,
    HIDDEN,
    INTER,
    NARROW_ROW_ERROR,
    ROW_ERROR,
    TOKENS,
    build,
    launches,
    swiglu,
)

pytestmark = pytest.mark.usefixtures("one_rank")

BIAS = torch.tensor([0.3, -0.2, 0.1, 0.0, -0.4, 0.25])
GROUPS = {"use_grouped_topk": True, "num_expert_group": 3, "topk_group": 2}
SIGMOID = {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS, "routed_scaling_factor": 2.5}
ROUTINGS = {
    "Qwen3": {},
    "OLMoE": {"renormalize": False},
    "MiniMax": SIGMOID,
    "DeepSeek-V2": GROUPS | {"renormalize": False, "routed_scaling_factor": 16.0},
    "DeepSeek-V3": GROUPS | SIGMOID,
    "Kimi": SIGMOID | {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1},
}
SCALED = {"routed_scaling_factor": 2.5, "routed_scale_mode": RoutedScaleMode.OUTPUT}


def as_on_a_gpu():
    """vLLM then makes the routers whose kernels only a GPU has."""
    return mock.patch.object(router_factory, "current_platform", SimpleNamespace(is_cpu=lambda: False))


def routed(form="bf16", routing=None, **options):
    """A layer that expects the choice of vLLM's router for the CPU."""
    layer = build(form, routing=routing or {}, **options)
    layer.weights, layer.ids = layer.runner.router.select_experts(layer.x, layer.logits)
    return layer


class Shared:
    """Builds one of vLLM's shared experts with random weights, and computes what they mean."""

    def __init__(self, cls=DeepseekV2MLP, form="bf16", inter=INTER, gated=False, reduce_results=False):
        self.cls, self.form, self.inter, self.gated = cls, FORMS[form], inter, gated
        self.reduce_results = reduce_results

    def build(self, quant_config):
        dtype = getattr(torch, self.form.dtype)
        model = SimpleNamespace(dtype=dtype)
        with (
            set_default_torch_dtype(dtype),
            mock.patch.object(get_current_vllm_config(), "model_config", model),
        ):
            gate = {"expert_gate": ReplicatedLinear(HIDDEN, 1, bias=False)} if self.gated else {}
            quant_config = quant_config if self.form.store else None
            mlp = self.cls(HIDDEN, self.inter, "silu", quant_config, self.reduce_results, **gate)
        self.mlp, self.matrices = mlp, {}
        for name, linear in mlp.requires_grad_(False).named_children():
            if hasattr(linear, "weight"):
                w = torch.randn(linear.weight.shape).div(16 if name == "expert_gate" else 4).to(dtype).float()
                tensors, self.matrices[name] = self.form.store(w) if self.form.store else ({"weight": w}, w)
                for key, tensor in tensors.items():
                    getattr(linear, key).data.copy_(tensor)

        return mlp

    def layer(self, form="bf16", **options):
        layer = routed(form, shared=self.build, **options)
        for linear in self.mlp.children():
            if hasattr(linear, "weight"):
                linear.quant_method.process_weights_after_loading(linear)
        return layer

    def __call__(self, x):
        y = swiglu(x.float() @ self.matrices["gate_up_proj"].T) @ self.matrices["down_proj"].T
        return y * (x.float() @ self.matrices["expert_gate"].T).sigmoid() if self.gated else y


def has_shared(layer):
    return "a shared expert" in repr(layer.experts.layer.built)


@pytest.mark.parametrize("name", ROUTINGS)
def test_a_known_router_chooses_as_vllms_does_and_costs_no_operation(name):
    on_cpu = routed(routing=ROUTINGS[name])
    with as_on_a_gpu():
        on_gpu = build(routing=ROUTINGS[name])
    on_gpu.weights, on_gpu.ids = on_cpu.weights, on_cpu.ids
    assert type(on_gpu.runner.router) is not type(on_cpu.runner.router)
    for layer in (on_cpu, on_gpu):
        assert layer.error() < ROW_ERROR and launches(layer) == []


def test_deepseek_v4s_router_and_its_bias_updated_in_place():
    bias = BIAS.clone()
    with as_on_a_gpu():
        layer = build(routing=SIGMOID | {"scoring_func": "sqrtsoftplus", "e_score_correction_bias": bias})
    layer()
    scores = torch.nn.functional.softplus(layer.logits).sqrt()
    layer.ids = (scores + bias.neg_()).topk(3).indices
    layer.weights = scores.gather(1, layer.ids) / scores.gather(1, layer.ids).sum(1, keepdim=True)
    assert layer.error(scale=2.5) < ROW_ERROR


@pytest.mark.parametrize(
    "routing",
    [
        SIGMOID | {"hash_indices_table": torch.zeros(4, 3, dtype=torch.int32)},
        SIGMOID | {"bias_vl": BIAS},
        SIGMOID | GROUPS | {"num_expert_group": 4},
        SIGMOID | {"zero_expert_type": "identity"},
        {"custom_routing_function": print},
    ],
    ids=["hash layer", "a bias for images", "uneven groups", "zero experts", "a function"],
)
def test_any_other_router_stays_with_vllm(routing):
    with as_on_a_gpu():
        layer = build(routing=routing)
    layer.runner.router.select_experts = lambda *_, **__: (layer.weights, layer.ids)
    layer.runner.router._zero_expert_output = torch.zeros_like(layer.x)
    assert layer.error() < ROW_ERROR


def test_ids_that_vllm_records_are_its_own():
    shared, recorded = Shared(), []
    layer = shared.layer()
    layer()
    layer.runner.router.set_capture_fn(recorded.append)
    assert layer.error(shared=shared) < ROW_ERROR and has_shared(layer)
    assert torch.equal(*recorded, layer.ids)


def test_rows_that_pad_a_graph_go_to_no_expert():
    with as_on_a_gpu():
        layer = build(routing={})
    whole = layer()
    with set_forward_context(None, layer.config, is_padding=torch.arange(TOKENS + 3) >= 9):
        padded = layer.runner(layer.x, layer.logits)
    assert torch.equal(padded[:9], whole[:9]) and whole[9:].all() and not padded[9:].any()


@pytest.mark.parametrize("form", ["bf16", "fp8_block"])
def test_a_shared_expert_like_the_routed_ones_costs_no_operation_and_is_not_scaled(form):
    shared = Shared(form=form)
    layer = shared.layer(form, **SCALED)
    assert layer.error(scale=2.5, shared=shared) < (ROW_ERROR if form == "bf16" else NARROW_ROW_ERROR)
    assert has_shared(layer) and launches(layer) == []


def test_qwens_gate_weights_the_shared_expert_also_with_an_expert_map_and_under_torch_compile():
    shared = Shared(Qwen3MoeMLP, gated=True)
    layer = shared.layer()
    layer.runner.routed_experts._expert_map = torch.tensor([*range(EXPERTS - 1), -1], dtype=torch.int32)
    layer.matrices[-1] = None
    layer.runner = torch.compile(layer.runner, fullgraph=True, backend="aot_eager")
    assert layer.error(shared=shared) < ROW_ERROR and has_shared(layer)


@pytest.mark.parametrize(
    "shared, form, options",
    [
        (Shared(inter=2 * INTER), "bf16", SCALED),
        (Shared(), "int4", SCALED),
        (Shared(reduce_results=True), "bf16", SCALED),
        (Shared(type("Unknown", (DeepseekV2MLP,), {})), "bf16", SCALED),
        (Shared(), "bf16", SCALED | {"swiglu_limit": 1e4}),
        (Shared(), "bf16", SCALED | {"routed_output_transform": torch.nn.Identity()}),
        (Shared(form="fp16"), "fp16", SCALED | {"routed_scale_mode": RoutedScaleMode.OUTPUT_FP16_GUARD}),
    ],
    ids=["wider", "another format", "reduces", "unknown", "another gate", "a transform", "fp16's guard"],
)
def test_any_other_shared_expert_stays_with_vllm(shared, form, options):
    layer = shared.layer(form, **options)
    guard = 2.5 if form == "fp16" else 1  # it divides the whole sum by the routed scale
    assert layer.error(scale=2.5 / guard, shared=lambda x: shared(x) / guard) < ROW_ERROR
    assert not has_shared(layer) and layer.experts.layer.built.router is not None


@pytest.mark.parametrize("tokens, bias, on_cublas", [(1, False, False), (3, True, False), (2000, True, True)])
def test_on_hopper_the_logits_of_few_tokens_do_not_wait_for_cublas(tokens, bias, on_cublas, monkeypatch):
    monkeypatch.setattr(internals, "is_hopper", lambda: True)
    with set_current_vllm_config(VllmConfig(kernel_config=KernelConfig(moe_backend="itfs"))):
        gate = GateLinear(200, EXPERTS, bias, params_dtype=torch.half, return_bias=False).requires_grad_(
            False
        )
    for parameter in gate.parameters():
        parameter.normal_()
    x = torch.randn(tokens, 200).half()
    want = x.float() @ gate.weight.float().T + (gate.bias if bias else 0)
    got = torch.compile(gate, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(got, want.half(), atol=1e-3, rtol=2e-3)
    assert ("aten::linear" in launches(lambda: gate(x))) == on_cublas
