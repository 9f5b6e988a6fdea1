"""vLLM's own MoE layer on itfs, with no engine around it."""

import copy

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import activation as gates
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig, RoutedScaleMode
from vllm.model_executor.layers.fused_moe.oracle import base
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from itfs.integrations.vllm import experts, hooks
from tests.emulator import emulate
from tests.engines.checkpoints import FORMS
from tests.engines.vllm.layers import (
    EXPERTS,
    HIDDEN,
    NAME,
    NARROW_ROW_ERROR,
    ROW_ERROR,
    TOKENS,
    build,
    events,
    launches,
)

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.mark.parametrize(
    "options, gate",
    [
        ({"activation": "gelu"}, lambda: gates.GeluAndMul()),
        ({"activation": "gelu_tanh"}, lambda: gates.GeluAndMul("tanh")),
        ({"activation": "relu2_no_mul"}, lambda: gates.ReLUSquaredActivation()),
        ({"swiglu_limit": 3.0}, lambda: gates.SiluAndMulWithClamp(3)),
        ({"activation": "swigluoai"}, lambda: gates.SwigluOAIAndMul()),
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": 2.0,
                "swiglu_alpha": 1.5,
                "swiglu_beta": 0.5,
            },
            lambda: gates.SiluAndMulWithClamp(2, 1.5, 0.5),
        ),
        ({"activation": "swiglustep"}, lambda: gates.SwigluStepAndMul()),
        ({"activation": "swiglustep", "swiglu_limit": 1.0}, lambda: gates.SwigluStepAndMul(1)),
        ({"activation": "situ", "activation_situ_beta": 4.0}, lambda: gates.SituAndMul(4)),
        (
            {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 5.0},
            lambda: gates.SituAndMul(4, 5),
        ),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("form", ["bf16", "mxfp4"])
def test_every_gate_is_vllms_own(form, options, gate):
    layer = build(form, **options)
    with set_current_vllm_config(layer.config):
        assert layer.error(gate().forward_native) < ROW_ERROR


@pytest.mark.parametrize(
    "form", ["int8_a16", "int4", "int4_zp", "gptq", "awq", "nvfp4", "nvfp4_modelopt", "mxfp8"]
)
def test_weight_only_formats_keep_the_accuracy_of_16_bit_activations(form):
    assert build(form).error() < ROW_ERROR


@pytest.mark.parametrize("form", ["gptq", "awq"])
def test_the_loader_that_rocm_takes_for_gptq_and_awq(form, monkeypatch):
    monkeypatch.setattr(
        f"vllm.model_executor.layers.quantization.auto_{form}.check_moe_marlin_supports_layer",
        lambda *_, **__: False,
    )
    monkeypatch.setattr(current_platform, "get_device_capability", lambda *_: DeviceCapability(9, 4))
    layer = build(form)
    assert type(layer.runner.routed_experts.quant_method).__name__ == "MoeWNA16Method"
    assert layer.error() < ROW_ERROR


def test_the_expert_map_and_the_routed_scale_need_no_operation_of_torchs():
    layer = build(routed_scaling_factor=2.5, routed_scale_mode=RoutedScaleMode.OUTPUT)
    local = [3, -1, 0, 3, 5, 1]  # one expert is on another rank, and one is there twice
    layer.runner.routed_experts._expert_map = torch.tensor(local, dtype=torch.int32)
    layer.matrices = [None if index < 0 else layer.matrices[index] for index in local]
    assert layer.error(scale=2.5) < ROW_ERROR
    assert launches(layer) == []


def test_the_routed_scale_is_applied_once_under_torch_compile_and_never_to_the_shared_expert():
    shared = torch.nn.Linear(HIDDEN, HIDDEN, dtype=torch.bfloat16).requires_grad_(False)
    shared.weight *= 40
    layer = build(routed_scaling_factor=2.5, routed_scale_mode=RoutedScaleMode.OUTPUT, shared_experts=shared)
    layer.runner = torch.compile(layer.runner, fullgraph=True, backend="aot_eager")
    assert layer.error(scale=2.5, shared=shared) < ROW_ERROR


def test_the_routed_scale_stays_out_of_fp16_where_the_model_guards_it():
    layer = build("fp16", routed_scaling_factor=2.5, routed_scale_mode=RoutedScaleMode.OUTPUT_FP16_GUARD)
    assert layer.error(scale=2.5) < ROW_ERROR and "aten::mul_" in launches(layer)


def test_routing_weights_on_the_input():
    assert build(topk=1, apply_router_weight_on_input=True).error(on_input=True) < ROW_ERROR


def test_padding_rows_may_hold_anything():
    layer = build()
    whole = layer()
    layer.x[-4:], layer.ids[-4:] = torch.nan, -1
    assert torch.equal(layer()[:-4], whole[:-4])


