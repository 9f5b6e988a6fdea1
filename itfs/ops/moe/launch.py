"""The one way into a MoE library. Only the first call of a kind is checked and prepared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from itfs.ops import checks, routing
from itfs.ops.moe.arguments import OPTIONS, flattened
from itfs.ops.moe.block import block_of
from itfs.ops.moe.checks import output_dtype
from itfs.ops.sorting import call as sorting
from itfs.ops.sorting.checks import BUFFERS, check_buffers
from itfs.runtime import calls, memory, tracing
from itfs.runtime.call_cache import CallCache
from itfs.runtime.memory import SUSPECT_BELOW, address
from itfs.runtime.shortcuts import allocator, lender, mark_written

_LEADING = ("hidden_states", "w1", "output", "workspace")

Tensors = Sequence[Any]
_data_ptr = Tensor.data_ptr


@dataclass(frozen=True, slots=True)
class _Prepared:
    call: calls.Call
    launch: Callable[[list[int]], None]  # takes the addresses of the inputs, output, workspace and stream
    names: tuple[str, ...]  # of the tensors
    inputs: Callable[[Tensors], Tensors]  # those that the library reads: hidden_states, w1, w2 and the rest
    new_output: Callable[[], Tensor]
    take_workspace: Callable[[int], int]
    give_workspace: Callable[[int], object]
    workspace_bytes: int
    input_bytes: int
    output_bytes: int
    has_extras: bool
    requires_grad: bool


_cache: CallCache[_Prepared] = CallCache()


def run_moe(**arguments: Any) -> Tensor:
    """Any call of a layer, by name: asm_moe's arguments, MoE's options, or the batched form's `counts`."""
    given = {name: value for name, value in flattened(arguments).items() if value is not None}
    tensors = dict.fromkeys(_LEADING) | {name: value for name, value in given.items() if name not in OPTIONS}
    options = tuple([(name, _frozen(value), type(value)) for name, value in given.items() if name in OPTIONS])
    shuffled = getattr(given.get("w1"), "is_shuffled", False), getattr(given.get("w2"), "is_shuffled", False)
    return launch(tuple(tensors.values()), (tuple(tensors), options, shuffled), _named, "asm_moe")


def launch(
    tensors: Tensors, key: object, named: Callable[[Tensors, Any], dict[str, Any]], caller: str
) -> Tensor:
    """`tensors` begin with hidden_states, any other that is required, the output and the workspace.

    `key` stands for all the rest. `named(tensors, key)` gives the flat arguments, those tensors first.
    """
    compiling, prepared = is_dynamo_compiling(), None
    if not compiling:
        found, prepared = _cache.find(tensors, key)
    if prepared is None or prepared.requires_grad:
        traced = compiling or (prepared is None and tracing.needs_operator(*tensors))
        if traced or (is_grad_enabled() and calls.need_grad(*tensors)):
            from itfs.ops import torch_ops  # registers operators, so only when they are needed

            return torch_ops.moe(traced, caller, named(tensors, key))
        prepared = prepared or _cache.add(found, tensors, _prepare(named(tensors, key), len(tensors)))

    at = [*map(_data_ptr, prepared.inputs(tensors))]
    for start in at:  # quicker than min()
        if start < SUSPECT_BELOW:
            memory.require_all(dict(zip(prepared.names, tensors, strict=True)))
            break
    x_at, output, workspace = at[0], tensors[2], tensors[3]
    if output is None:
        output = prepared.new_output()
        output_at = output.data_ptr()
    else:
        output_at = address("output", output)
        mark_written((output,))
        if output is not tensors[0] and -prepared.output_bytes < output_at - x_at < prepared.input_bytes:
            checks.in_place_or_apart(tensors[0], output)
    workspace_at = 0
    if workspace is not None:
        workspace_at = address("workspace", workspace)
        _check_apart(prepared, workspace_at, x_at, output_at)
        mark_written((workspace,))
    if (x_at | at[1] | at[2] | output_at | workspace_at) % checks.ALIGNMENT:
        _check_alignment(prepared, tensors)
    if prepared.has_extras:
        _run_extras(prepared, dict(zip(prepared.names, tensors, strict=True)))
    if not prepared.output_bytes:
        return output

    stream = prepared.call.stream()
    if workspace is None:
        workspace_at = prepared.take_workspace(stream)
    try:
        at += output_at, workspace_at, stream
        prepared.launch(at)
    finally:
        if workspace is None:
            prepared.give_workspace(workspace_at)
    return output


