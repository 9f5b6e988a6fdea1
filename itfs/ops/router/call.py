"""The router alone, as one library call."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from itfs.ops.router.checks import Rule, router_problem
from itfs.runtime import calls, tracing
from itfs.runtime.call_cache import CallCache
from itfs.runtime.memory import address
from itfs.runtime.problem import DEFAULT
from itfs.runtime.shortcuts import allocator


class _Prepared(NamedTuple):
    call: calls.Call
    new_weights: Callable[[], Tensor]
    new_ids: Callable[[], Tensor]


_cache: CallCache[_Prepared] = CallCache()


def route(rule: Rule, logits: Tensor, bias: Tensor | None, padding: Tensor | None) -> tuple[Tensor, Tensor]:
    """topk_weight and topk_ids, from logits [tokens, experts]."""
    inputs = (logits, logits, bias, padding)  # the cache wants two that are never absent
    compiling = is_dynamo_compiling()
    key, prepared = (None, None) if compiling else _cache.find(inputs, rule)
    traced = compiling or (prepared is None and tracing.needs_operator(*inputs))
    if traced or (is_grad_enabled() and calls.need_grad(logits)):
        from itfs.ops import torch_ops  # registers operators, so only when they are needed

        return torch_ops.router(traced, rule, logits, bias, padding)
    call, new_weights, new_ids = prepared or _cache.add(key, inputs, _prepare(rule, logits, bias, padding))
    given = (
        address("logits", logits),
        0 if bias is None else address("selection_bias", bias),
        0 if padding is None else address("padding", padding),
    )
    weights, ids = new_weights(), new_ids()
    call.launch(call.pack(call.stream(), *given, weights.data_ptr(), ids.data_ptr()))
    return weights, ids


def _prepare(rule: Rule, logits: Tensor, bias: Tensor | None, padding: Tensor | None) -> _Prepared:
    problem = router_problem(rule, logits, bias, padding)
    shape = len(logits), rule.topk
    allocators = (allocator(shape, dtype, problem.device) for dtype in (torch.float32, torch.int32))
    return _Prepared(calls.prepare(problem, DEFAULT), *allocators)