def test_scratch_comes_from_torchs_allocator_which_vllm_profiles():
    layer = build()
    allocated = [event.nbytes() for event in events(layer)]
    assert layer.experts.layer.built.workspace_size(*layer.ids.shape) in allocated


def test_batch_invariant_mode(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer = build()
    assert layer.error() < ROW_ERROR and layer.experts.layer.built._options["batch_invariant"]


@pytest.mark.parametrize("form", ["bf16", "fp8_block", "fp8_tensor", "int4_zp", "nvfp4_modelopt"])
def test_experts_that_the_load_balancer_moves_are_followed(form):
    layer = build(form)
    layer()
    for tensor in layer.runner.routed_experts.get_expert_weights():
        tensor.view(torch.uint8).copy_(tensor.view(torch.uint8).roll(-1, 0))
    layer.matrices.append(layer.matrices.pop(0))
    assert layer.error() < (NARROW_ROW_ERROR if "fp8" in form else ROW_ERROR)


def test_a_replaced_parameter_is_followed():
    layer = build()
    layer()
    routed = layer.runner.routed_experts
    routed.w2_weight = torch.nn.Parameter(2 * routed.w2_weight, requires_grad=False)
    assert layer.error(scale=2) < ROW_ERROR


@pytest.mark.parametrize("form", ["bf16", "fp8_block", "int4_zp", "mxfp4"])
def test_the_batched_form_through_vllms_own_dispatcher(form, monkeypatch):
    dispatcher = BatchedPrepareAndFinalize(TOKENS, EXPERTS, num_dispatchers=1, rank=0)
    monkeypatch.setattr(FusedMoEParallelConfig, "use_alltoall_batched_kernels", True)
    monkeypatch.setattr(base, "maybe_make_prepare_finalize", lambda **_: dispatcher)
    layer = build(form, routed_scaling_factor=2.0, routed_scale_mode=RoutedScaleMode.OUTPUT)
    # The dispatcher quantises in Triton's interpreter, which rounds FP8 badly. These values are exact.
    layer.x = layer.x.to(torch.float8_e4m3fn).to(layer.x.dtype)
    layer.x[:, ::128] = 448 / 64
    assert type(layer.experts) is experts.ItfsBatchedExperts
    assert layer.error(scale=2) < ROW_ERROR


@pytest.mark.parametrize("form", ["fp8_block", "fp8_channel", "fp8_tensor"])
def test_fp8_as_gfx942_loads_it(form, monkeypatch):
    monkeypatch.setattr(type(current_platform), "is_fp8_fnuz", classmethod(lambda _: True))
    monkeypatch.setattr(type(current_platform), "fp8_dtype", classmethod(lambda _: torch.float8_e4m3fnuz))
    layer = build(form)
    with emulate("gfx942"):
        assert layer.error() < NARROW_ROW_ERROR
    assert layer.experts.layer.built.w1.dtype == torch.float8_e4m3fnuz


def test_rows_are_padded_on_rocm_and_not_shuffled_for_aiter(monkeypatch):
    with monkeypatch.context() as rocm:
        rocm.setenv("VLLM_ROCM_USE_AITER", "1")
        rocm.setattr(torch.accelerator, "empty_cache", lambda: None)
        for module in ("unquantized_fused_moe_method", "oracle.unquantized"):
            platform = copy.copy(current_platform)
            platform.is_rocm = lambda: True
            rocm.setattr(f"vllm.model_executor.layers.fused_moe.{module}.current_platform", platform)
        layer = build()
    with emulate("gfx942"):
        assert layer.error() < ROW_ERROR
    assert layer.experts.layer.built.w1.stride(1) > HIDDEN


def test_a_layer_that_itfs_cannot_compute_stops_the_start_with_the_reason(monkeypatch):
    with pytest.raises(ValueError, match=f"itfs cannot compute {NAME}: .*float32"):
        build(params_dtype=torch.float32)

    asymmetric = copy.deepcopy(FORMS["int8_a16"].config)
    asymmetric["config_groups"]["group_0"]["weights"]["symmetric"] = False
    with pytest.raises(ValueError, match=f"itfs cannot compute {NAME}: .*8-bit integers with zero points"):
        build("int8_a16", quantization=asymmetric)

    with pytest.raises(ValueError, match="each expert's output"):
        build().experts.post_gemm2_hook = print

    with monkeypatch.context() as patch, pytest.raises(ValueError, match=f"{NAME}: .*parallel config"):
        patch.setattr(FusedMoEParallelConfig, "use_moonep_kernels", True)
        build()

    monkeypatch.setattr(hooks.internals, "make_method", lambda *_: object())
    with pytest.raises(ValueError, match="would run it on kernels of its own"):
        build()


def test_the_hooks_leave_other_back_ends_alone():
    with pytest.raises(ValueError, match=r"backend 'TRITON' does not support .* device cpu"):
        build(backend="triton")
