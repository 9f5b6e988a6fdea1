"""asm_moe's contract: turns its arguments into a Problem, or raises an error that names one."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from itfs.abi import Activation, Dtype
from itfs.formats import Format, ScaleShape, format_of
from itfs.limits import BLOCK_SIZES, MAX_EXPERTS, MAX_GLOBAL_EXPERTS, MAX_SIZE
from itfs.ops import checks, routing
from itfs.ops.checks import ceil_div
from itfs.runtime.problem import Problem

OPTIONS = ("a16", "activation", "block_shape", "batch_invariant")
REQUIRED = ("hidden_states", "w1", "w2", "topk_weight", "topk_ids")
_BYTE_SCRATCH = (*checks.BYTES, torch.uint8)

Arguments = Mapping[str, Any]


def moe_problem(arguments: Arguments) -> Problem:
    """`arguments` are asm_moe's by name; optional ones may be left out."""
    tensors = dict.fromkeys(REQUIRED) | {k: v for k, v in arguments.items() if k not in OPTIONS}
    device = checks.same_device(tensors, REQUIRED)
    checks.rank("hidden_states", arguments["hidden_states"], "tokens", "hidden")
    row = format_of(arguments)
    sizes = _weight_sizes(row, arguments["hidden_states"], arguments["w1"], arguments["w2"])
    sizes |= _routing_sizes(arguments, sizes["experts"])
    sizes |= _input_sizes(row, arguments)
    sizes |= output_sizes(arguments)
    sizes |= _scale_sizes(row, arguments)
    sizes |= _smooth_and_bias_sizes(row, arguments)
    sizes["activation"] = activation_code(arguments.get("activation", "silu"))
    for name in ("a16", "batch_invariant"):
        sizes[name] = checks.flag(name, arguments.get(name, False))
    _check_fixed_scale(row, arguments)
    if arguments["hidden_states"].dtype in checks.HALVES:
        arguments = {**arguments, "a8_scale": None}  # only scratch, which the kernels don't need
    return Problem("moe", row.name, device, arguments, sizes)


def activation_code(activation: object) -> Activation:
    name = getattr(activation, "name", activation)
    accepted = checks.one_of([repr(known.name.lower()) for known in Activation])
    if not isinstance(name, str):
        raise TypeError(f"activation must be {accepted}, or an enum of such a name, got {activation!r}.")
    for known in Activation:
        if name.upper().replace("_", "") == known.name.replace("_", ""):  # enums spell it GeluTanh
            return known
    raise ValueError(f"activation must be {accepted}, got {name!r}.")


def output_dtype(hidden_states: Tensor, output: Tensor | None = None) -> torch.dtype:
    if hidden_states.dtype in checks.HALVES:
        return hidden_states.dtype
    return torch.bfloat16 if output is None else output.dtype


def output_sizes(arguments: Arguments) -> dict[str, int]:
    x, output = arguments["hidden_states"], arguments.get("output")
    if output is None:
        code = Dtype.FP16 if output_dtype(x) == torch.float16 else Dtype.BF16
        return {"output_dtype": code, "output_stride": x.shape[1]}
    checks.dtype("output", output, [x.dtype] if x.dtype in checks.HALVES else checks.HALVES)
    checks.shape("output", output, list(x.shape), why=" as hidden_states is")
    stride = checks.output_strides("output", output)[0]
    return {"output_dtype": checks.dtype_code(output), "output_stride": stride}


def columns(row: Format, weights: Tensor) -> int:
    return weights.shape[-1] * checks.weights_per_element(row)


def checked_block_shape(block_shape: Any, rows: tuple[int, ...] = BLOCK_SIZES) -> tuple[int, int]:
    pair = isinstance(block_shape, tuple | list) and len(block_shape) == 2
    pair = pair and all(isinstance(size, Real) for size in block_shape)
    if not pair or block_shape[0] not in rows or block_shape[1] not in BLOCK_SIZES:
        raise ValueError(
            f"block_shape must be (rows, columns) with rows {checks.one_of(rows)} and columns "
            f"{checks.one_of(BLOCK_SIZES)}, got {block_shape!r}."
        )
    return int(block_shape[0]), int(block_shape[1])