def _named(tensors: Tensors, key: Any) -> dict[str, Any]:
    names, options, _ = key
    return dict(zip(names, tensors, strict=True)) | {name: value for name, value, _ in options}


def _frozen(value: object) -> object:
    return tuple(value) if type(value) is list else value


def _prepare(arguments: dict[str, Any], count: int) -> _Prepared:
    block, names = block_of(arguments), tuple(arguments)[:count]
    x, output, workspace = (arguments[name] for name in ("hidden_states", "output", "workspace"))
    memory.require_all(arguments)
    buffers = [arguments.get(name) for name in BUFFERS]
    if sorts := any(buffer is not None for buffer in buffers):
        check_buffers(buffers, arguments["topk_ids"], _global_experts(arguments))
    call, launch, inputs, needed = block.launcher()
    if workspace is not None:
        checks.dense("workspace", workspace)
        if workspace.nbytes < needed and x.numel():
            raise ValueError(
                f"workspace must hold at least {needed} bytes, got {workspace.nbytes}. "
                "itfs.moe_workspace_size gives the size, as does MoE.workspace_size."
            )
    take_workspace, give_workspace = lender(needed, x.device)
    return _Prepared(
        call=call,
        launch=launch,
        names=names,
        inputs=itemgetter(*map(names.index, inputs)),
        new_output=allocator(x.shape, output_dtype(x, output), x.device),
        take_workspace=take_workspace,
        give_workspace=give_workspace,
        workspace_bytes=needed,
        input_bytes=checks.span_bytes(x),
        output_bytes=2 * x.numel() if output is None else checks.span_bytes(output),
        has_extras=sorts or ("expert_mask" in inputs and call.on_cpu_target),
        requires_grad=calls.need_grad(*arguments.values()),
    )


def _check_apart(prepared: _Prepared, workspace_at: int, x_at: int, output_at: int) -> None:
    if -prepared.input_bytes < x_at - workspace_at < prepared.workspace_bytes and prepared.input_bytes:
        raise ValueError("workspace must not overlap hidden_states: give it memory of its own.")
    if -prepared.output_bytes < output_at - workspace_at < prepared.workspace_bytes and prepared.output_bytes:
        raise ValueError("workspace must not overlap output: give it memory of its own.")


def _check_alignment(prepared: _Prepared, tensors: Tensors) -> None:
    x, w1, w2 = prepared.inputs(tensors)[:3]
    checks.aligned(hidden_states=x, output=tensors[2], workspace=tensors[3])
    if not prepared.call.on_cpu_target:  # there, weights may lie anywhere in a mapped checkpoint
        checks.aligned(w1=w1, w2=w2)


def _run_extras(prepared: _Prepared, arguments: dict[str, Any]) -> None:
    """Checks a mask that the host can read, and fills AITER's sorted buffers."""
    mask, buffers = arguments.get("expert_mask"), [arguments.get(name) for name in BUFFERS]
    if mask is not None and prepared.call.on_cpu_target:
        routing.check_mask_values(mask, len(arguments["w1"]))
    if any(buffer is not None for buffer in buffers):
        checks.aligned(fc1_smooth_scale=arguments.get("fc1_smooth_scale"))  # before anything is written
        ids, weights = arguments["topk_ids"], arguments["topk_weight"]
        sorting.sort_into(buffers, ids, weights, _global_experts(arguments), mask)


def _global_experts(arguments: dict[str, Any]) -> int:
    mask = arguments.get("expert_mask")
    return len(arguments["w1"] if mask is None else mask)
