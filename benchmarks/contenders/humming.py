"""Humming 0.1.21 with its own choice of tiles, inside vLLM's steps. It takes no 16-bit weights."""

import json
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from benchmarks.cells import FOUR_BIT_MODES, MODES_WITH_16_BIT_INPUT, MXFP4_A8, SCALE_BLOCK, Gate, MoeCell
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
        if operand.format is None:  # its loader of FP8 checkpoints also gives each row its block's scales
            scale = scale.bfloat16().repeat_interleave(operand.block[0], 1)
        given = {
            "weight": operand.values.view(torch.int32),
            "weight_scale": scale,
            "weight_scale_2": operand.global_scale,
            "bias": operand.bias,
        }
        schemas, in_blocks = import_module("humming.schema"), case.cell.mode == "fp8-block"
        schema, tensors = schemas.HummingWeightSchema(
            weight_scale_group_size=operand.block[1] if operand.format or in_blocks else 0,
            **_SCHEMAS[operand.format],
        ).convert_symmetric_integer_weight({name: t for name, t in given.items() if t is not None})
        fp8_input = schemas.HummingInputSchema(
            a_dtype="float8e4m3", input_scale_group_size=SCALE_BLOCK if in_blocks else 0
        )
        self.config, tensors = import_module("humming.transform").prepare_and_transform_humming_tensors(
            *(tensors, self._n, k, schema),
            None if case.cell.mode in MODES_WITH_16_BIT_INPUT else fp8_input,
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
        self._kernels = import_module("humming.forward")
        self._options = {
            "locks": case.topk_ids.new_zeros(import_module("humming.ops").get_stream_k_locks_numel()),
            "valid_shape_m": self._pairs,
            "compute_config": json.dumps(
                {"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": layout}
            ),
            "tuning_config": json.dumps(tiles),
        }

    def __call__(self, rows: Tensor, copy: int, steps: dict[str, Any], **routing: Any) -> Tensor:
        """Before the GEMM, one kernel does the `steps` (the gate, or sorting rows) and any quantising."""
        inputs, by_group, by_token = self._kernels.may_process_input(self.config, rows, **steps)
        return self._kernels.humming_forward(
            self.config,
            inputs,
            input_scale=by_token if by_group is None else by_group,
            outputs=rows.new_empty(self._pairs, self._n),
            **self._copies[copy],
            **routing,
            **self._options,
        )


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
        gate_up = up(case.x, copy, {}, top_k=sizes.topk, **orders[up.block_rows])
        parts = down(gate_up, copy, gate, top_k=1, **orders[down.block_rows])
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
    valid = {"num_valid_tokens": starts[-1:]}

    def run(copy: int) -> Tensor:
        ops.moe_prepare_scatter(ids, pairs, None, sizes.experts, sizes.experts, starts, places, *scratch)
        gate_up = up(
            case.x, copy, {"layout": "scatter", "scatter_idx": places, **valid}, expert_layout=starts
        )
        parts, out = down(gate_up, copy, gate | valid, expert_layout=starts), torch.empty_like(case.x)
        ops.moe_unpermute(
            parts.view(*ids.shape, -1), case.topk_weight, places.flatten(), starts, sizes.topk, out
        )
        return out

    return run


def _may_gain_by_sorting(cell: MoeCell) -> bool:
    """With FP8 weights and input, sorting costs more than it gains while an expert has few rows."""
    return cell.rows_of_an_expert >= 128 if cell.mode.startswith("fp8") else cell.tokens >= 512


_MODES, _NEEDS = (*FOUR_BIT_MODES, MXFP4_A8, "a16", "fp8-channel", "fp8-block"), ("vllm", "humming")
MOE = (
    Contender("humming", _indexed, _MODES, _NEEDS),
    Contender("humming-grouped", _grouped, _MODES, _NEEDS, takes=_may_gain_by_sorting),
)
