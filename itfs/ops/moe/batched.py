"""A layer on rows that are grouped by expert already, as DeepEP's low-latency dispatch leaves them.

It is private, for the engines' plugins. Their dispatch and combine do the routing, so a layer's expert
map, routed_scale, weight_on_input, router and shared expert play no part here.
"""

from typing import Any

from torch import Tensor

from itfs.ops import checks
from itfs.ops.moe.arguments import SHARED
from itfs.ops.moe.launch import Tensors, launch
from itfs.ops.moe.layer import MoE, check_x_scale, in_layer_terms

_PER_CALL = ("hidden_states", "counts", "output", "workspace", "a8_scale")
_ROUTING = ("expert_mask", "expert_map", "routed_scale", "weight_on_input", *SHARED)


def batched_moe(
    layer: MoE,
    x: Tensor,
    counts: Tensor,
    *,
    x_scale: Tensor | None = None,
    expected_rows: int = 0,
    output: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Each expert's unweighted results, [E, T, H], for the first counts[e] rows of x[e].

    `counts` is int32 [E], and is read on the device. Later rows are neither used nor written. 8-bit x needs
    x_scale, [E, T, 1] or [E, T, ceil(H / 128)] with any strides. `expected_rows` hints at a typical count.
    """
    checks.is_tensor("counts", counts)

    def named(tensors: Tensors, key: object) -> dict[str, Any]:
        check_x_scale(x, x_scale)
        return (
            dict(zip(_PER_CALL, tensors, strict=False)) | _experts(layer) | {"expected_rows": expected_rows}
        )

    tensors = (x, counts, output, workspace, x_scale, *layer._buffers.values())
    try:
        return launch(tensors, (layer._key, expected_rows, type(expected_rows)), named, "MoE")
    except (TypeError, ValueError) as error:
        raise in_layer_terms(error) from None


def _experts(layer: MoE) -> dict[str, Any]:
    return {name: None if name in _ROUTING else value for name, value in layer._arguments().items()}
