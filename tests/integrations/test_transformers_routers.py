"""itfs.Router chooses and weights as transformers' own routers do, at their models' sizes."""

from types import SimpleNamespace

import pytest
import torch

from itfs import Router, reference
from itfs.reference.cases import Draw

HIDDEN = 64
BIASED = {"scores": "sigmoid", "group_top": 2, "scale": 2.5}
# Each model's router class, its number of experts, and the arguments of the same Router but for the bias.
MODELS = {
    "deepseek_v3": ("DeepseekV3TopkRouter", 256, {"topk": 8, "groups": 8, "top_groups": 4, **BIASED}),
    "deepseek_v4": ("DeepseekV4TopKRouter", 384, {"topk": 6, "scores": "sqrt_softplus", "scale": 1.5}),
    "glm_moe_dsa": ("GlmMoeDsaTopkRouter", 256, {"topk": 8, **BIASED}),
    "gpt_oss": ("GptOssTopKRouter", 128, {"topk": 4}),
    "minimax_m2": ("MiniMaxM2TopKRouter", 256, {"topk": 8, "scores": "sigmoid"}),
    "minimax_m3_vl": ("MiniMaxM3VLTopKRouter", 128, {"topk": 4, "scores": "sigmoid"}),
    "mistral4": ("Mistral4TopkRouter", 128, {"topk": 4, "groups": 4, "top_groups": 2, "group_top": 2}),
    "mixtral": ("MixtralTopKRouter", 8, {"topk": 2}),
    "qwen3_moe": ("Qwen3MoeTopKRouter", 128, {"topk": 8}),
    "olmoe": ("OlmoeTopKRouter", 64, {"topk": 8, "normalize": False}),
}


@torch.no_grad()
def recorded(model, tokens=256):
    """The arguments of our router, and the logits, weights and ids that the model's own gives."""
    name, experts, options = MODELS[model]
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    if not hasattr(module, name):
        pytest.skip(f"this transformers has no {name}")
    ours, draw = Router(**options), Draw("cpu", seed=experts)
    config = SimpleNamespace(
        hidden_size=HIDDEN,
        num_experts=experts,
        num_local_experts=experts,
        num_experts_per_tok=ours.topk,
        n_group=ours.groups,
        topk_group=ours.top_groups,
        norm_topk_prob=ours.normalize,
        routed_scaling_factor=ours.scale,
        scoring_func="sqrtsoftplus",
    )
    theirs = getattr(module, name)(config)
    for tensor in theirs.state_dict().values():
        tensor.copy_(draw.normal(*tensor.shape) / 4)
    x, bias = draw.normal(tokens, HIDDEN), getattr(theirs, "e_score_correction_bias", None)
    if model == "minimax_m2":  # its block holds the bias
        bias = draw.normal(experts) / 4
        return options | {"selection_bias": bias}, *theirs(x, bias)
    return options | {"selection_bias": bias}, *theirs(x)


def by_id(weights, ids):
    ids, order = ids.cpu().long().sort()
    return weights.cpu().float().gather(1, order), ids


@pytest.mark.parametrize("model", MODELS)
def test_the_same_experts_with_the_same_weights(device, model):
    options, logits, *want = recorded(model)
    want_weights, want_ids = by_id(*want)
    for got in (reference.route(Router(**options), logits), Router(**options).to(device)(logits.to(device))):
        weights, ids = by_id(*got)
        assert torch.equal(ids, want_ids)
        torch.testing.assert_close(weights, want_weights, rtol=1e-5, atol=0)
