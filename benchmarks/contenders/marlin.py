"""vLLM 0.36's Marlin MoE, with the launches that vLLM puts around its two GEMMs."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.cells import FOUR_BIT_MODES
from benchmarks.contenders import vllm_parts
from benchmarks.contenders.base import Contender, Run, copies_of
from benchmarks.data.cases import MoeCase
from benchmarks.data.operands import Operand

_BLOCK_ROWS = (8, 16, 32, 48, 64)
_LOCKS_FOR_EACH_SM = 4
# Marlin widens a float by moving its bits into a bf16, and leaves the exponents' biases to a scale.
_FP8_BIAS_GAP, _NVFP4_BIAS_GAP = 2.0**120, 2.0**119


def _transposed_runs(tensor: Tensor, rows: int, columns: int, unit: int = 1) -> Tensor:
    """Transposes each run of `rows` x `columns` units, of `unit` elements each."""
    return tensor.reshape(-1, rows, columns, unit).transpose(1, 2).reshape(tensor.shape)


def _padded(tensor: Tensor, parts: int, rows: int, columns: int) -> Tensor:
    """Zeros follow each row, and each of the `parts` that an expert's rows make."""
    split = tensor.unflatten(1, (parts, -1))
    return pad(split, (0, columns - split.shape[3], 0, rows // parts - split.shape[2])).flatten(1, 2)


def _repacked(operand: Operand, parts: int, n: int, k: int) -> tuple[Tensor | None, ...]:
    """The weights, bias, scales, global scale and zero points of an N x K GEMM, as Marlin reads them."""
    assert operand.scale is not None
    format, bits = operand.format, 4 if operand.format else 8
    words = _padded(operand.values.view(torch.uint8), parts, n, k * bits // 8).view(torch.int32)
    repack = vllm_parts.ops().core.gptq_marlin_repack
    weights = torch.stack([repack(expert.T.contiguous(), k, n, bits) for expert in words])

    scale = operand.scale
    if format != "mxfp4":
        scale = scale.to(torch.float16 if format == "nvfp4" else torch.bfloat16)
    groups = k // operand.block[1]
    scale = _padded(scale, parts, n, groups).mT
    scale = _transposed_runs(scale, 8, 8) if groups > 1 else _transposed_runs(scale, 4, 4, 2)
    if format is None:
        scale = scale * _FP8_BIAS_GAP
    elif format == "mxfp4":
        scale = _transposed_runs(scale, 2, 2).view(torch.float8_e8m0fnu)
    elif format == "nvfp4":  # an fp16's exponent and three more bits, in one byte
        halves = (_transposed_runs(scale, 2, 2) * 128).view(torch.int16)
        scale = (halves >> 7).to(torch.uint8).view(torch.float8_e4m3fn)

    bias, global_scale = operand.bias, operand.global_scale
    if bias is not None:
        bias = _transposed_runs(_padded(bias[..., None], parts, n, 1)[..., 0], 4, 4, 2)
    return weights, bias, scale, None if global_scale is None else global_scale * _NVFP4_BIAS_GAP, None


def _moe(case: MoeCase) -> Run:
    cell, sizes, ops, format = case.cell, case.cell.sizes, vllm_parts.ops().moe, case.weights.w1.format
    hidden, inter = sizes.hidden, sizes.inter
    if format == "mxfp4":  # as vLLM pads these models
        hidden, inter = hidden + -hidden % 256, inter + -inter % 128
    first = _repacked(case.weights.w1, 1 if cell.gate.interleaved else 2, 2 * inter, hidden)
    copies = copies_of((first, _repacked(case.weights.w2, 1, hidden, inter)), case.copies)

    type_name = {None: "float8_e4m3fn", "uint4": "uint4b8"}.get(format, "float4_e2m1f")
    type_id, pairs = getattr(vllm_parts.scalar_types(), type_name).id, cell.tokens * sizes.topk
    block = next((rows for rows in _BLOCK_ROWS if cell.rows_of_an_expert < 0.9 * rows), _BLOCK_ROWS[-1])
    processors = torch.cuda.get_device_properties(case.device).multi_processor_count
    locks = case.topk_ids.new_zeros(_LOCKS_FOR_EACH_SM * processors)
    x = pad(case.x, (0, hidden - sizes.hidden))  # not timed: the layer before could write it so

    def gemm(rows: Tensor, weights: tuple, order: tuple, n: int, is_down: bool) -> Tensor:
        routing = (*order, case.topk_weight, block, 1 if is_down else sizes.topk, is_down)
        # No atomics, sums in FP32, no float zero points, and tiles of its own choice.
        options = (False, True, False, -1, -1, -1)
        problem = (type_id, len(rows), n, rows.shape[1])
        return ops.moe_wna16_marlin_gemm(
            rows, x.new_empty(pairs, n), *weights, locks, *routing, *problem, *options
        )

    def run(copy: int) -> Tensor:
        (w1, w2), order = copies[copy], vllm_parts.sorted_blocks(case.topk_ids, sizes.experts, block)
        h = vllm_parts.gated(gemm(x, w1, order, 2 * inter, is_down=False), cell.gate)
        parts, out = gemm(h, w2, order, hidden, is_down=True), torch.empty_like(x)
        ops.moe_sum(parts.view(cell.tokens, sizes.topk, hidden), out)
        return out[:, : sizes.hidden]

    return run


MOE = (Contender("marlin", _moe, (*FOUR_BIT_MODES, "a16"), ("vllm",)),)
