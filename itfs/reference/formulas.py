"""The operations' formulas in float64 torch, on any device, and the errors allowed against them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from itfs.abi import Activation
from itfs.ops import checks, packing, weights
from itfs.ops.moe.arguments import flattened, shared_layer, stack_of
from itfs.ops.moe.checks import output_dtype
from itfs.ops.moe.gate import Gate, activation_code, gate_of
from itfs.ops.router.checks import Rule
from itfs.ops.router.module import Router

# The worst row's relative error on Gaussian data, at models' sizes, by the type of the activations.
BOUND_16_BIT, BOUND_INT8, BOUND_FP8 = 0.01, 0.05, 0.08
BOUND_GEMM = 0.01

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.RELU2: lambda u: u.relu().square(),
}
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda z: functional.softplus(z).sqrt(),
}
_ROWS_AT_ONCE = 4096

Case = Mapping[str, Any]


def row_errors(got: Tensor, want: Tensor) -> Tensor:
    """Each row's relative L2 error. It is infinite for a NaN, or where a row of zeros is missed."""
    distance = (got.double() - want).norm(dim=-1)
    errors = torch.where(distance == 0, 0.0, distance / want.double().norm(dim=-1))
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def worst_row_error(got: Tensor, want: Tensor) -> float:
    return row_errors(got, want).max().item() if want.numel() else 0.0


@torch.no_grad()
def moe(*, rounded: bool = False, **case: Any) -> Tensor:
    """run_moe of the same keyword arguments, holding one expert's weights in float64 at a time.

    With `rounded`, activations are rounded as a many-row kernel does it: to 8 bits by blocks of 128
    where the mode allows that, else to 16 bits; and each slot's result to 16 bits. Rows that the
    batched form leaves untouched are zero.
    """
    case = flattened(case)
    x = case["hidden_states"]
    out = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    if (counts := case.get("counts")) is not None:
        for expert, count in enumerate(counts.clamp(min=0).tolist()):
            rows = expert, slice(count)
            out[rows] = _expert(case, expert, _matrices(case, expert), _input_rows(case, rows), rounded)
        return out
    if rule := case.get("router"):
        case["topk_weight"], case["topk_ids"] = _route(rule, case["logits"], case.get("selection_bias"))
        if (padding := case.get("padding")) is not None:
            case["topk_ids"][padding.flatten()] = -1
    local_ids = _local_ids(case)
    for expert in local_ids[local_ids >= 0].unique().tolist():
        matrices = _matrices(case, expert)
        for pairs in (local_ids == expert).nonzero().split(_ROWS_AT_ONCE):
            tokens, slots = pairs.unbind(1)
            weight = case["topk_weight"][tokens, slots].double()[:, None]
            before, after = (weight, 1) if case.get("weight_on_input") else (1, weight)
            y = _expert(case, expert, matrices, before * _input_rows(case, tokens), rounded)
            out.index_add_(0, tokens, after * y)
    out *= case.get("routed_scale", 1)
    if case.get("shared_w1") is not None:
        ids = torch.zeros(len(x), 1, dtype=torch.int32, device=x.device)
        weight = ids + 1 if case.get("shared_weight") is None else case["shared_weight"].reshape(-1, 1)
        out += moe(**shared_layer(case), topk_ids=ids, topk_weight=weight, rounded=rounded)
    return out


@torch.no_grad()
def route(router: Router, logits: Tensor) -> tuple[Tensor, Tensor]:
    """`router(logits)`, for logits [tokens, experts]."""
    return _route(router._rule, logits, router.selection_bias)


def gated(gate: Gate, g: Tensor, u: Tensor) -> Tensor:
    """h from the outputs of the gate and up projections."""
    gate_cap, up_cap = gate.soft_caps or (None, None)
    limit = gate.limit or torch.inf
    g = g if gate.limit_after else g.clamp(max=limit)
    if gate_cap or gate.alpha != 1:
        opened = _capped(g, gate_cap) * (gate.alpha * g).sigmoid()
    else:
        opened = ACTIVATIONS[activation_code(gate.activation)](g)
    opened = opened.clamp(max=limit) if gate.limit_after else opened
    return opened * (_capped(u.clamp(-limit, limit), up_cap) + gate.up_offset)


def moe_bound(case: Case, want: Tensor | None = None) -> float:
    """The worst row error that `case` may have.

    Given `want`, its reference, this allows for sizes so small that rounding alone passes the bound.
    """
    flat = flattened(case)
    layers = [flat] if flat.get("shared_w1") is None else [flat, shared_layer(flat)]
    bounds = {None: BOUND_16_BIT, torch.int8: BOUND_INT8}
    bound = max(bounds.get(_activation_dtype(layer), BOUND_FP8) for layer in layers)
    return bound if want is None else max(bound, 1.25 * worst_row_error(moe(**case, rounded=True), want))


@torch.no_grad()
def gemm(
    lhs: tuple[Tensor, Tensor],
    rhs: tuple[Tensor, Tensor],
    *,
    m_indices: Tensor | None = None,
    masked_m: Tensor | None = None,
    offsets: Tensor | None = None,
    **ignored: Any,
) -> Tensor:
    """fp8_gemm or fp8_grouped_gemm of the same arguments. Rows that they leave untouched are zero."""
    a = _scaled(*lhs, block=(1, 128))
    if rhs[0].ndim == 2:
        return a @ _scaled(*rhs).T
    out = a.new_zeros(*a.shape[:-1], rhs[0].shape[1])
    for group, (b, b_scale) in enumerate(zip(*rhs, strict=True)):
        rows: Any
        if m_indices is not None:
            rows = m_indices == group
        elif offsets is not None:
            rows = slice(*offsets[group : group + 2].tolist())
        else:
            rows = (group, slice(None if masked_m is None else max(0, int(masked_m[group]))))
        out[rows] = a[rows] @ _scaled(b, b_scale).T
    return out