def scale_block(row: Format, name: str, scale: Tensor, weights: Tensor, block_shape: Any) -> tuple[int, int]:
    """How many rows and columns of `weights` share one scale; 0 is all of them."""
    experts, rows, _ = weights.shape
    block = (128, 128) if block_shape is None else checked_block_shape(block_shape)
    grid = [experts, ceil_div(rows, block[0]), ceil_div(columns(row, weights), block[1])]
    got = list(scale.shape)
    if block_shape is not None:
        flat = ([experts, grid[1] * grid[2]], [experts * grid[1] * grid[2]])
        checks.shape(name, scale, grid, *flat, why=f" for block_shape={block}")
        return block
    if ScaleShape.TENSOR in row.scale_shapes and got in ([experts], [experts, 1], [experts, 1, 1]):
        return 0, 0
    if ScaleShape.CHANNEL in row.scale_shapes and got in ([experts, rows], [experts, rows, 1]):
        return 1, 0
    if got != grid:
        raise ValueError(
            f"{name} must be [{experts}] by tensor, [{experts}, {rows}] by channel or {grid} by blocks "
            f"of 128 x 128, got {got}. For other blocks or a flattened scale, pass block_shape."
        )
    return block


def _weight_sizes(row: Format, hidden_states: Tensor, w1: Tensor, w2: Tensor) -> dict[str, int]:
    checks.dtype("w2", w2, checks.stored(row), " as w1 is")
    checks.rank("w1", w1, "experts", "2 * inter or inter", "hidden")
    checks.rank("w2", w2, "experts", "hidden", "inter")
    experts, hidden, inter = w1.shape[0], hidden_states.shape[1], columns(row, w2)
    multiple = row.size_multiple
    checks.size("The number of experts (first axis of w1)", experts, 1, MAX_EXPERTS)
    checks.size("The hidden size (last axis of hidden_states)", hidden, multiple, MAX_SIZE, multiple)
    if columns(row, w1) != hidden:
        width = hidden // checks.weights_per_element(row)
        raise ValueError(
            f"w1 must be [experts, 2 * inter or inter, {width}] to match "
            f"hidden_states, got {list(w1.shape)}. If hidden is its middle axis, pass w1.mT.contiguous()."
        )
    if w2.shape[:2] != (experts, hidden):
        raise ValueError(
            f"w2 must be [{experts}, {hidden}, inter] to match w1 and hidden_states, got {list(w2.shape)}. "
            "If hidden is its last axis, pass w2.mT.contiguous()."
        )
    checks.size("The intermediate size (last axis of w2)", inter, multiple, MAX_SIZE, multiple)
    if w1.shape[1] not in (inter, 2 * inter):
        raise ValueError(
            f"w1 must have {2 * inter} rows (gated) or {inter} (ungated) to match w2, got {list(w1.shape)}."
        )
    for name, weights in (("w1", w1), ("w2", w2)):
        checks.not_shuffled(name, weights)
        checks.dense(name, weights)
    return {"experts": experts, "hidden": hidden, "inter": inter, "gated": int(w1.shape[1] != inter)}


def _routing_sizes(arguments: Arguments, experts: int) -> dict[str, int]:
    topk_ids, mask = arguments["topk_ids"], arguments.get("expert_mask")
    sizes = routing.routing_sizes(topk_ids, arguments["topk_weight"], mask)
    tokens = arguments["hidden_states"].shape[0]
    checks.shape("topk_ids", topk_ids, [tokens, sizes["topk"]], why=" to match hidden_states")
    if mask is not None:
        checks.size("The length of expert_mask", mask.shape[0], experts, MAX_GLOBAL_EXPERTS)
        sizes["global_experts"] = mask.shape[0]
    return sizes


