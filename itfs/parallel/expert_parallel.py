"""ExpertParallel: asm_moe with its experts spread over the ranks of a process group."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from itfs.limits import MAX_EXPERTS, MAX_TOKENS
from itfs.ops import checks, routing, weights
from itfs.ops.moe import checks as moe_checks
from itfs.ops.moe.arguments import OPTIONS, flattened
from itfs.ops.moe.call import asm_moe
from itfs.ops.moe.launch import run_moe
from itfs.ops.sorting.checks import BUFFERS
from itfs.ops.storage import format_of
from itfs.ops.weight_stack import Weights
from itfs.parallel.agreement import FixedCapacity, Handshake
from itfs.parallel.collectives import Collectives
from itfs.parallel.dispatch import Exchange
from itfs.parallel.tokens import Tokens
from itfs.runtime import calls, memory, tracing

DISPATCHES = ("all_to_all", "all_gather", "all_reduce")

_ASM_MOE = inspect.signature(asm_moe)
_PER_TOKEN = ("hidden_states", "topk_weight", "topk_ids", "a8", "a8_scale", "output")

Arguments = dict[str, Any]  # asm_moe's, by name and flat


class ExpertParallel:
    """Every rank of `group` calls it, with its own tokens and the weights of its `local_experts`.

    With "all_reduce" all ranks pass the same tokens. `max_tokens` selects fixed buffers, which a graph
    can capture; `chunk_tokens` bounds scratch memory. Both count one rank's tokens.
    """

    def __init__(
        self,
        num_experts: int,
        group: dist.ProcessGroup | None = None,
        dispatch: str = "all_to_all",
        *,
        max_tokens: int | None = None,
        chunk_tokens: int | None = None,
    ) -> None:
        if dispatch not in DISPATCHES:
            raise ValueError(f"dispatch must be {checks.one_of(DISPATCHES)}, got {dispatch!r}.")
        for name, limit in (("max_tokens", max_tokens), ("chunk_tokens", chunk_tokens)):
            if limit is not None:
                checks.size(name, limit, 1, MAX_TOKENS)
        self._collectives = Collectives(group)
        ranks = self._collectives.ranks
        checks.size("num_experts", num_experts, 1, ranks * MAX_EXPERTS)

        share, extra = divmod(num_experts, ranks)
        starts = [rank * share + min(rank, extra) for rank in range(ranks + 1)]
        self._experts = [range(starts[rank], starts[rank + 1]) for rank in range(ranks)]
        self.local_experts = self._experts[self._collectives.rank]
        self._dispatch, self._max_tokens, self._chunk_tokens = dispatch, max_tokens, chunk_tokens
        self._agreement = (
            FixedCapacity(self._collectives, max_tokens) if max_tokens else Handshake(self._collectives)
        )
        self._kernel: Callable[..., Tensor] = run_moe  # the feature matrix tries others

    def __call__(
        self,
        hidden_states: Tensor,
        w1: Tensor | Weights,
        w2: Tensor | Weights,
        topk_weight: Tensor,
        topk_ids: Tensor,
        **options: Any,
    ) -> Tensor:
        """Returns the results of this rank's tokens. `topk_ids` are global; `options` are asm_moe's."""
        # Ranks agree on the host, which can't be traced. As a decorator, this would import the compiler.
        call = torch.compiler.disable(self._call) if is_dynamo_compiling() else self._call
        return call(hidden_states, w1, w2, topk_weight, topk_ids, **options)

    def _call(self, *tensors: Tensor | Weights, **options: Any) -> Tensor:
        tracing.refuse_recording("ExpertParallel")
        try:
            given = flattened(_ASM_MOE.bind(*tensors, **options).arguments)
            arguments = {name: tracing.waited(value) for name, value in given.items()}
            self._check(arguments)
        except Exception:
            self._agreement.refuse()
            raise
        with torch.no_grad():
            output = self._run(arguments)
        if torch.is_grad_enabled() and calls.need_grad(*given.values()):
            from itfs.ops.autograd import forbid_backward  # registers operators

            return forbid_backward(output, "ExpertParallel", *given.values())
        return output

    @torch.no_grad()
    def _check(self, arguments: Arguments) -> None:
        """Raises whatever this rank can get wrong, before any other rank comes to wait for it."""
        for name in ("expert_mask", *BUFFERS):
            if arguments.get(name) is not None:
                raise ValueError(f"{name} must be None: ExpertParallel routes the tokens itself.")
        tensors = {name: value for name, value in arguments.items() if name not in OPTIONS}
        checks.same_device(tensors, moe_checks.REQUIRED)
        memory.require_all(tensors)
        _check_tokens(arguments, self._max_tokens)
        _check_workspace(arguments)
        if arguments["w1"].shape[:1] != (len(self.local_experts),):
            raise ValueError(
                f"w1 must hold this rank's {len(self.local_experts)} experts, {self.local_experts}, "
                f"got {list(arguments['w1'].shape)}."
            )
        if self.local_experts:  # a call with no tokens checks the rest, and builds the library
            given = (name for name in _PER_TOKEN if arguments.get(name) is not None)
            run_moe(**arguments | {name: torch.atleast_1d(arguments[name])[:0] for name in given})

    def _run(self, arguments: Arguments) -> Tensor:
        x, output = arguments["hidden_states"], arguments.get("output")
        dtype = moe_checks.output_dtype(x, output)
        scales = arguments["a8_scale"] if x.dtype in checks.BYTES else x[:, :0]
        tokens = Tokens(x, scales, arguments["topk_weight"], _signed(arguments["topk_ids"]))
        layer = {name: value for name, value in arguments.items() if name not in _PER_TOKEN}
        quantize = self._wire_quantizer(x, layer)
        capacity = self._agreement.capacity(
            len(x), self._describe(tokens, layer, dtype, quantize is not None)
        )

        compute = functools.partial(self._compute, layer, dtype)
        exchange = Exchange(self._collectives, self._experts, compute, bool(layer.get("batch_invariant")))
        fixed = self._dispatch == "all_to_all" and self._max_tokens
        send = exchange.fixed_all_to_all if fixed else getattr(exchange, self._dispatch)
        if output is None:
            output = x.new_empty(x.shape, dtype=dtype)
        step = self._chunk_tokens or max(1, capacity)
        for start in range(0, capacity, step):
            chunk = tokens.chunk(start, start + step)
            total = send(quantize(chunk) if quantize else chunk, min(step, capacity - start))
            if dtype == torch.float16:
                total = total.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)  # as asm_moe saturates
            output[start : start + step] = total
        return output

    def _wire_quantizer(self, x: Tensor, layer: Arguments) -> Callable[[Tokens], Tokens] | None:
        """All-to-all quantises before sending, unless each expert has to smooth the input first."""
        dtype = layer["w1"].dtype
        if self._dispatch != "all_to_all" or dtype not in checks.FP8S or x.dtype not in checks.HALVES:
            return None
        hints = layer.get("w1_hints")
        row = format_of("w1", layer["w1"], hints and hints.format)
        if moe_checks.keeps_16_bits(row, layer.get("a16")) or layer.get("fc1_smooth_scale") is not None:
            return None
        return functools.partial(_quantized, dtype, layer.get("per_tensor_quant_scale"))

    def _describe(self, tokens: Tokens, layer: Arguments, dtype: torch.dtype, quantized: bool) -> str:
        """All that decides the number, size and meaning of the messages."""
        x = tokens.states
        common = {
            "dispatch": self._dispatch,
            "num_experts": self._experts[-1].stop,
            "chunk_tokens": self._chunk_tokens,
            "tokens": len(x) if self._dispatch == "all_reduce" else "any",
            "hidden": x.shape[1],
            "topk": tokens.ids.shape[1],
            "sent as": layer["w1"].dtype if quantized else x.dtype,
            "a8_scale columns": tokens.scales.shape[1],
            "per_tensor_quant_scale": layer.get("per_tensor_quant_scale") is not None,
            "output": dtype,
            "batch_invariant": bool(layer.get("batch_invariant")),
        }
        return ", ".join(f"{name} {value}" for name, value in common.items())

    def _compute(self, layer: Arguments, dtype: torch.dtype, tokens: Tokens) -> Tensor:
        x = tokens.states
        if not self.local_experts:
            return x.new_zeros(x.shape, dtype=dtype)
        arguments = layer | {
            "hidden_states": x,
            "topk_weight": tokens.weights,
            "topk_ids": tokens.ids - self.local_experts.start,  # other ranks' experts fall outside
            "output": x.new_empty(x.shape, dtype=dtype),
        }
        if x.dtype in checks.BYTES:
            arguments |= {"a8_scale": tokens.scales, "per_tensor_quant_scale": None}
        # How many rows arrive is up to the other ranks, and by now an error would leave them waiting.
        workspace = layer.get("workspace")
        if (
            workspace is not None
            and workspace.nbytes < moe_checks.moe_problem(arguments).plan().workspace_bytes
        ):
            arguments["workspace"] = None
        return self._kernel(**arguments)


def _signed(ids: Tensor) -> Tensor:
    """torch has next to no arithmetic on uint32."""
    return ids.view(torch.int32) if ids.dtype == torch.uint32 else ids


def _check_tokens(arguments: Arguments, max_tokens: int | None) -> None:
    x, ids, output = arguments["hidden_states"], arguments["topk_ids"], arguments.get("output")
    checks.rank("hidden_states", x, "tokens", "hidden")
    if max_tokens and len(x) > max_tokens:
        raise ValueError(f"hidden_states must have at most max_tokens={max_tokens} rows, got {len(x)}.")
    checks.dtype("hidden_states", x, (*checks.HALVES, *checks.BYTES))
    checks.row_strides("hidden_states", x)
    checks.aligned(hidden_states=x)
    topk = routing.routing_sizes(ids, arguments["topk_weight"])["topk"]
    checks.shape("topk_ids", ids, [len(x), topk], why=" to match hidden_states")
    if x.dtype in checks.BYTES:
        checks.is_tensor("a8_scale", arguments.get("a8_scale"))
        blocks = checks.ceil_div(x.shape[1], 128)
        checks.shape("a8_scale", arguments["a8_scale"], [len(x), 1], [len(x), blocks])
    if output is not None:
        moe_checks.output_sizes(arguments)
        checks.in_place_or_apart(x, output)


def _check_workspace(arguments: Arguments) -> None:
    """asm_moe sees only the rows that arrive, so it can't tell that it overwrites the caller's."""
    if (workspace := arguments.get("workspace")) is None:
        return
    for name in _PER_TOKEN:
        if (tensor := arguments.get(name)) is not None and checks.spans_overlap(workspace, tensor):
            raise ValueError(f"workspace must not overlap {name}: give it memory of its own.")


def _quantized(dtype: torch.dtype, fixed_scale: Tensor | None, tokens: Tokens) -> Tokens:
    x = tokens.states
    if fixed_scale is None:
        states, scales = weights.quantize(x, dtype, (1, 128))
    else:
        states, scales = weights.round_to(x.float() / fixed_scale, dtype), fixed_scale.expand(len(x), 1)
    return tokens._replace(states=states, scales=scales)
