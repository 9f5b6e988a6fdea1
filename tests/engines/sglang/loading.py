"""Builds models and layers with SGLang's own code in this process, with no server around them."""

import copy
import functools
import socket
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.fused_moe_triton import layer as layer_module
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_loader import get_model
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

import itfs
from tests.engines import checkpoints

HIDDEN, INTER, EXPERTS, TOPK = 256, 256, 8, 4
FOLDER = tempfile.TemporaryDirectory()


def gptq_with_zero_points(w):
    awq, meant = checkpoints.FORMS["awq"].store(w)
    stored = itfs.Weights.from_awq(*(awq[name][None] for name in ("qweight", "scales", "qzeros")))
    qzeros = pack_to_int32(stored.zero_point[0].T.char() - 9, 4)  # it adds 8, and GPTQ stores one less
    return {"qweight": stored.values[0].T, "scales": awq["scales"], "qzeros": qzeros}, meant


def in_compressed_tensors(form, **weights):
    """The FP8 weights of `form`, with activations that are left alone."""

    def store(w):
        tensors, meant = checkpoints.FORMS[form].store(w)
        return dict(zip(("weight", "weight_scale"), tensors.values(), strict=True)), meant

    config = copy.deepcopy(checkpoints.FORMS["fp8_channel"].config)
    config["config_groups"]["group_0"]["weights"] |= weights
    config["config_groups"]["group_0"]["input_activations"] = None
    return checkpoints.Form(store, config)


GPTQ = checkpoints.FORMS["gptq"].config
checkpoints.FORMS |= {
    "gptq_zp": checkpoints.Form(gptq_with_zero_points, GPTQ | {"group_size": 128, "sym": False}, "float16"),
    "gptq_by_rule": replace(
        checkpoints.FORMS["gptq"],
        config=GPTQ | {"group_size": 32, "dynamic": {"+:.*experts.*": {"group_size": 64}}},
    ),
    "gptq_left_out": checkpoints.Form(None, GPTQ | {"dynamic": {"-:.*": {}}}, "float16"),
    "fp8_block_a16": in_compressed_tensors("fp8_block", strategy="block", block_structure=[128, 128]),
    "fp8_tensor_a16": in_compressed_tensors("fp8_tensor", strategy="tensor"),
}


@functools.cache
def checkpoint(form):
    folder = Path(FOLDER.name, form)
    folder.mkdir()
    return checkpoints.make_gpt_oss(folder) if form == "gpt_oss" else checkpoints.make(form, folder)


def configure(path, **options):
    """What the scheduler does before it loads a model."""
    load_plugins()
    defaults = {"moe_runner_backend": "itfs", "device": "cpu", "attention_backend": "torch_native"}
    arguments = ServerArgs(model_path=path, skip_tokenizer_init=True, **defaults | options)
    runtime_context.publish(
        arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
    )
    utils.initialize_moe_config()
    config = ModelConfig.from_server_args(arguments)
    if not torch.distributed.is_initialized():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=port)
    bootstrap.init_layer_runtime(model_config=config)
    return config


def load(path, **options):
    config = configure(path, **options)
    return get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))


@contextmanager
def as_rank(**place):
    """Layers of experts built here take this place among the ranks. The rest of the model has one rank."""

    class Parallel:
        def __getattr__(self, name):
            return place[name] if name in place else getattr(runtime_context.get_parallel(), name)

    with (
        mock.patch.object(layer_module, "get_parallel", Parallel),
        mock.patch.object(standard, "get_parallel", Parallel),
    ):
        yield


def empty_layer(cls=layer_module.FusedMoE, **options):
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": INTER, "top_k": TOPK}
    return cls(**sizes | options, layer_id=0, params_dtype=torch.bfloat16, prefix="mlp.experts")


def random_layer(*cls, **options):
    torch.manual_seed(0)
    layer = empty_layer(*cls, **options)
    for parameter in layer.parameters():
        parameter.normal_(0, 0.25)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def tokens(count=9, dtype=torch.bfloat16):
    """Inputs, and their routing."""
    generator = torch.Generator().manual_seed(1)
    logits = torch.randn(count, EXPERTS, generator=generator)
    weights, ids = logits.softmax(-1).topk(TOPK)
    return torch.randn(count, HIDDEN, generator=generator).to(dtype), StandardTopKOutput(
        weights, ids.int(), logits
    )


def halves(function):
    return lambda u: function(*u.chunk(2, -1))


SWIGLU = halves(lambda gate, up: F.silu(gate) * up)


def outputs(layer, x, gate=SWIGLU):
    """Every expert's output for x, [experts, tokens, hidden]."""
    return gate(x.float() @ layer.w13_weight.float().mT) @ layer.w2_weight.float().mT


def expected(layer, x, routing, gate=SWIGLU):
    chosen = outputs(layer, x, gate)[routing.topk_ids, torch.arange(len(x))[:, None]]
    return (routing.topk_weights[..., None] * chosen).sum(1)


def row_error(got, want):
    return ((got.float() - want).norm(dim=-1) / want.norm(dim=-1)).max().item()
