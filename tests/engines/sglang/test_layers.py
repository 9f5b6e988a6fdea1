"""SGLang's layer of experts on itfs: its options, its dispatchers' forms, and when the plugin stays out."""

import gc
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from sglang.srt import runtime_context
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton import layer as layer_module
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe as triton_runner
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPLLDispatchOutput, DeepEPNormalDispatchOutput
from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod

import itfs
from itfs.integrations import sglang as plugin
from itfs.integrations.sglang import engine, hooks, linear
from tests.engines.sglang.loading import (
    EXPERTS,
    HIDDEN,
    as_rank,
    checkpoint,
    configure,
    expected,
    halves,
    load,
    outputs,
    random_layer,
    row_error,
    tokens,
)

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def configured():
    configure(checkpoint("bf16").path)


GATES = {
    "gelu": ({"activation": "gelu"}, halves(lambda g, u: F.gelu(g) * u)),
    "gelu_tanh": ({"activation": "gelu_tanh"}, halves(lambda g, u: F.gelu(g, approximate="tanh") * u)),
    "Nemotron": ({"activation": "relu2", "is_gated": False}, lambda u: u.relu().square()),
    "DeepSeek-V4": ({"swiglu_limit": 2}, halves(lambda g, u: F.silu(g.clamp(max=2)) * u.clamp(-2, 2))),
    "Step": ({"gemm1_clamp_limit": 2}, lambda u: triton_runner._swiglu_silu_clamp_mul(u, 2)),
    "gpt-oss": (
        {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 2},
        lambda u: triton_runner.swiglu_gpt_oss_sigmoid_alpha(u, 1.702, 2),
    ),
    "MiniMax-M3": (
        {"gemm1_alpha": 1.702, "gemm1_beta": 1.0, "gemm1_clamp_limit": 2, "gate_up_interleaved": False},
        lambda u: triton_runner.swiglu_no_interleaved_with_alpha_and_limit(u, 1.702, 2),
    ),
    "Kimi K3": (
        {"activation": "situ", "gemm1_alpha": 3, "gemm1_clamp_limit": 5},
        halves(lambda g, u: 3 * (g / 3).tanh() * g.sigmoid() * 5 * (u / 5).tanh()),
    ),
    "situ's defaults": ({"activation": "situ"}, halves(lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * u)),
}


@pytest.mark.parametrize("name", GATES)
def test_every_gate(name):
    options, gate = GATES[name]
    layer, (x, routing) = random_layer(**options), tokens()
    assert row_error(layer(x.clone(), routing), expected(layer, x, routing, gate)) < 0.01


def test_the_routing_weight_on_the_input():
    layer, (x, routing) = random_layer(apply_router_weight_on_input=True), tokens()
    slots = zip(routing.topk_weights.T, routing.topk_ids.T, strict=True)
    want = sum(outputs(layer, weight[:, None] * x)[ids, range(len(x))] for weight, ids in slots)
    assert row_error(layer(x.clone(), routing), want) < 0.01


@pytest.mark.parametrize("inplace", [False, True])
def test_the_input_is_overwritten_only_where_the_model_allows_it(inplace):
    layer, (x, routing) = random_layer(inplace=inplace), tokens()
    assert (layer(x, routing).data_ptr() == x.data_ptr()) == inplace
    assert torch.equal(x, tokens()[0]) != inplace


def test_a_rank_with_no_tokens():
    assert random_layer()(*tokens(0)).shape == (0, HIDDEN)


def test_the_expert_map_and_the_scale_cost_no_operation_of_torch():
    with as_rank(moe_ep_size=2, moe_ep_rank=1):
        layer = random_layer(routed_scaling_factor=2.5)
    x, routing = tokens()
    local = routing._replace(
        topk_ids=routing.topk_ids % 4, topk_weights=routing.topk_weights * (routing.topk_ids > 3)
    )
    want = 2.5 * expected(layer, x, local)
    with torch.profiler.profile() as profile:
        got = layer(x, routing)
    assert row_error(got, want) < 0.01
    assert {event.name for event in profile.events()} <= {"aten::empty", "aten::new_empty", "aten::alias"}


@pytest.mark.parametrize("nvidia, aiter, scale", [(True, False, 2.5), (False, False, 1), (False, True, 1)])
def test_deepseek_leaves_the_scale_to_its_experts_only_on_nvidia(nvidia, aiter, scale, monkeypatch):
    monkeypatch.setattr(engine, "is_cuda", lambda: nvidia)
    monkeypatch.setattr(engine, "use_aiter", lambda: aiter)
    block, (x, routing) = type("DeepseekV2MoE", (torch.nn.Module,), {})(), tokens()
    block.experts = layer = random_layer(routed_scaling_factor=2.5)
    hooks.build_model(lambda: block).experts.quant_method.process_weights_after_loading(layer)
    assert row_error(layer(x.clone(), routing), scale * expected(layer, x, routing)) < 0.01


