"""The router's linear layer, for few tokens. cuBLAS gives so small a matrix to a few of the processors.

The kernel is in Triton, which vLLM has anyway: it is a part of the engine's step, and not of the library.
"""

from typing import Any

import torch
from torch import Tensor

from itfs.integrations.serving import NAME
from itfs.integrations.vllm import internals
from itfs.integrations.vllm.internals import tl, triton

# Each token reads the weights again, and a block holds a whole row. Beyond these, cuBLAS is left the work.
_MOST_PRODUCTS, _MOST_COLUMNS = 2**21, 4096


def install() -> None:
    internals.register_operator("itfs_logits", _logits, fake_impl=_empty)
    internals.GateLinear.__init__ = _start_gate


def _start_gate(gate: Any, *args: Any, **kwargs: Any) -> None:
    internals.start_gate(gate, *args, **kwargs)
    if internals.current_backend() == NAME and internals.is_hopper():
        internals.replace_plain_gemm(gate, _gemm)


def _gemm(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """An operator, because a compiled graph serves every number of tokens."""
    return torch.ops.vllm.itfs_logits(x, weight, bias)


def _empty(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], len(weight)))


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    experts, columns = weight.shape
    plain = (
        x.shape[1:] == (columns,) and x.dtype == weight.dtype and x.is_contiguous() and weight.is_contiguous()
    )
    if not (plain and 0 < x.numel() * experts <= _MOST_PRODUCTS and columns <= _MOST_COLUMNS):
        return torch.nn.functional.linear(x, weight, bias)
    logits = _empty(x, weight, bias)
    _one_logit[experts, len(x)](
        x, weight, bias, logits, columns, triton.next_power_of_2(columns), num_warps=8
    )
    return logits


@triton.jit
def _one_logit(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, logits: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    expert, token, k = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    row = tl.load(weight + expert * K + k, k < K, 0).to(tl.float32)
    logit = tl.sum(row * tl.load(x + token * K + k, k < K, 0).to(tl.float32))
    if bias is not None:
        logit += tl.load(bias + expert).to(tl.float32)
    tl.store(logits + token * tl.num_programs(0) + expert, logit)
