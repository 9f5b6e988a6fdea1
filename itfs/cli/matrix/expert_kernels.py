"""The ways to compute a rank's experts that the feature matrix tries. Each takes a layer's flat arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from itfs.abi import Mainloop
from itfs.ops import checks
from itfs.ops.gemm.call import fp8_grouped_gemm
from itfs.ops.moe.launch import run_moe
from itfs.ops.weights import quantize
from itfs.runtime import calls

Kernel = Callable[..., Tensor]


def kernels_for(device_type: str) -> dict[str, Kernel]:
    if device_type == "cpu":
        return {"cpu": run_moe, "masked_gemm": masked_gemm}
    loops = (loop for loop in Mainloop if loop != Mainloop.AUTO)
    forced: dict[str, Kernel] = {loop.name.lower(): functools.partial(with_mainloop, loop) for loop in loops}
    return forced | {"masked_gemm": masked_gemm}


def with_mainloop(mainloop: Mainloop, **arguments: Any) -> Tensor:
    with calls.forced(mainloop):
        return run_moe(**arguments)


def masked_gemm(**arguments: Any) -> Tensor:
    """A SwiGLU layer as two masked grouped GEMMs, the way that a decode server builds it."""
    x, ids, w1, w2 = (arguments[name] for name in ("hidden_states", "topk_ids", "w1", "w2"))
    if w1.dtype not in checks.FP8S or arguments.get("w1_hints"):
        raise ValueError("the grouped GEMMs take only fp8 weights in 128 x 128 blocks.")
    dtype = w1.dtype
    x, x_scale = quantize(x, dtype, (1, 128)) if x.dtype in checks.HALVES else (x, arguments["a8_scale"])
    x_scale = x_scale.expand(-1, checks.ceil_div(x.shape[1], 128))  # if it has one scale a token

    chosen = ids == torch.arange(len(w1), device=ids.device)[:, None, None]  # [experts, tokens, topk]
    live = chosen.any(2)
    order = live.byte().argsort(dim=1, descending=True, stable=True)  # each expert's own tokens first
    masked_m = live.sum(1, dtype=torch.int32)

    def gemm(lhs: tuple[Tensor, Tensor], w: Tensor, scale: Tensor) -> Tensor:
        out = torch.zeros(*order.shape, w.shape[1], dtype=torch.bfloat16, device=w.device)
        return fp8_grouped_gemm(lhs, (w, scale), out, masked_m=masked_m)

    rows = x.view(torch.uint8)[order].view(x.dtype)
    gate, up = gemm((rows, x_scale[order]), w1, arguments["fc1_scale"]).float().chunk(2, dim=-1)
    y = gemm(quantize(torch.nn.functional.silu(gate) * up, dtype, (1, 128)), w2, arguments["fc2_scale"])
    weight = torch.where(chosen, arguments["topk_weight"], 0).sum(2).gather(1, order)
    total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    total.index_add_(0, order.flatten(), (y.float() * weight[..., None]).flatten(0, 1))
    return arguments["output"].copy_(total)
