"""The one way into a MoE library. Only the first call of a kind is checked and prepared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from itfs.runtime.call_cache import CallCache, distinct
from itfs.runtime.memory import SUSPECT_BELOW
from itfs.runtime.shortcuts import allocator, lender, mark_written

_LEADING = ("hidden_states", "w1", "output", "workspace")
_APPENDED = ("output", "workspace", "stream")

Tensors = Sequence[Any]
_data_ptr = Tensor.data_ptr


@dataclass(frozen=True, slots=True)
class _Prepared:
    call: calls.Call
    launch: Callable[[list[int]], None]  # takes the addresses of the distinct tensors, then of _APPENDED
    names: tuple[str, ...]  # of the tensors
    output_place: int  # among the distinct tensors, if it is one
    workspace_place: int
    new_output: Callable[[], Tensor]
    take_workspace: Callable[[int], int]
    give_workspace: Callable[[int], object]
    workspace_bytes: int
    input_bytes: int
    output_bytes: int
    has_extras: bool  # true without tokens too, when no library is called to check the alignment
    requires_grad: bool


_cache: CallCache[_Prepared] = CallCache()
find = _cache.find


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
        found, prepared = find(tensors, key, caller == "MoE")
    if prepared is None or prepared.requires_grad:
        traced = compiling or (prepared is None and tracing.needs_operator(*tensors))
        if traced or (is_grad_enabled() and calls.need_grad(*tensors)):
            from itfs.ops import torch_ops  # registers operators, so only when they are needed

            return torch_ops.moe(traced, caller, named(tensors, key))
        if prepared is None:
            prepared = _cache.add(found, tensors, _prepare(named(tensors, key), tensors))
            found = distinct(tensors)
    return run(prepared, tensors, found)


def run(prepared: _Prepared, tensors: Tensors, given: Tensors) -> Tensor:
    """The eager call that `find` knows. The public calls come straight here if no tensor needs a gradient."""
    at = [*map(_data_ptr, given)]
    for start in at:  # quicker than min()
        if start < SUSPECT_BELOW:
            memory.require_all(dict(zip(prepared.names, tensors, strict=True)))
            break
    output, workspace = tensors[2], tensors[3]
    if output is None:
        output = prepared.new_output()
        output_at = output.data_ptr()
    else:
        output_at = at[prepared.output_place]
        mark_written((output,))
        if output is not tensors[0] and -prepared.output_bytes < output_at - at[0] < prepared.input_bytes:
            checks.in_place_or_apart(tensors[0], output)
    if workspace is not None:
        workspace_at = at[prepared.workspace_place]
        _check_apart(prepared, workspace_at, at[0], output_at)
        mark_written((workspace,))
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
    except ValueError:  # the library checks alignment on every call, but can say less about it
        _check_alignment(prepared, dict(zip(prepared.names, tensors, strict=True)))
        raise
    finally:
        if workspace is None:
            prepared.give_workspace(workspace_at)
    return output


def _named(tensors: Tensors, key: Any) -> dict[str, Any]:
    names, options, _ = key
    return dict(zip(names, tensors, strict=True)) | {name: value for name, value, _ in options}


def _frozen(value: object) -> object:
    return tuple(value) if type(value) is list else value


def _prepare(arguments: dict[str, Any], tensors: Tensors) -> _Prepared:
    block, names = block_of(arguments), tuple(arguments)[: len(tensors)]
    x, output, workspace = (arguments[name] for name in ("hidden_states", "output", "workspace"))
    memory.require_all(arguments)
    buffers = [arguments.get(name) for name in BUFFERS]
    if sorts := any(buffer is not None for buffer in buffers):
        check_buffers(buffers, arguments["topk_ids"], _global_experts(arguments))
    order = [id(tensor) for tensor in distinct(tensors)]
    given = {
        name: order.index(id(tensor))
        for name, tensor in zip(names, tensors, strict=True)
        if tensor is not None
    }
    appended = {name: len(order) + i for i, name in enumerate(_APPENDED)}
    call, launch = block.launcher(given | appended, len(order) + len(appended))
    needed = block.workspace_bytes()
    if workspace is not None:
        checks.dense("workspace", workspace)
        if workspace.nbytes < needed and x.numel():
            raise ValueError(
                f"workspace must hold at least {needed} bytes, got {workspace.nbytes}. "
                "itfs.moe_workspace_size gives the size, as does MoE.workspace_size."
            )
    reads_mask = arguments.get("expert_mask") is not None and call.on_cpu_target
    take_workspace, give_workspace = lender(needed, x.device)
    return _Prepared(
        call=call,
        launch=launch,
        names=names,
        output_place=given.get("output", 0),
        workspace_place=given.get("workspace", 0),
        new_output=allocator(x.shape, output_dtype(x, output), x.device),
        take_workspace=take_workspace,
        give_workspace=give_workspace,
        workspace_bytes=needed,
        input_bytes=checks.span_bytes(x),
        output_bytes=2 * x.numel() if output is None else checks.span_bytes(output),
        has_extras=sorts or reads_mask or not x.numel(),
        requires_grad=calls.need_grad(*arguments.values()),
    )


def _check_apart(prepared: _Prepared, workspace_at: int, x_at: int, output_at: int) -> None:
    if -prepared.input_bytes < x_at - workspace_at < prepared.workspace_bytes and prepared.input_bytes:
        raise ValueError("workspace must not overlap hidden_states: give it memory of its own.")
    if -prepared.output_bytes < output_at - workspace_at < prepared.workspace_bytes and prepared.output_bytes:
        raise ValueError("workspace must not overlap output: give it memory of its own.")


def _check_alignment(prepared: _Prepared, arguments: dict[str, Any]) -> None:
    names = ["hidden_states", "output", "workspace", "fc1_smooth_scale"]
    if not prepared.call.on_cpu_target:  # there, weights may lie anywhere in a mapped checkpoint
        names += "w1", "w2", "shared_w1", "shared_w2"
    checks.aligned(**{name: arguments.get(name) for name in names})


def _run_extras(prepared: _Prepared, arguments: dict[str, Any]) -> None:
    """Checks a mask that the host can read, and fills AITER's sorted buffers."""
    _check_alignment(prepared, arguments)  # before anything is written, or in place of the library
    mask, buffers = arguments.get("expert_mask"), [arguments.get(name) for name in BUFFERS]
    if mask is not None and prepared.call.on_cpu_target:
        routing.check_mask_values(mask, len(arguments["w1"]))
    if any(buffer is not None for buffer in buffers):
        ids, weights = arguments["topk_ids"], arguments["topk_weight"]
        sorting.sort_into(buffers, ids, weights, _global_experts(arguments), mask)


def _global_experts(arguments: dict[str, Any]) -> int:
    mask = arguments.get("expert_mask")
    return len(arguments["w1"] if mask is None else mask)
