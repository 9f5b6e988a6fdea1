"""itfs.Router: a rule for choosing experts, and its bias."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from itfs.limits import MAX_GLOBAL_EXPERTS
from itfs.ops import checks
from itfs.ops.router.call import route
from itfs.ops.router.checks import Rule, check_experts, checked


class Router(torch.nn.Module):
    """Chooses each token's `topk` experts from its logits, and weights them. See docs/api/router.md.

    `selection_bias` is the caller's own tensor, so an update in place is seen.
    """

    selection_bias: Tensor | None

    def __init__(
        self,
        topk: int,
        *,
        scores: str = "softmax",
        selection_bias: Tensor | None = None,
        groups: int = 1,
        top_groups: int = 1,
        group_top: int = 1,
        normalize: bool = True,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self._rule = checked(Rule(topk, scores, groups, top_groups, group_top, normalize, scale))
        self.selection_bias = selection_bias

    def forward(self, logits: Tensor, *, padding: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From logits [..., E], the float32 topk_weight and the int32 topk_ids, [..., k], the best first."""
        rule, bias = self._rule, self._buffers["selection_bias"]
        if getattr(logits, "ndim", 2) in (0, 2):
            return route(rule, logits, bias, padding)
        checks.is_tensor("logits", logits)
        rows = logits.unsqueeze(0).flatten(0, -2)
        weights, ids = route(rule, rows, bias, one_per_row(padding, logits))
        shape = (*logits.shape[:-1], rule.topk)
        return weights.view(shape), ids.view(shape)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rule, name) if name in Rule._fields else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Module would keep a new option, or a Parameter in the bias's place, where no call looks."""
        if name in Rule._fields:
            raise AttributeError(f"{name} is fixed when the router is made. Make a new Router.")
        if name != "selection_bias":
            super().__setattr__(name, value)
            return
        if value is not None:
            checks.is_tensor(name, value)
            checks.size("The length of selection_bias", value.numel(), 1, MAX_GLOBAL_EXPERTS)
            check_experts(self._rule, value, value.numel())
        self._buffers[name] = value

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._rule._asdict().items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        """torch converts modules through this. In 16 bits the bias would choose other experts."""
        return super()._apply(lambda tensor: moved(tensor, fn), recurse)


def one_per_row(values: Any, rows: Tensor) -> Any:
    """`values` with one axis, if it has the leading axes of `rows`. Anything else is left to the checks."""
    leading = rows.shape[:-1]
    return values.flatten() if getattr(values, "shape", None) in (leading, (*leading, 1)) else values


def moved(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """What a module's conversion makes of `tensor`, but for a change of its dtype."""
    sample = convert(tensor.new_empty(0))
    return convert(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)
