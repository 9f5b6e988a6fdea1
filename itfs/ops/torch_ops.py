"""The operations as torch operators, for calls that a tracer or autograd has to see.

An operation imports this module only for such a call, so plain eager calls never pay for the
dispatcher. Each operator but the router writes into an output that its wrapper allocates: that gives the
shapes to the tracer, and leaves every check to the operation itself, at run time. A wrapper that is not
`traced` only joins its result to autograd's graph.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from itfs.ops.autograd import forbid_backward
from itfs.ops.gemm import call as gemm
from itfs.ops.moe.checks import output_dtype
from itfs.ops.moe.gate import Gate
from itfs.ops.moe.launch import run_moe
from itfs.ops.router.call import route
from itfs.ops.router.checks import Rule
from itfs.ops.sorting import call as sorting
from itfs.ops.storage import Hints

_library = torch.library.Library("itfs", "FRAGMENT")


def _names(schema: str) -> list[str]:
    return [parameter.split()[-1].partition("=")[0] for parameter in schema.split(",")]


def _operator(name: str, schema: str, function: Callable[..., object]) -> None:
    names = _names(schema)

    @torch.no_grad()
    def run(*values: Any) -> None:
        function(**dict(zip(names, values, strict=False)))  # torch leaves out trailing defaults

    _library.define(f"{name}({schema}) -> ()")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"itfs::{name}", lambda *values: None, lib=_library)


# New arguments go at the end, with defaults, so that exported programs stay valid.
_MOE_SCHEMA = """Tensor hidden_states, Tensor w1, Tensor w2, Tensor? topk_weight, Tensor? topk_ids,
    Tensor? fc1_scale, Tensor? fc2_scale, Tensor? fc1_smooth_scale, Tensor? fc2_smooth_scale, bool? a16,
    Tensor? per_tensor_quant_scale, Tensor? expert_mask, str activation, Tensor(a!) output,
    Tensor(b!)? sorted_token_ids, Tensor(c!)? sorted_weights, Tensor(d!)? sorted_expert_ids,
    Tensor(e!)? num_valid_ids, Tensor? a8, Tensor? a8_scale, Tensor(f!)? workspace, int[]? block_shape,
    Tensor? w1_bias, Tensor? w2_bias, bool batch_invariant, float[]? gate=None, str? w1_format=None,
    int[]? w1_hints=None, str? w2_format=None, int[]? w2_hints=None, Tensor? fc1_zero_point=None,
    Tensor? fc2_zero_point=None, Tensor? fc1_global_scale=None, Tensor? fc2_global_scale=None,
    Tensor? expert_map=None, float? routed_scale=None, bool? weight_on_input=None, Tensor? counts=None,
    SymInt? expected_rows=None, Tensor? logits=None, Tensor? selection_bias=None, str? scores=None,
    int[]? router=None, float? router_scale=None, Tensor? shared_w1=None, Tensor? shared_w2=None,
    Tensor? shared_fc1_scale=None, Tensor? shared_fc2_scale=None, Tensor? shared_fc1_zero_point=None,
    Tensor? shared_fc2_zero_point=None, Tensor? shared_fc1_global_scale=None,
    Tensor? shared_fc2_global_scale=None, str? shared_w1_format=None, int[]? shared_w1_hints=None,
    str? shared_w2_format=None, int[]? shared_w2_hints=None, Tensor? shared_weight=None,
    Tensor? padding=None"""
_MOE_NAMES = _names(_MOE_SCHEMA)
_STACKS = ("w1", "w2", "shared_w1", "shared_w2")


def _as_numbers(arguments: dict[str, Any]) -> dict[str, Any]:
    """An operator takes no objects of ours, so a gate, a rule and hints go as names and numbers."""
    plain = {name: arguments.get(name) for name in _MOE_NAMES}
    plain["batch_invariant"] = arguments.get("batch_invariant", False)
    gate = arguments.get("activation", "silu")
    if isinstance(gate, Gate):
        caps = [cap or 0.0 for cap in gate.soft_caps or (None, None)]
        plain["gate"] = [gate.limit or 0.0, float(gate.limit_after), gate.alpha, gate.up_offset, *caps]
        gate = gate.activation
    plain["activation"] = getattr(gate, "name", gate)
    if (rule := arguments.get("router")) is not None:
        plain["scores"], plain["router"], plain["router_scale"] = _rule_as_numbers(rule)
    for name in _STACKS:
        if (hints := arguments.get(f"{name}_hints")) is not None:
            flags = int(hints.interleaved), int(hints.split_scales)
            plain[f"{name}_format"], plain[f"{name}_hints"] = (
                hints.format,
                [*flags, *(hints.block_shape or ())],
            )
    return plain


def _from_numbers(**plain: Any) -> None:
    if (numbers := plain.pop("gate", None)) is not None:
        plain["activation"] = _gate(plain["activation"], *numbers)
    scores, scale = plain.pop("scores", None), plain.pop("router_scale", None)
    if scores is not None:
        plain["router"] = _rule(scores, plain["router"], scale)
    for name in _STACKS:
        format, hints = plain.pop(f"{name}_format", None), plain.get(f"{name}_hints")
        if hints is not None:
            plain[f"{name}_hints"] = Hints(format, tuple(hints[2:]) or None, bool(hints[0]), bool(hints[1]))
    run_moe(**plain)


@functools.lru_cache(256)
def _gate(name: str, limit: float, after: float, alpha: float, offset: float, *caps: float) -> Gate:
    soft_caps = caps[0] or None, caps[1] or None
    return Gate(
        name, limit=limit or None, limit_after=bool(after), alpha=alpha, up_offset=offset, soft_caps=soft_caps
    )


def _rule_as_numbers(rule: Rule) -> tuple[str, list[int], float]:
    return (
        rule.scores,
        [rule.topk, rule.groups, rule.top_groups, rule.group_top, int(rule.normalize)],
        rule.scale,
    )


def _rule(scores: str, numbers: list[int], scale: float) -> Rule:
    topk, groups, top_groups, group_top, normalize = numbers
    return Rule(topk, scores, groups, top_groups, group_top, bool(normalize), scale)


@torch.no_grad()
def _route(logits: Tensor, bias: Tensor | None, padding: Tensor | None, *rule: Any) -> tuple[Tensor, Tensor]:
    return route(_rule(*rule), logits, bias, padding)


def _route_fake(
    logits: Tensor, bias: Tensor | None, padding: Tensor | None, *rule: Any
) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], _rule(*rule).topk
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


_library.define(
    "router(Tensor logits, Tensor? bias, Tensor? padding, str scores, int[] rule, float scale)"
    " -> (Tensor, Tensor)"
)
_library.impl("router", _route, "CompositeExplicitAutograd")
torch.library.register_fake("itfs::router", _route_fake, lib=_library)

_operator("asm_moe", _MOE_SCHEMA, _from_numbers)
_operator("fp8_gemm", "Tensor[] lhs, Tensor[] rhs, Tensor(a!) out", gemm.fp8_gemm)
_operator(
    "fp8_grouped_gemm",
    """Tensor[] lhs, Tensor[] rhs, Tensor(a!) out, Tensor? m_indices, Tensor? masked_m, Tensor? offsets,
    SymInt? expected_m""",
    gemm.fp8_grouped_gemm,
)
_operator(
    "mm_fp8",
    "Tensor a, Tensor b, Tensor? alpha, float? number, ScalarType out_dtype, Tensor(a!) out",
    lambda alpha, number, **rest: gemm.mm_fp8(alpha=alpha if number is None else number, **rest),
)
_operator(
    "moe_sorting",  # torch.jit.trace would drop an operator that writes only into a list
    """Tensor(a!) ids, Tensor(b!) weights, Tensor(c!) experts, Tensor(d!) counts, Tensor topk_ids,
    Tensor topk_weight, int num_experts, Tensor? expert_mask, int block_size""",
    lambda ids, weights, experts, counts, **rest: sorting.sort_into((ids, weights, experts, counts), **rest),
)


def moe(traced: bool, caller: str, arguments: dict[str, Any]) -> Tensor:
    with torch.no_grad():
        if traced:
            x, output = arguments["hidden_states"], arguments["output"]
            output = x.new_empty(x.shape, dtype=output_dtype(x)) if output is None else output
            torch.ops.itfs.asm_moe(*_as_numbers(arguments | {"output": output}).values())
        else:
            output = run_moe(**arguments)
    return forbid_backward(output, caller, *arguments.values())


def router(
    traced: bool, rule: Rule, logits: Tensor, bias: Tensor | None, padding: Tensor | None
) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        if traced:
            weights, ids = torch.ops.itfs.router(logits, bias, padding, *_rule_as_numbers(rule))
        else:
            weights, ids = route(rule, logits, bias, padding)
    return forbid_backward(weights, "Router", logits), ids


def scaled_gemm(
    traced: bool,
    operands: tuple[Tensor, ...],
    out: Tensor | None,
    selector_name: str | None,
    selector: Tensor | None,
    expected_m: int | None,
) -> Tensor:
    lhs, rhs = list(operands[:2]), list(operands[2:])
    name = "fp8_gemm"
    options: dict[str, Any] = {}
    if selector_name is not None:
        name = "fp8_grouped_gemm"
        options = {"m_indices": None, "masked_m": None, "offsets": None, "expected_m": expected_m}
        options[selector_name] = selector
    with torch.no_grad():
        if traced:
            out = _product(lhs[0], rhs[0], torch.bfloat16) if out is None else out
            getattr(torch.ops.itfs, name)(lhs, rhs, out, **options)
        else:
            out = getattr(gemm, name)(lhs, rhs, out, **options)
    return forbid_backward(out, name, *operands)


def mm_fp8(traced: bool, a: Tensor, b: Tensor, alpha: Any, out_dtype: Any, out: Tensor | None) -> Tensor:
    with torch.no_grad():
        if traced:
            out = _product(a, b, out_dtype) if out is None else out
            scale, number = (alpha, None) if isinstance(alpha, Tensor) else (None, alpha)
            torch.ops.itfs.mm_fp8(a, b, scale, number, out_dtype, out)
        else:
            out = gemm.mm_fp8(a, b, alpha, out_dtype, out)
    return forbid_backward(out, "mm_fp8", a, b, alpha)


def moe_sorting(
    given: Sequence[Tensor | None],
    topk_ids: Tensor,
    topk_weight: Tensor,
    num_experts: int,
    block_size: int,
    expert_mask: Tensor | None,
) -> tuple[Tensor, ...]:
    buffers = sorting.allocate(given, topk_ids, num_experts, block_size)
    torch.ops.itfs.moe_sorting(*buffers, topk_ids, topk_weight.detach(), num_experts, expert_mask, block_size)
    return buffers


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=dtype)