@torch.no_grad()
def mm(a: Tensor, b: Tensor, alpha: Tensor | float | None = None, **ignored: Any) -> Tensor:
    """mm_fp8 of the same arguments."""
    b = b.double()
    if b.ndim == 3:
        row = torch.arange(b.shape[1], device=b.device)
        b = b[:, 32 * (row // 32) + 8 * (row % 4) + row % 32 // 4].transpose(0, 1).flatten(1)
    return a.double() @ b.T * (1.0 if alpha is None else alpha)


def _route(rule: Rule, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    z = logits.double()
    scores = _SCORES[rule.scores](z)
    biased = scores if bias is None else scores + bias.double()
    keys = z if bias is None else biased
    by_group = (keys if rule.group_top == 1 else biased).unflatten(1, (rule.groups, -1))
    best_groups = _best(by_group.topk(rule.group_top).values.sum(2), rule.top_groups).sort().values
    members = torch.arange(z.shape[1], device=z.device).view(rule.groups, -1)[best_groups].flatten(1)
    ids = members.gather(1, _best(keys.gather(1, members), rule.topk))
    weights = scores.gather(1, ids)
    if rule.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    has_nan = biased.isnan().any(1, keepdim=True)
    ids = torch.where(has_nan, torch.arange(rule.topk, device=z.device), ids)
    return torch.where(has_nan, torch.nan, weights * rule.scale), ids.int()


def _best(keys: Tensor, count: int) -> Tensor:
    """The places of each row's largest keys. Of equal ones, the lower comes first."""
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count]


def _expert(case: Case, expert: int, matrices: list[Tensor], x: Tensor, rounded: bool) -> Tensor:
    def optional(name: str, absent: float) -> Tensor | float:
        return absent if case.get(name) is None else case[name][expert].double().flatten()

    w1, w2 = matrices
    x = x * optional("fc1_smooth_scale", 1)
    if (fixed := case.get("per_tensor_quant_scale")) is not None:
        x = weights.round_to(x.float() / fixed, _eight_bit_dtype(case)).double() * fixed.double()
    elif rounded:
        x = _rounded(case, x)
    u = x @ w1.T + optional("w1_bias", 0)
    gate, inter = gate_of(case.get("activation", "silu")), w2.shape[1]
    if len(w1) == inter:
        h = ACTIVATIONS[activation_code(gate.activation)](u)
    elif stack_of(case, 1)[0].interleaved:
        h = gated(gate, u[:, 0::2], u[:, 1::2])
    else:
        h = gated(gate, u[:, :inter], u[:, inter:])
    h = h * optional("fc2_smooth_scale", 1)
    y = (_rounded(case, h) if rounded else h) @ w2.T + optional("w2_bias", 0)
    return _rounded_to_16_bits(case, y) if rounded else y


def _input_rows(case: Case, tokens: Any) -> Tensor:
    x = case["hidden_states"]
    if x.dtype in checks.HALVES:
        return x[tokens].double()
    return _scaled(x.view(torch.int8)[tokens].view(x.dtype), case["a8_scale"][tokens], block=(1, 128))


def _local_ids(case: Case) -> Tensor:
    """Each slot's place in the weights, or -1."""
    ids, experts = case["topk_ids"].long(), len(case["w1"])
    places = torch.arange(experts, device=ids.device)
    if (mask := case.get("expert_mask")) is not None:
        places = torch.where(mask == 1, (mask == 1).cumsum(0) - 1, -1)
    elif case.get("expert_map") is not None:
        places = case["expert_map"].long()
    local = places[ids.clamp(0, len(places) - 1)]
    return torch.where((ids >= 0) & (ids < len(places)) & (local < experts), local, -1)


def _matrices(case: Case, expert: int) -> list[Tensor]:
    return [packing.decoded(*stack_of(case, layer), expert, torch.float64) for layer in (1, 2)]


def _capped(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else cap * (values / cap).tanh()


def _scaled(values: Tensor, scale: Tensor, block: tuple[int, int] = (128, 128)) -> Tensor:
    return values.double() * weights.spread(scale.double(), block, *values.shape[-2:])


def _eight_bit_dtype(case: Case) -> torch.dtype:
    return checks.torch_dtype(stack_of(case, 1)[0].format.narrow_input)


def _activation_dtype(case: Case) -> torch.dtype | None:
    """The 8-bit type that a kernel may give the activations, if there is one."""
    row = stack_of(case, 1)[0].format
    if row.fp8_on_request:
        return None if case.get("a16") in (None, True) else torch.float8_e4m3fn
    return None if case.get("a16") or not row.narrow_input else _eight_bit_dtype(case)


def _rounded(case: Case, values: Tensor) -> Tensor:
    if (dtype := _activation_dtype(case)) is None:
        return _rounded_to_16_bits(case, values)
    return _scaled(*weights.quantize(values, dtype, (1, 128)), block=(1, 128))


def _rounded_to_16_bits(case: Case, values: Tensor) -> Tensor:
    dtype = output_dtype(case["hidden_states"], case.get("output"))
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).double()
