"""Builds and loads vLLM's own MoE layer, with no engine around it."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config

from tests.engines.checkpoints import FORMS

EXPERTS, HIDDEN, INTER, TOKENS = 6, 256, 128, 13
NAME = "model.layers.0.mlp.experts"
ROW_ERROR, NARROW_ROW_ERROR = 0.01, 0.08  # with 16-bit and with 8-bit activations


def swiglu(both):
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


@dataclass
class Layer:
    runner: Any
    config: VllmConfig
    matrices: list  # for each expert, what its w1 and w2 mean
    x: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor
    logits: torch.Tensor

    @property
    def experts(self):
        return self.runner.routed_experts.quant_method.moe_kernel.fused_experts

    def __call__(self):
        with set_forward_context(None, self.config):
            return self.runner(self.x, self.logits)

    def error(self, gate=swiglu, scale=1, on_input=False, shared=torch.zeros_like):
        """Of the worst row, against float32."""
        want = shared(self.x).float()
        for token, slot in torch.ones_like(self.ids).nonzero():
            if matrices := self.matrices[self.ids[token, slot]]:
                weight = self.weights[token, slot]
                before, after = (weight, 1) if on_input else (1, weight)
                want[token] += (
                    scale * after * matrices[1] @ gate(matrices[0] @ (before * self.x[token].float()))
                )
        return ((self() - want).norm(dim=1) / want.norm(dim=1)).max()


def build(form="bf16", *, backend="itfs", topk=3, quantization=None, routing=None, shared=None, **options):
    """Loads and prepares a layer as the engine does.

    `routing` has the options of vLLM's router; without it, the ids are given. `shared` builds a shared expert
    from vLLM's configuration of the quantisation.
    """
    torch.manual_seed(0)
    form, gated = FORMS[form], not options.get("activation", "").endswith("no_mul")
    dtype = options.setdefault("params_dtype", getattr(torch, form.dtype))
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(topk)
    ids = ids.int()
    if quantization := copy.deepcopy(quantization or form.config):
        method = quantization["quant_method"]
        options["quant_config"] = get_quantization_config(
            method.replace("modelopt", "modelopt_fp4")
        ).from_config(quantization)
    config = VllmConfig(kernel_config=KernelConfig(moe_backend=backend))
    if routing is None:
        routing = {"custom_routing_function": lambda **_: (weights, ids)}
    with set_current_vllm_config(config):
        if shared is not None:
            options["shared_experts"] = shared(options.get("quant_config"))
        runner = FusedMoEFactory(
            EXPERTS,
            topk,
            HIDDEN,
            INTER,
            prefix=NAME,
            **routing,
            ckpt_names=("gate_proj", "down_proj", "up_proj" if gated else None),
            **options,
        )
        stored, matrices = [], []
        for expert in range(EXPERTS):
            meant = []
            for name in ("gate", "up", "down") if gated else ("gate", "down"):
                w = torch.randn((HIDDEN, INTER) if name == "down" else (INTER, HIDDEN)).div(4).to(dtype)
                tensors, w = form.store(w.float()) if form.store else ({"weight": w}, w.float())
                stored += [(f"{expert}.{name}_proj.{key}", t) for key, t in tensors.items() if key != "g_idx"]
                meant.append(w)
            matrices.append((torch.cat(meant[:-1]), meant[-1]))
        list(runner.load_weights(stored))
        runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)
    x, logits = torch.randn(TOKENS, HIDDEN).to(dtype), torch.randn(TOKENS, EXPERTS)
    return Layer(runner, config, matrices, x, weights, ids, logits)


def events(layer):
    with torch.profiler.profile(profile_memory=True) as profile:
        layer()
    return profile.profiler.kineto_results.events()


def launches(layer):
    """The operations of one call that would each be a kernel on a GPU."""
    return [
        event.name()
        for event in events(layer)
        if re.match("aten::(?!.*empty|to$|view$|flatten|as_strided|slice|reshape)", event.name())
    ]
