"""AITER's fused MoE, where it is installed. Untested: this has never run on an AMD GPU."""

import importlib

from benchmarks.cells import MAIN_MODES
from benchmarks.contenders.base import Contender, Run
from benchmarks.data.cases import MoeCase

_QUANT_TYPES = {"bf16": "No", "fp8-channel": "per_Token", "fp8-block": "per_128x128"}


def _moe(case: MoeCase) -> Run:
    fused_moe = importlib.import_module("aiter.fused_moe").fused_moe
    shuffle = importlib.import_module("aiter.ops.shuffle").shuffle_weight
    weights = case.weights
    options = {
        "quant_type": getattr(importlib.import_module("aiter").QuantType, _QUANT_TYPES[case.cell.mode]),
        "w1_scale": weights.w1.scale,
        "w2_scale": weights.w2.scale,
    }
    shuffled = [[shuffle(w, layout=(16, 16)) for w in pair] for pair in weights.copies[: case.copies]]
    return lambda copy: fused_moe(case.x, *shuffled[copy], case.topk_weight, case.topk_ids, **options)


MOE = (Contender("aiter", _moe, MAIN_MODES, ("aiter",)),)
