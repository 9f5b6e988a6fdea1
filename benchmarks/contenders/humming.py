"""Humming 0.1.21 with 16-bit activations and its own choice of tiles, inside vLLM 0.36's steps."""

import json
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from benchmarks.cells import FOUR_BIT_MODES, Gate
from benchmarks.contenders import vllm_parts
from benchmarks.contenders.base import Contender, Run, copies_of
from benchmarks.data.cases import MoeCase
from benchmarks.data.operands import Operand

_SCHEMAS: dict[str | None, dict[str, str]] = {
    None: {"b_dtype": "float8e4m3"},
    "uint4": {"b_dtype": "uint4"},
    "mxfp4": {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0"},
    "nvfp4": {"b_dtype": "float4e2m1", "bs_dtype": "float8e4m3", "weight_scale_2_type": "tensor"},
}


class _Gemm:
    """One of the layer's two, with its weights in Humming's order."""

    def __init__(self, case: MoeCase, operand: Operand, k: int, layout: str) -> None:
        assert operand.scale is not None
        (experts, self._n, _), scale = operand.values.shape, operand.scale
        scale = scale.view(torch.float8_e8m0fnu) if operand.format == "mxfp4" else scale
        given = {
            "weight": operand.values.view(torch.int32),
            "weight_scale": scale if operand.format else scale.bfloat16(),
            "weight_scale_2": operand.global_scale,
            "bias": operand.bias,
        }
        schema, tensors = (
            import_module("humming.schema")
            .HummingWeightSchema(
                weight_scale_group_size=operand.block[1] if operand.format else 0, **_SCHEMAS[operand.format]
            )
            .convert_symmetric_integer_weight({name: t for name, t in given.items() if t is not None})
        )
        self.config, tensors = import_module("humming.transform").prepare_and_transform_humming_tensors(
            *(tensors, self._n, k, schema),
            num_experts=experts,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            has_bias=operand.bias is not None,
            torch_dtype=torch.bfloat16,
            device=case.device,
        )
        self._copies, self._pairs = copies_of(tensors, case.copies), case.topk_ids.numel()
        tiles = import_module("humming.tune").get_heuristics_config(
            self.config, self._pairs, gemm_type=layout
        )
        self.block_rows: int = tiles["block_shape"][0]
        self._forward = import_module("humming.forward").humming_forward
        self._options = {
            "locks": case.topk_ids.new_zeros(import_module("humming.ops").get_stream_k_locks_numel()),
            "valid_shape_m": self._pairs,
            "compute_config": json.dumps(
                {"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": layout}
            ),
            "tuning_config": json.dumps(tiles),
        }

    def __call__(self, rows: Tensor, copy: int, **routing: Any) -> Tensor:
        outputs = rows.new_empty(self._pairs, self._n)
        return self._forward(
            self.config, rows, outputs=outputs, **self._copies[copy], **routing, **self._options
        )

    def input_of(self, rows: Tensor, **options: Any) -> Tensor:
        """Humming's one kernel for the gate and for sorting rows."""
        return import_module("humming.forward").may_process_input(self.config, rows, **options)[0]


def _gate_options(gate: Gate) -> dict[str, str]:
    """It compiles the gate from a C expression in `a` and `b`."""
    g, u = "a", "b"
    if gate.limit:
        g, u = f"fminf(a, {gate.limit:f}f)", f"fmaxf(fminf(b, {gate.limit:f}f), -{gate.limit:f}f)"
    numerator = g
    if gate.soft_caps:
        numerator, u = (
            f"{cap:f}f * tanhf({of} / {cap:f}f)" for of, cap in zip((g, u), gate.soft_caps, strict=True)
        )
    u = f"{u} + {gate.up_offset:f}f" if gate.up_offset else u
    return {
        "activation_type": "binary_interleaved" if gate.interleaved else "binary_split",
        "activation_impl": f"__fdividef({numerator}, 1.f + __expf(-{gate.alpha:f}f * {g})) * ({u})",
    }


def _gemms(case: MoeCase, layout: str) -> tuple[_Gemm, _Gemm]:
    sizes, weights = case.cell.sizes, case.weights
    return _Gemm(case, weights.w1, sizes.hidden, layout), _Gemm(case, weights.w2, sizes.inter, layout)


def _indexed(case: MoeCase) -> Run:
    """vLLM's default: the GEMMs gather their rows."""
    (up, down), gate = _gemms(case, "indexed"), _gate_options(case.cell.gate)
    sizes, ids, weighted_sum = case.cell.sizes, case.topk_ids, vllm_parts.weighted_sum()
    names = ("sorted_ids", "expert_ids", "num_tokens_padded")

    def run(copy: int) -> Tensor:
        orders = {
            rows: dict(zip(names, vllm_parts.sorted_blocks(ids, sizes.experts, rows), strict=True))
            for rows in {up.block_rows, down.block_rows}
        }
        h = down.input_of(up(case.x, copy, top_k=sizes.topk, **orders[up.block_rows]), **gate)
        parts = down(h, copy, top_k=1, **orders[down.block_rows])
        return weighted_sum(parts.view(*ids.shape, sizes.hidden), case.topk_weight, topk_ids=ids)

    return run


def _grouped(case: MoeCase) -> Run:
    """The rows are first copied into the order of their experts, which pays when there are many."""
    (up, down), gate = _gemms(case, "grouped_contiguous"), _gate_options(case.cell.gate)
    sizes, ids, ops = case.cell.sizes, case.topk_ids, vllm_parts.ops().moe
    pairs = torch.arange(ids.numel(), dtype=torch.int32, device=case.device).view_as(ids)
    starts, places = ids.new_empty(sizes.experts + 1, dtype=torch.int64), torch.empty_like(ids)
    sort_bytes = ops.moe_permute_sort_workspace_size(ids.numel(), sizes.experts)
    scratch = ids.new_empty(sort_bytes, dtype=torch.int8), *(torch.empty_like(ids) for _ in range(3))

    def run(copy: int) -> Tensor:
        ops.moe_prepare_scatter(ids, pairs, None, sizes.experts, sizes.experts, starts, places, *scratch)
        rows = up.input_of(case.x, layout="scatter", scatter_idx=places, num_valid_tokens=starts[-1:])
        h = down.input_of(up(rows, copy, expert_layout=starts), num_valid_tokens=starts[-1:], **gate)
        parts, out = down(h, copy, expert_layout=starts), torch.empty_like(case.x)
        ops.moe_unpermute(
            parts.view(*ids.shape, -1), case.topk_weight, places.flatten(), starts, sizes.topk, out
        )
        return out

    return run


_MODES, _NEEDS = (*FOUR_BIT_MODES, "a16"), ("vllm", "humming")
MOE = (
    Contender("humming", _indexed, _MODES, _NEEDS),
    Contender("humming-grouped", _grouped, _MODES, _NEEDS, takes=lambda cell: cell.tokens >= 512),
)