def test_a_replaced_parameter_is_seen():
    layer, (x, routing) = random_layer(), tokens()
    layer.w2_weight = torch.nn.Parameter(-layer.w2_weight, requires_grad=False)
    assert row_error(layer(x.clone(), routing), expected(layer, x, routing)) < 0.01


def test_the_copies_that_offloading_lends_are_not_kept():
    layer, (x, routing) = random_layer(), tokens()
    lent = {name: -tensor for name, tensor in layer.state_dict().items()}
    got = torch.func.functional_call(layer, lent, (x.clone(), routing))
    assert row_error(got, expected(SimpleNamespace(**lent), x, routing)) < 0.01
    copy = weakref.ref(lent.pop("w2_weight"))
    gc.collect()
    assert copy() is None


def test_rows_padded_as_on_rocm():
    layer, (x, routing) = random_layer(), tokens()
    for parameter in layer.parameters():
        parameter.data = F.pad(parameter, (0, 128), value=torch.nan)[..., :-128]
    assert row_error(layer(x.clone(), routing), expected(layer, x, routing)) < 0.01


def test_rocm_neither_shuffles_nor_converts_the_weights(monkeypatch):
    for name in ("_use_aiter", "_is_fp8_fnuz"):
        monkeypatch.setattr(f"sglang.srt.layers.quantization.fp8.{name}", True)
    x, routing = tokens()
    got = load(checkpoint("fp8_block").path).model.layers[0].mlp.experts(x.clone(), routing)
    monkeypatch.undo()
    assert torch.equal(got, load(checkpoint("fp8_block").path).model.layers[0].mlp.experts(x, routing))


def test_torch_compile_traces_the_method_whole():
    layer, (x, routing) = random_layer(inplace=False), tokens()
    dispatched = layer.dispatcher.dispatch(x, routing)
    with torch.compiler.set_stance("default"):
        got = torch.compile(layer.run_moe_core, fullgraph=True, backend="aot_eager")(dispatched)
    assert torch.equal(got.hidden_states, layer(x, routing))


def test_deterministic_inference_is_batch_invariant():
    deterministic = runtime_context.get_exec().deterministic.override(enable_deterministic_inference=True)
    with deterministic, mock.patch.object(itfs, "MoE", wraps=itfs.MoE) as built:
        random_layer()
    assert built.call_args.kwargs["batch_invariant"]


@pytest.fixture
def dispatcher(monkeypatch):
    """Chooses an all-to-all dispatcher, which needs GPUs, and puts a recorder in its place."""

    def choose(name):
        monkeypatch.setattr(runtime_context.get_flags().moe, "a2a_backend", MoeA2ABackend(name))
        monkeypatch.setattr(
            layer_module, "create_moe_dispatcher", lambda *_, **__: mock.Mock(expert_mask_gpu=None)
        )

    return choose


def deepep_layer():
    block = torch.nn.Module()
    block.experts = layer = random_layer(DeepEPMoE, routed_scaling_factor=2.5)
    hooks.build_model(lambda: block).experts.quant_method.process_weights_after_loading(layer)
    layer.dispatcher.set_quant_config.assert_called_with({"dispatcher_output_dtype": "bf16"})
    return layer


def test_deepeps_normal_form_is_weighted_but_not_scaled(dispatcher):
    dispatcher("deepep")
    layer, (x, routing) = deepep_layer(), tokens()
    ids = routing.topk_ids.long().index_fill(1, torch.tensor([1]), -1)
    got = layer.run_moe_core(DeepEPNormalDispatchOutput(x, None, ids, routing.topk_weights, []))
    want = expected(layer, x, routing._replace(topk_weights=routing.topk_weights * (ids >= 0)))
    assert got.format.value == "deepep_normal" and got.topk_ids is ids
    assert row_error(got.hidden_states, want) < 0.01


