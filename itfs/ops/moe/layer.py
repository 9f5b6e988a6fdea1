"""itfs.MoE: a layer that holds its weights and options."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from itfs.limits import MAX_TOKENS, MAX_TOPK
from itfs.ops import checks
from itfs.ops.moe.arguments import OPTIONS, SHARED, SHARED_STACKS, STACKS, flattened, stack_of
from itfs.ops.moe.block import Block, block_of
from itfs.ops.moe.gate import Gate, gate_of
from itfs.ops.moe.launch import Tensors, find, launch, run
from itfs.ops.router.checks import Rule
from itfs.ops.router.module import Router, moved, one_per_row
from itfs.ops.weight_stack import Weights

_WITH_IDS = ("hidden_states", "topk_ids", "output", "workspace", "topk_weight")
_WITH_LOGITS = ("hidden_states", "logits", "output", "workspace", "selection_bias")
_RARE = ("a8_scale", "shared_weight", "padding")
_FIXED = (
    *OPTIONS,
    *STACKS[1],
    *STACKS[2],
    *SHARED,
    "shared",
    "w1_bias",
    "w2_bias",
    "expert_mask",
    "expert_map",
)


class MoE(torch.nn.Module):
    """Sends each token through its experts and returns the weighted sum. See docs/api/layer.md.

    Its buffers are the caller's own tensors, so it sees weights that are updated in place.
    """

    router: Router | None

    def __init__(
        self,
        w1: Tensor | Weights,
        w2: Tensor | Weights,
        *,
        activation: str | Enum | Gate = "silu",
        w1_bias: Tensor | None = None,
        w2_bias: Tensor | None = None,
        expert_mask: Tensor | None = None,
        expert_map: Tensor | None = None,
        a16: bool | None = None,
        batch_invariant: bool = False,
        weight_on_input: bool = False,
        routed_scale: float = 1.0,
        router: Router | None = None,
        shared: tuple[Tensor | Weights, Tensor | Weights] | None = None,
    ) -> None:
        super().__init__()
        if router is not None and not isinstance(router, Router):
            raise TypeError(f"router must be an itfs.Router, got {type(router).__name__}.")
        flat = flattened(
            {
                "w1": w1,
                "w2": w2,
                "w1_bias": w1_bias,
                "w2_bias": w2_bias,
                "expert_mask": expert_mask,
                "expert_map": expert_map,
                "activation": gate_of(activation),
                "a16": a16,
                "batch_invariant": batch_invariant,
                "weight_on_input": weight_on_input,
                "routed_scale": routed_scale,
                "shared": shared,
            }
        )
        _empty_block(flat, router)
        (self.__dict__ if router is None else self._modules)["router"] = router
        self._options = {name: value for name, value in flat.items() if name in OPTIONS}
        self._options["routed_scale"] = float(routed_scale)
        for name, tensor in flat.items():
            if tensor is not None and name not in OPTIONS:
                self.register_buffer(name, tensor)
        # Layers that are alike share their prepared calls, and a string remembers its hash.
        self._key = repr(
            (
                [(name, tensor.shape) for name, tensor in self.named_buffers(remove_duplicate=False)],
                self._options,
            )
        )

    def forward(
        self,
        x: Tensor,
        topk_weight: Tensor | None = None,
        topk_ids: Tensor | None = None,
        *,
        logits: Tensor | None = None,
        shared_weight: Tensor | None = None,
        padding: Tensor | None = None,
        x_scale: Tensor | None = None,
        output: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """x is [..., H]. Give the routing, [..., k], or the router's logits. 8-bit x needs x_scale."""
        if getattr(x, "ndim", 2) != 2:
            checks.is_tensor("x", x)
            if not x.ndim:
                raise ValueError("x must be [..., hidden], got a scalar.")
            result = MoE.forward(
                self,
                _rows("x", x, x),
                _rows("topk_weight", topk_weight, x),
                _rows("topk_ids", topk_ids, x),
                logits=_rows("logits", logits, x),
                shared_weight=one_per_row(shared_weight, x),
                padding=one_per_row(padding, x),
                x_scale=_rows("x_scale", x_scale, x),
                output=None if output is None else _output_rows(output, x),
                workspace=workspace,
            )
            return result.view(x.shape) if output is None else output
        key: str | tuple[str, Rule] = self._key
        tensors = [x, topk_ids, output, workspace, topk_weight, *self._buffers.values()]
        if logits is not None:
            router: Any = self._modules.get("router")  # as an attribute, it takes a microsecond to find
            if router is None:
                raise ValueError(
                    "logits must be None in a layer with no router: give topk_weight and topk_ids."
                )
            if topk_weight is not None or topk_ids is not None:
                raise ValueError("topk_weight and topk_ids must be None with logits: give one or the other.")
            key, tensors[1], tensors[4] = (self._key, router._rule), logits, router._buffers["selection_bias"]
        if not None is x_scale is shared_weight is padding:  # fewer tensors are found sooner
            tensors += x_scale, shared_weight, padding
        try:
            return launch(tensors, key, self._named, "MoE")
        except (TypeError, ValueError) as error:
            raise in_layer_terms(error) from None

    def __call__(
        self,
        x: Tensor,
        topk_weight: Tensor | None = None,
        topk_ids: Tensor | None = None,
        *,
        x_scale: Tensor | None = None,
        output: Tensor | None = None,
        workspace: Tensor | None = None,
        **rest: Tensor | None,
    ) -> Tensor:
        """Module's way to `forward` adds a fifth to a call's time, so it is taken only where it matters.

        Backward hooks don't: there is no backward pass.
        """
        state = self.__dict__
        is_watched = (
            is_dynamo_compiling() or type(x) is not Tensor
            or state["_forward_hooks"] or state["_forward_pre_hooks"]
            or _global_forward_hooks or _global_forward_pre_hooks
            or "_compiled_call_impl" in state or "forward" in state
        )  # fmt: skip
        if not (is_watched or rest):  # a call that `forward` has made before, with the same list of tensors
            tensors = [x, topk_ids, output, workspace, topk_weight, *state["_buffers"].values()]
            if x_scale is not None:
                tensors += x_scale, None, None
            given, prepared = find(tensors, state["_key"], True)
            if prepared is not None and not prepared.requires_grad:
                try:
                    return run(prepared, tensors, given)
                except ValueError as error:
                    raise in_layer_terms(error) from None
        call = super().__call__ if is_watched else self.forward
        return call(x, topk_weight, topk_ids, x_scale=x_scale, output=output, workspace=workspace, **rest)

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass may have a `forward` of its own, with other arguments, so it takes Module's way."""
        super().__init_subclass__(**options)
        if cls.__call__ is MoE.__call__:
            cls.__call__ = torch.nn.Module.__call__  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        """Module would keep a new option, or a Parameter in a buffer's place, where no call looks."""
        if isinstance(value, Tensor) and name in self.__dict__.get("_buffers", ()):
            checks.not_shuffled(name, value)
            self._buffers[name] = value
        elif name in _FIXED:
            raise AttributeError(
                f"{name} is fixed when the layer is made. Make a new MoE, which copies nothing."
            )
        else:
            super().__setattr__(name, value)

    def workspace_size(self, tokens: int, topk: int | None = None) -> int:
        """The bytes of workspace for a call of these sizes, or with fewer tokens. topk is the router's."""
        if topk is None:
            if self.router is None:
                raise ValueError("topk must be given in a layer with no router.")
            topk = self.router.topk
        checks.size("tokens", tokens, 0, MAX_TOKENS)
        checks.size("topk", topk, 1, MAX_TOPK)
        routers = [None, self.router] if self.router and self.router.topk == topk else [None]
        blocks = (_empty_block(self._arguments(), router) for router in routers)
        return max(block.resized(tokens, topk).workspace_bytes() for block in blocks)

    def extra_repr(self) -> str:
        problem = _empty_block(self._arguments(), None).routed
        sizes = ", ".join(f"{name}={problem.sizes[name]}" for name in ("experts", "hidden", "inter"))
        shared = ", a shared expert" * ("shared_w1" in self._buffers)
        return f"{problem.weights}, {sizes}{shared}, {self._options['activation']}"

    def _arguments(self) -> dict[str, Any]:
        """The flat arguments that every call has."""
        return {**self._buffers, **self._options}

    def _named(self, tensors: Tensors, key: str | tuple[str, Rule]) -> dict[str, Any]:
        """`key` has the router's rule if the call has logits."""
        first, rule = (_WITH_IDS, None) if isinstance(key, str) else (_WITH_LOGITS, key[1])
        arguments = dict(zip((*first, *self._buffers, *_RARE), tensors, strict=False))
        check_x_scale(arguments["hidden_states"], arguments.get("a8_scale"))
        return arguments | self._options | {"router": rule}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoE":
        """torch converts modules through this. A cast reaches only biases and 16-bit weights."""
        stacks = (*STACKS.values(), *SHARED_STACKS.values())
        plain = [names.values for names in stacks if names.scale not in self._buffers]
        cast = [self._buffers.get(name) for name in ("w1_bias", "w2_bias", *plain)]

        def convert(tensor: Tensor) -> Tensor:
            return fn(tensor) if any(tensor is other for other in cast) else moved(tensor, fn)

        return super()._apply(convert, recurse)


