"""A layer's contract: turns its arguments into a Problem, or raises an error that names one."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from itfs.abi import Dtype
from itfs.formats import Format
from itfs.limits import MAX_EXPERTS, MAX_GLOBAL_EXPERTS, MAX_TOKENS
from itfs.ops import checks, routing
from itfs.ops.checks import ceil_div
from itfs.ops.moe.arguments import OPTIONS, Arguments, flattened, stack_of
from itfs.ops.moe.gate import activation_code, gate_numbers, gate_of
from itfs.ops.router.checks import router_sizes
from itfs.ops.storage import Storage, format_of, row_bytes
from itfs.runtime.memo import call_cache
from itfs.runtime.problem import Problem

Sizes = dict[str, Any]  # fields of the C ABI

REQUIRED = ("hidden_states", "w1", "w2", "topk_weight", "topk_ids")
_BYTE_SCRATCH = (*checks.BYTES, torch.uint8)
_warned: dict[Storage, bool] = call_cache()


def moe_problem(arguments: Arguments) -> Problem:
    """The routed experts' call, from run_moe's arguments by name. block.py adds a shared expert."""
    flat = flattened(arguments)
    if flat.get("counts") is not None:
        return _problem(flat, (), _batch_sizes)
    return _problem(flat, ["logits"] if flat.get("router") else REQUIRED[3:], _routing_sizes)


def one_expert_problem(flat: dict[str, Any]) -> Problem:
    """A call with no routing: every token goes to the one expert."""
    for name in ("w1", "w2"):
        if flat[name].ndim < 3 or len(flat[name]) != 1:
            raise ValueError(f"{name} must be one expert, [1, rows, columns], got {list(flat[name].shape)}.")
    return _problem(flat, (), lambda arguments, experts: {"tokens": len(flat["hidden_states"]), "topk": 1})


def _problem(
    arguments: dict[str, Any], routed_by: Sequence[str], routing_sizes: Callable[[Arguments, int], Sizes]
) -> Problem:
    batched, required = arguments.get("counts") is not None, (*REQUIRED[:3], *routed_by)
    tensors = dict.fromkeys(required) | {k: v for k, v in arguments.items() if k not in OPTIONS}
    device = checks.same_device(tensors, required)
    x = arguments["hidden_states"]
    checks.rank("hidden_states", x, *["experts"] * batched, "tokens", "hidden")
    w1, w2 = _matching_stacks(arguments)
    sizes = _weight_sizes(arguments, w1, w2)
    sizes |= routing_sizes(arguments, w1.shape[0])
    sizes |= _input_sizes(w1.format, arguments)
    sizes |= output_sizes(arguments)
    sizes |= _smooth_and_bias_sizes(arguments, w1, w2)
    sizes |= _gate_sizes(arguments, sizes["gated"])
    sizes["a16"] = keeps_16_bits(w1.format, arguments.get("a16"))
    sizes["batch_invariant"] = checks.flag("batch_invariant", arguments.get("batch_invariant", False))
    _check_fixed_scale(w1.format, arguments)
    if sizes["gated"] and not arguments.get("w1_hints"):
        _warn_of_split_blocks(w1)
    if x.dtype in checks.HALVES:
        arguments["a8_scale"] = None  # only scratch, which the kernels don't need
    return Problem("moe", w1.format.name, device, arguments, sizes)


def keeps_16_bits(row: Format, a16: object) -> int:
    """Formats that have no 8-bit activations always do, and MXFP4 does unless a16 is False."""
    asked = a16 is not None and checks.flag("a16", a16)
    if row.fp8_on_request:
        return int(asked or a16 is None)
    return int(asked or (row.has_scales and not row.narrow_input))


def output_dtype(hidden_states: Tensor, output: Tensor | None = None) -> torch.dtype:
    if hidden_states.dtype in checks.HALVES:
        return hidden_states.dtype
    return torch.bfloat16 if output is None else output.dtype


def output_sizes(arguments: Arguments) -> Sizes:
    x, output = arguments["hidden_states"], arguments.get("output")
    if output is None:
        code = Dtype.FP16 if output_dtype(x) == torch.float16 else Dtype.BF16
        strides = [x.shape[-2] * x.shape[-1], x.shape[-1]][3 - x.ndim :]
        return {"output_dtype": code, **_strides("output", strides)}
    checks.dtype("output", output, [x.dtype] if x.dtype in checks.HALVES else checks.HALVES)
    checks.shape("output", output, list(x.shape), why=" as hidden_states is")
    strides = checks.output_strides("output", output)
    return {"output_dtype": checks.dtype_code(output), **_strides("output", strides)}


def _strides(name: str, strides: list[int]) -> Sizes:
    """The distance between rows, and in the batched form between experts."""
    return dict(zip((f"{name}_stride", f"{name}_expert_stride"), reversed(strides), strict=False))


def _matching_stacks(arguments: Arguments) -> tuple[Storage, Storage]:
    """Transposed weights are told so first, since their scales then look wrong too."""
    hidden = arguments["hidden_states"].shape[-1]
    rows = []
    for name in ("w1", "w2"):
        hints = arguments.get(f"{name}_hints")
        rows.append(format_of(name, arguments[name], hints and hints.format))
    if rows[1] != rows[0]:
        raise TypeError(f"w2 must be {rows[0].name} as w1 is, got {rows[1].name}.")
    values1, values2, packing = arguments["w1"], arguments["w2"], checks.weights_per_element(rows[0])
    if values1.ndim >= 3 and values1.shape[2:].numel() * packing != hidden:
        raise ValueError(
            f"w1 must be [experts, 2 * inter or inter, {hidden / packing:g}] to match hidden_states, "
            f"got {list(values1.shape)}. If hidden is its middle axis, pass w1.mT.contiguous()."
        )
    if min(values1.ndim, values2.ndim) >= 3 and values2.shape[:2] != (len(values1), hidden):
        raise ValueError(
            f"w2 must be [{len(values1)}, {hidden}, inter] to match w1 and hidden_states, got "
            f"{list(values2.shape)}. If hidden is its last axis, pass w2.mT.contiguous()."
        )
    return stack_of(arguments, 1)[0], stack_of(arguments, 2)[0]


def _weight_sizes(arguments: Arguments, w1: Storage, w2: Storage) -> Sizes:
    (experts, rows, hidden), inter = w1.shape, w2.shape[2]
    checks.size("The number of experts (first axis of w1)", experts, 1, MAX_EXPERTS)
    if rows not in (inter, 2 * inter):
        raise ValueError(
            f"w1 must have {2 * inter} rows (gated) or {inter} (ungated) to match w2, "
            f"got {list(arguments['w1'].shape)}."
        )
    sizes = {"experts": experts, "hidden": hidden, "inter": inter, "gated": int(rows != inter)}
    for layer, stack, has_halves in ((1, w1, rows != inter), (2, w2, False)):
        for used, name, what in (
            (stack.interleaved, f"w{layer}", "interleaved rows"),
            (stack.split_scales, f"fc{layer}_scale", "scales (split_scales)"),
            (stack.split_global_scale, f"w{layer}", "a global_scale"),
        ):
            if used and not has_halves:
                raise ValueError(f"{name} has {what} for a gate and an up, but w{layer} is one projection.")
        strides = row_bytes(f"w{layer}", arguments[f"w{layer}"])
        sizes[f"w{layer}_row_bytes"], sizes[f"w{layer}_expert_bytes"] = strides
        sizes[f"fc{layer}_block_rows"], sizes[f"fc{layer}_block_columns"] = stack.block
        sizes[f"fc{layer}_scale_dtype"] = stack.scale_dtype
    return sizes | {name: getattr(w1, name) for name in ("interleaved", "split_scales", "split_global_scale")}


def _warn_of_split_blocks(w1: Storage) -> None:
    (height, _), inter = w1.block, w1.shape[1] // 2
    if height > 1 and inter % height > height // 2 and w1 not in _warned:
        warnings.warn(
            f"fc1_scale is read as blocks of {height} rows over all of w1, so one block spans the end of "
            f"the gate's {inter} rows and the start of up's. Scales of a gate and an up that were quantised "
            "apart have the same shape and would give wrong results: for those, pass itfs.Weights(w1, "
            "fc1_scale, split_scales=True). itfs.Weights(w1, fc1_scale) keeps this reading, with no warning.",
            stacklevel=1,
        )
        _warned[w1] = True


def _routing_sizes(arguments: Arguments, experts: int) -> Sizes:
    mask, places = arguments.get("expert_mask"), arguments.get("expert_map")
    sizes: Sizes = {**routing.mask_sizes(mask)}
    if mask is not None:
        checks.size("The length of expert_mask", mask.shape[0], experts, MAX_GLOBAL_EXPERTS)
        sizes["global_experts"] = mask.shape[0]
    if places is not None:
        if mask is not None:
            raise ValueError("expert_map must be None when there is an expert_mask: give one of them.")
        checks.dtype("expert_map", places, checks.INDICES)
        checks.rank("expert_map", places, "global experts")
        checks.dense("expert_map", places)
        checks.size("The length of expert_map", len(places), 1, MAX_GLOBAL_EXPERTS)
        sizes |= {"global_experts": len(places), "expert_map_dtype": checks.dtype_code(places)}
    sizes |= _choice_sizes(arguments, sizes.get("global_experts", experts))
    if (scale := checks.positive("routed_scale", arguments.get("routed_scale", 1))) != 1:
        sizes["routed_scale"] = scale
    sizes["weight_on_input"] = checks.flag("weight_on_input", arguments.get("weight_on_input", False))
    return sizes


def _choice_sizes(arguments: Arguments, ids: int) -> Sizes:
    """Of the logits, or of the routing that the caller has made."""
    tokens = arguments["hidden_states"].shape[0]
    if rule := arguments.get("router"):
        why = ", a row for each token and a column for each global expert"
        checks.shape("logits", arguments["logits"], [tokens, ids], why=why)
        return router_sizes(rule, arguments)
    if arguments.get("padding") is not None:
        raise ValueError("padding must be None without logits. Give such a token the ids -1.")
    sizes = routing.routing_sizes(topk_ids := arguments["topk_ids"], arguments["topk_weight"])
    checks.shape("topk_ids", topk_ids, [tokens, topk_ids.shape[1]], why=" to match hidden_states")
    return sizes


def _batch_sizes(arguments: Arguments, experts: int) -> Sizes:
    x, counts, expected = arguments["hidden_states"], arguments["counts"], arguments.get("expected_rows", 0)
    checks.shape("hidden_states", x, [experts, *x.shape[1:]], why=", with rows for each expert of w1")
    checks.size("The rows of each expert in hidden_states", x.shape[1], 0, MAX_TOKENS // experts)
    checks.dtype("counts", counts, [torch.int32])
    checks.shape("counts", counts, [experts])
    checks.dense("counts", counts)
    checks.size("expected_rows", expected, 0, MAX_TOKENS)
    return {"tokens": x.shape[1], "topk": 1, "expected_rows": min(expected, x.shape[1])}


def _input_sizes(row: Format, arguments: Arguments) -> Sizes:
    x, a8, scale = arguments["hidden_states"], arguments.get("a8"), arguments.get("a8_scale")
    if not row.has_scales:
        checks.dtype("hidden_states", x, [arguments["w1"].dtype], " as w1 is")
    checks.dtype("hidden_states", x, (*checks.HALVES, *checks.BYTES))
    *leading, hidden = x.shape
    sizes = _strides("hidden_states", checks.row_strides("hidden_states", x))
    sizes["hidden_states_dtype"] = checks.dtype_code(x)
    if x.dtype in checks.HALVES:
        _check_scratch("a8", a8, _BYTE_SCRATCH, x.numel())
        _check_scratch("a8_scale", scale, (torch.float32,), leading[0])
        return sizes
    if a8 is not None:
        raise ValueError("a8 must be None when hidden_states is already 8-bit: it is only scratch.")
    if scale is None:
        raise ValueError("a8_scale must hold the scales of 8-bit hidden_states, got None.")
    checks.dtype("a8_scale", scale, [torch.float32])
    checks.shape("a8_scale", scale, [*leading, 1], [*leading, ceil_div(hidden, 128)])
    sizes["a8_scale_block_stride"] = scale.stride(-1) if scale.shape[-1] > 1 else 0
    return sizes | _strides("a8_scale", list(scale.stride()[:-1]))


def _check_scratch(name: str, scratch: Tensor | None, dtypes: tuple[torch.dtype, ...], count: int) -> None:
    if scratch is not None:
        checks.dtype(name, scratch, dtypes)
        checks.at_least(name, scratch, count)


def _smooth_and_bias_sizes(arguments: Arguments, w1: Storage, w2: Storage) -> Sizes:
    (experts, rows, hidden), inter = w1.shape, w2.shape[2]
    bias_dtypes = (torch.float32, output_dtype(arguments["hidden_states"], arguments.get("output")))
    sizes: Sizes = {}
    for name, dtypes, shapes in (
        ("fc1_smooth_scale", checks.FLOATS, ([experts, 1, hidden], [experts, hidden])),
        ("fc2_smooth_scale", checks.FLOATS, ([experts, 1, inter], [experts, inter])),
        ("w1_bias", bias_dtypes, ([experts, rows],)),
        ("w2_bias", bias_dtypes, ([experts, hidden],)),
    ):
        if (tensor := arguments.get(name)) is not None:
            checks.dtype(name, tensor, dtypes)
            checks.shape(name, tensor, *shapes)
            checks.dense(name, tensor)
            sizes[f"{name}_dtype"] = checks.dtype_code(tensor)
    return sizes


def _gate_sizes(arguments: Arguments, gated: int) -> Sizes:
    gate = gate_of(arguments.get("activation", "silu"))
    numbers = gate_numbers(gate)
    if any(numbers.values()) and not gated:
        raise ValueError(f"activation must be a plain one when w1 has no gate, got {gate}.")
    return numbers | {"activation": activation_code(gate.activation)}


def _check_fixed_scale(row: Format, arguments: Arguments) -> None:
    name = "per_tensor_quant_scale"
    if (scale := arguments.get(name)) is None:
        return
    for conflict, cause in (
        (arguments.get("a16"), "a16=True"),
        (not row.narrow_input, f"{row.name if row.has_scales else '16-bit'} weights"),
        (arguments["hidden_states"].dtype in checks.BYTES, "hidden_states that is already 8-bit"),
    ):
        if conflict:
            raise ValueError(f"{name} quantises the input, so it must be None with {cause}.")
    checks.dtype(name, scale, [torch.float32])
    checks.shape(name, scale, [1], [])