def _input_sizes(row: Format, arguments: Arguments) -> dict[str, int]:
    x, w1 = arguments["hidden_states"], arguments["w1"]
    a8, scale = arguments.get("a8"), arguments.get("a8_scale")
    if not row.has_scales:
        checks.dtype("hidden_states", x, [w1.dtype], " as w1 is")
    checks.dtype("hidden_states", x, (*checks.HALVES, *checks.BYTES))
    tokens, hidden = x.shape
    sizes = {
        "hidden_states_dtype": checks.dtype_code(x),
        "hidden_states_stride": checks.row_strides("hidden_states", x)[0],
    }
    if x.dtype in checks.HALVES:
        _check_scratch("a8", a8, _BYTE_SCRATCH, tokens * hidden)
        _check_scratch("a8_scale", scale, (torch.float32,), tokens)
        return sizes
    if a8 is not None:
        raise ValueError("a8 must be None when hidden_states is already 8-bit: it is only scratch.")
    if scale is None:
        raise ValueError("a8_scale must hold the scales of 8-bit hidden_states, got None.")
    checks.dtype("a8_scale", scale, [torch.float32])
    checks.shape("a8_scale", scale, [tokens, 1], [tokens, ceil_div(hidden, 128)])
    block_stride = scale.stride(1) if scale.shape[1] > 1 else 0
    return sizes | {"a8_scale_stride": scale.stride(0), "a8_scale_block_stride": block_stride}


def _check_scratch(name: str, scratch: Tensor | None, dtypes: tuple[torch.dtype, ...], count: int) -> None:
    if scratch is not None:
        checks.dtype(name, scratch, dtypes)
        checks.at_least(name, scratch, count)


def _scale_sizes(row: Format, arguments: Arguments) -> dict[str, int]:
    w1, block_shape = arguments["w1"], arguments.get("block_shape")
    if not row.has_scales:
        for name in ("fc1_scale", "fc2_scale", "block_shape"):
            if arguments.get(name) is not None:
                raise ValueError(f"{name} must be None with {w1.dtype} weights, which have no scales.")
        return {}
    sizes = {}
    for layer, weights in (("fc1", w1), ("fc2", arguments["w2"])):
        name = f"{layer}_scale"
        if (scale := arguments.get(name)) is None:
            raise ValueError(f"{name} must be given with {row.name} weights, got None.")
        checks.dtype(name, scale, [checks.torch_dtype(code) for code in row.scale_dtypes])
        block = scale_block(row, name, scale, weights, block_shape)
        checks.dense(name, scale)
        sizes[f"{layer}_block_rows"], sizes[f"{layer}_block_columns"] = block
        sizes[f"{name}_dtype"] = checks.dtype_code(scale)
    return sizes


def _smooth_and_bias_sizes(row: Format, arguments: Arguments) -> dict[str, int]:
    w1, w2 = arguments["w1"], arguments["w2"]
    experts, hidden, inter = w1.shape[0], columns(row, w1), columns(row, w2)
    bias_dtypes = (torch.float32, output_dtype(arguments["hidden_states"], arguments.get("output")))
    sizes: dict[str, int] = {}
    for name, dtypes, shapes in (
        ("fc1_smooth_scale", checks.FLOATS, ([experts, 1, hidden], [experts, hidden])),
        ("fc2_smooth_scale", checks.FLOATS, ([experts, 1, inter], [experts, inter])),
        ("w1_bias", bias_dtypes, ([experts, w1.shape[1]],)),
        ("w2_bias", bias_dtypes, ([experts, hidden],)),
    ):
        if (tensor := arguments.get(name)) is not None:
            checks.dtype(name, tensor, dtypes)
            checks.shape(name, tensor, *shapes)
            checks.dense(name, tensor)
            sizes[f"{name}_dtype"] = checks.dtype_code(tensor)
    return sizes


def _check_fixed_scale(row: Format, arguments: Arguments) -> None:
    name = "per_tensor_quant_scale"
    if (scale := arguments.get(name)) is None:
        return
    for conflict, cause in (
        (arguments.get("a16"), "a16=True"),
        (not row.has_scales, "16-bit weights"),
        (arguments["hidden_states"].dtype in checks.BYTES, "hidden_states that is already 8-bit"),
    ):
        if conflict:
            raise ValueError(f"{name} quantises the input, so it must be None with {cause}.")
    checks.dtype(name, scale, [torch.float32])
    checks.shape(name, scale, [1], [])