def check_x_scale(x: object, x_scale: object) -> None:
    if x_scale is not None and getattr(x, "dtype", None) in checks.HALVES:
        raise ValueError("x_scale must be None when x is 16-bit: it scales 8-bit input.")


def in_layer_terms(error: Exception) -> Exception:
    """The checks know two arguments by asm_moe's names."""
    error.args = (str(error).replace("hidden_states", "x").replace("a8_scale", "x_scale"),)
    return error


def _empty_block(flat: dict[str, Any], router: Router | None) -> Block:
    """A call with no tokens, which checks all that the layer holds."""
    try:
        return block_of(flat | _no_tokens(flat, router))
    except (TypeError, ValueError) as error:
        name = "the routed w1" if str(error).startswith("In shared") else "w1"
        error.args = (str(error).replace("w1 and hidden_states", "w1").replace("hidden_states", name),)
        raise


def _no_tokens(flat: dict[str, Any], router: Router | None) -> dict[str, Any]:
    checks.is_tensor("w1", w1 := flat["w1"])
    hidden = stack_of(flat, 1)[0].shape[2]
    dtypes = (getattr(flat.get(name), "dtype", None) for name in ("w1", "w1_bias", "w2_bias", "shared_w1"))
    dtype = next((dtype for dtype in dtypes if dtype in checks.HALVES), torch.bfloat16)
    x = w1.new_empty(0, hidden, dtype=dtype)
    if router is None:
        return {"hidden_states": x, "topk_weight": x[:, :1], "topk_ids": x[:, :1].int()}
    tables = (flat.get(name) for name in ("expert_mask", "expert_map"))
    ids = next((table.numel() for table in tables if isinstance(table, Tensor)), len(w1))
    return {"hidden_states": x, "router": router, "logits": x.new_empty(0, ids)}


def _rows(name: str, tensor: Any, x: Tensor) -> Any:
    """One row for each token. Routing may come flat already."""
    if not isinstance(tensor, Tensor) or (tensor.ndim == 2 and x.ndim != 2):
        return tensor
    if tensor.ndim != x.ndim or tensor.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{name} must have x's leading axes, {list(x.shape[:-1])}, got {list(tensor.shape)}."
        )
    return tensor.unsqueeze(0).flatten(0, -2)


def _output_rows(output: Tensor, x: Tensor) -> Tensor:
    checks.is_tensor("output", output)
    checks.shape("output", output, list(x.shape), why=" as x is")
    try:
        return output.view(-1, x.shape[-1])
    except RuntimeError:
        raise ValueError(
            f"output must have evenly spaced rows, got strides {list(output.stride())}. Pass a dense one."
        ) from None