@pytest.mark.parametrize("fp8", [False, True])
def test_deepeps_low_latency_form(fp8, dispatcher):
    if fp8:
        layer = load(checkpoint("fp8_block").path).model.layers[0].mlp.experts
        stored = checkpoint("fp8_block").reference.model.layers[0].mlp.experts
        meant = SimpleNamespace(w13_weight=stored.gate_up_proj.data, w2_weight=stored.down_proj.data)
    else:
        dispatcher("deepep")
        layer = meant = deepep_layer()
    (x, routing), counts = tokens(EXPERTS * 6), torch.tensor([6, 0, 1, 3, 5, 0, 6, 2], dtype=torch.int32)
    x, live = x.view(EXPERTS, 6, HIDDEN), torch.arange(6) < counts[:, None]
    sent, scale = x.masked_fill(~live[..., None], torch.nan), None
    if fp8:  # DeepEP stores the scales by columns
        sent, scale = itfs.quantize(x, FP8, (1, 128))
        x, scale = sent.float() * scale.repeat_interleave(128, 2), scale.mT.contiguous().mT
    got = layer.run_moe_core(
        DeepEPLLDispatchOutput(sent, scale, routing.topk_ids, routing.topk_weights, counts, 3)
    )
    assert got.format.value == "deepep_ll" and got.topk_weights is routing.topk_weights
    assert row_error(got.hidden_states[live], outputs(meant, x)[live]) < (0.08 if fp8 else 0.01)


@pytest.mark.parametrize(
    "a2a, options, reason",
    [
        ("none", {"no_combine": True, "inplace": False}, "each expert's output"),
        (
            "none",
            {"activation": "relu2", "is_gated": False, "gemm1_clamp_limit": 4},
            "ungated relu2 with a limit",
        ),
        ("none", {"activation": "xielu"}, "xielu"),
        ("mori", {}, "not mori"),
        ("nixl", {}, "SGLANG_NIXL_EP_BF16_DISPATCH=1"),
        ("deepep", {"apply_router_weight_on_input": True}, "on its input"),
    ],
)
def test_a_layer_that_itfs_cannot_compute_stops_the_start(a2a, options, reason, dispatcher):
    dispatcher(a2a)
    with pytest.raises(ValueError, match=f"itfs cannot compute mlp.experts: .*{reason}"):
        random_layer(**options)


def test_nothing_falls_back_silently(monkeypatch):
    block = torch.nn.Module()
    block.experts = torch.nn.ModuleList()
    with pytest.raises(ValueError, match="calls its own kernels"):
        hooks.build_model(lambda: block)
    monkeypatch.setattr(runtime_context.get_flags().moe, "runner_backend", MoeRunnerBackend.TRITON)
    with pytest.raises(ValueError, match="has chosen 'triton' in its place"):
        random_layer()


def test_a_version_without_a_hook_gets_a_message(monkeypatch):
    monkeypatch.delattr(runtime_context, "publish")
    with pytest.raises(
        itfs.Error, match=rf"SGLang .* lacks .*publish.* tested with SGLang {plugin.TESTED_VERSION}"
    ):
        plugin.register()


def test_unless_it_is_chosen_the_plugin_imports_nothing_and_hooks_no_layer():
    script = f"""
import sys
from sglang.srt import plugins, runtime_context
from sglang.srt.server_args import ServerArgs
before = set(sys.modules)
plugins.load_plugins()
added = {{name.partition(".")[0] for name in set(sys.modules) - before}}
assert added - sys.stdlib_module_names == {{"itfs"}}
runtime_context.publish(ServerArgs(model_path={checkpoint("bf16").path!r}, device="cpu"), role="tokenizer")
assert list(plugins.HookRegistry._hooks) == ["sglang.srt.runtime_context.publish"]
assert "itfs.ops" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ, check=True)


@pytest.mark.parametrize("rows", [1, linear.MOST_ROWS, linear.MOST_ROWS + 1])
def test_on_hopper_linear_layers_with_few_rows_run_on_fp8_gemm(rows, monkeypatch):
    monkeypatch.setattr(engine, "is_hopper", lambda: True)
    monkeypatch.setattr(
        engine, "per_token_group_quant_fp8", lambda x, group: itfs.quantize(x, FP8, (1, group))
    )
    method = Fp8LinearMethod(Fp8Config(True, weight_block_size=[128, 128]))
    method.w8a8_block_fp8_linear = sglangs = mock.Mock()
    w, bias, x = torch.randn(384, HIDDEN), torch.randn(384).bfloat16() * 8, tokens(rows)[0]
    weight, scale = itfs.quantize(w, FP8, (128, 128))
    layer = SimpleNamespace(quant_method=method, weight=weight, weight_scale_inv=scale, small_m_w8a16=False)
    linear.speed_up(layer)
    got = method.apply(layer, x, bias)
    assert (
        got is sglangs.return_value
        if rows > linear.MOST_ROWS
        else row_error(got, x.float() @ w.T + bias) < 0.06
    )
