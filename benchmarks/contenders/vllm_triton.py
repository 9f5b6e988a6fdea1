"""vLLM's Triton MoE: with the tile sizes it ships, and with the best of a sweep."""

import csv
import functools
import importlib
import json
import math
from pathlib import Path
from typing import Any

import torch

from benchmarks.cells import MAIN_MODES, SCALE_BLOCK, MoeCell
from benchmarks.contenders import vllm_parts
from benchmarks.contenders.base import Contender, Run
from benchmarks.data.cases import MoeCase
from benchmarks.timing import graph_us

Tiles = dict[str, int]


def _block_shape(cell: MoeCell) -> list[int] | None:
    return [SCALE_BLOCK, SCALE_BLOCK] if cell.mode == "fp8-block" else None


class _Layer:
    """The steps of vLLM's TritonExperts. Both GEMMs must have the same BLOCK_SIZE_M."""

    def __init__(self, case: MoeCase, tiles1: Tiles, tiles2: Tiles) -> None:
        self.case, self.tiles1, self.tiles2 = case, tiles1, tiles2
        self._gemm = functools.partial(
            vllm_parts.triton_moe().invoke_fused_moe_triton_kernel,
            compute_type=importlib.import_module("triton.language").bfloat16,
            use_fp8_w8a8=case.cell.mode != "bf16",
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=case.cell.mode == "fp8-channel",
            block_shape=_block_shape(case.cell),
        )

    def __call__(self, copy: int) -> torch.Tensor:
        case, cell, sizes = self.case, self.case.cell, self.case.cell.sizes
        self._gate_up = case.x.new_empty(cell.tokens, sizes.topk, 2 * sizes.inter)
        self._parts = case.x.new_empty(cell.tokens, sizes.topk, sizes.hidden)
        out = torch.empty_like(case.x)
        self._x = vllm_parts.quantise(case.x, cell.mode)
        self._order = vllm_parts.triton_moe()._prepare_expert_assignment(
            case.topk_ids, self.tiles1, cell.tokens, sizes.topk, sizes.experts, None
        )
        self.fc1(copy)
        self._h = vllm_parts.activate(self._gate_up.flatten(0, 1), cell.mode)
        self.fc2(copy)
        vllm_parts.ops().moe.moe_sum(self._parts, out)
        return out

    def fc1(self, copy: int) -> None:
        (x, x_scale), weights, topk = self._x, self.case.weights, self.case.cell.sizes.topk
        operands = x, weights.copies[copy][0], self._gate_up, x_scale, weights.w1.scale
        self._gemm(*operands, None, *self._order, False, topk, self.tiles1)

    def fc2(self, copy: int) -> None:
        (h, h_scale), weights = self._h, self.case.weights
        operands = h, weights.copies[copy][1], self._parts, h_scale, weights.w2.scale
        self._gemm(*operands, self.case.topk_weight, *self._order, True, 1, self.tiles2)


def _shipped_tiles(cell: MoeCell) -> Tiles:
    sizes, dtype = cell.sizes, None if cell.mode == "bf16" else "fp8_w8a8"
    name = f"E={sizes.experts},N={sizes.inter},device_name={torch.cuda.get_device_name().replace(' ', '_')}"
    name += f",dtype={dtype}" if dtype else ""
    name += ",block_shape=[128,128]" if _block_shape(cell) else ""
    path = vllm_parts.moe_folder() / "configs" / f"{name}.json"
    if not path.exists():
        problem = cell.tokens, sizes.experts, sizes.inter, sizes.hidden, sizes.topk
        return dict(vllm_parts.triton_moe().get_default_config(*problem, dtype, _block_shape(cell)))
    table: dict[str, Any] = json.loads(path.read_text())
    return dict(table[min(filter(str.isdigit, table), key=lambda tokens: abs(int(tokens) - cell.tokens))])


@functools.cache
def _recorded_tiles() -> dict[MoeCell, list[Tiles]]:
    """For each main cell, the winners of a wide sweep on an H100: fc1's, then fc2's."""
    recorded: dict[MoeCell, list[Tiles]] = {}
    with Path(__file__).with_name("vllm_tiles.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            cell = MoeCell(row.pop("shape"), row.pop("mode"), int(row.pop("tokens")))
            recorded.setdefault(cell, []).append({key: int(value) for key, value in row.items()})
    return recorded


def _candidates(cell: MoeCell, nearest: int) -> list[Tiles]:
    """vLLM's own choice, and the winners of the cells whose experts get the most similar number of rows."""

    def rows(other: MoeCell) -> float:
        return math.log(other.rows_of_an_expert)

    similar = sorted(
        (c for c in _recorded_tiles() if c.mode == cell.mode), key=lambda c: abs(rows(c) - rows(cell))
    )
    found = [
        _shipped_tiles(cell),
        *(tiles for other in similar[:nearest] for tiles in _recorded_tiles()[other]),
    ]
    return [tiles for index, tiles in enumerate(found) if tiles not in found[:index]]


def _swept(case: MoeCase, nearest: int = 10) -> Run:
    times = []
    for tiles in _candidates(case.cell, nearest):
        layer = _Layer(case, tiles, tiles)
        try:
            layer(0)
        except importlib.import_module("triton").OutOfResources:
            continue
        if case.copies == 1:  # such a case is only compiled, while other processes use the GPU
            times.append((tiles, 0.0, 0.0))
            continue
        fc1_us, fc2_us = (graph_us(gemm, case.copies, quick=True) for gemm in (layer.fc1, layer.fc2))
        times.append((tiles, fc1_us, fc2_us))
    pairs = [
        (fc1_us + fc2_us, tiles1, tiles2)
        for tiles1, fc1_us, _ in times
        for tiles2, _, fc2_us in times
        if tiles1["BLOCK_SIZE_M"] == tiles2["BLOCK_SIZE_M"]
    ]
    _, tiles1, tiles2 = min(pairs, key=lambda pair: pair[0])
    return _Layer(case, tiles1, tiles2)


def _as_shipped(case: MoeCase) -> Run:
    tiles = _shipped_tiles(case.cell)
    return _Layer(case, tiles, tiles)


def _tuned(case: MoeCase) -> Run:
    recorded = _recorded_tiles().get(case.cell)
    return _Layer(case, *recorded) if recorded else _swept(case, nearest=3)


MOE = (
    Contender("vllm", _as_shipped, MAIN_MODES, ("vllm",)),
    Contender("vllm-tuned", _tuned, MAIN_MODES, ("vllm",)),
    Contender("vllm-sweep", _swept, MAIN_MODES, ("vllm",), by_default=False),
)
