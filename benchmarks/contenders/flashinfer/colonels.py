"""Colonels: both GEMMs in one kernel, which adds to the output with bf16 atomics."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jinja2
import torch
from torch import Tensor

from benchmarks.cells import MoeCell
from benchmarks.contenders import vllm_parts
from benchmarks.contenders.base import Contender, Run, copies_of
from benchmarks.contenders.flashinfer import parts
from benchmarks.data.cases import MoeCase

_MOST_GEMV_TOKENS = 16  # as in its own tuner
_FLAGS = (
    "-std=c++20 -O3 -DNDEBUG -use_fast_math --expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a"
)


@dataclass(frozen=True)
class Kernel:
    variant: str
    rows: int  # of tokens
    warp_columns: int
    stages: int
    reduces_in_bulk: bool = False  # its RED_STORE
    warps: int = 8

    def build(self) -> Path:
        return parts.library(self, "data/include/flashinfer/colonels", self._source)

    def _source(self, folder: Path) -> list[str]:
        data, is_gemv = parts.folder_of("flashinfer") / "data", self.variant == "bf16_gemv"
        config = {
            "BM": self.rows,
            "BN": self.warp_columns * (self.warps if is_gemv else 1),
            "WN": self.warps,
            "STAGES": self.stages,
            "RED_STORE": self.reduces_in_bulk,
            "Z_SPLIT": 1,
            "ACTIVATION": "SWIGLU",
        }
        templates = jinja2.Environment(loader=jinja2.FileSystemLoader(data / "csrc/colonels"))
        templates.get_template(f"{self.variant}.jinja").stream(
            variant=self.variant, arch=90, config=config, fp8=self.variant.startswith("w8a8"), ratio=2
        ).dump(str(folder / "kernel.cu"))
        headers = data / "include", data / "csrc", parts.folder_of("tvm_ffi") / "include"
        return [*_FLAGS.split(), *(f"-I{path}" for path in headers), "kernel.cu"]


def kernels(cell: MoeCell) -> list[Kernel]:
    """A small part of its catalogue: the winners of a sweep on an H100, and tiles for fewer and more rows."""
    sizes, is_fp8, rows = cell.sizes, cell.mode == "fp8-block", cell.rows_of_an_expert
    plain = partial(Kernel, "w8a8" if is_fp8 else "bf16")
    persistent = partial(Kernel, "w8a8_persistent" if is_fp8 else "bf16_persistent")
    if rows < 12:
        found = [plain(16, 32, 5), persistent(16, 32, 5, is_fp8), persistent(32, 64, 3), plain(48, 32, 4)]
    elif rows < 48:
        found = [persistent(32, 64, 3), plain(48, 32, 4), persistent(48, 32, 4, is_fp8), plain(64, 64, 2)]
    else:
        found = [
            plain(64, 64, 2),
            persistent(64, 64, 2, is_fp8),
            persistent(96, 32, 4, is_fp8),
            plain(48, 32, 4),
        ]
    if not is_fp8 and cell.tokens <= _MOST_GEMV_TOKENS:
        found += [Kernel("bf16_gemv", 1, 16, 1, warps=warps) for warps in (2, 4, 8)]
    if sizes.hidden % 256 or sizes.inter % 128:
        return []
    return [kernel for kernel in found if 2 * sizes.inter % (kernel.warps * kernel.warp_columns) == 0]


class _RefusedError(Exception):
    """The kernel's tile does not suit the sizes, or does not fit in shared memory."""


def _moe(case: MoeCase) -> Run:
    cell, weights = case.cell, case.weights
    w1 = parts.interleaved(*weights.w1.values.chunk(2, 1), rows=8)
    w1_copies, w1_scale = copies_of(w1, case.copies), weights.w1.scale
    if w1_scale is not None:
        w1_scale = parts.interleaved(*w1_scale.chunk(2, 1), rows=1)

    def layer(kernel: Kernel) -> Run:
        function, unused = parts.function_of(kernel), case.topk_ids.new_zeros(1)
        order = None if kernel.variant == "bf16_gemv" else parts.Order(case, kernel.rows)
        routing = (order.pairs, order.experts, order.length) if order else (case.topk_ids, unused, unused)
        # No scratch or completion flags; a factor of 1; no clamp; no clusters.
        options = (None, None, cell.sizes.topk, kernel.stages, 1.0, 0.0, False)

        def run(copy: int) -> Tensor:
            x, x_scale = vllm_parts.quantise(case.x, cell.mode)
            if order:
                order.sort()
            out, stream = torch.zeros_like(case.x), torch.cuda.current_stream().cuda_stream
            operands = (x, w1_copies[copy], weights.copies[copy][1], *routing, case.topk_weight, out)
            if not function(*operands, x_scale, w1_scale, weights.w2.scale, *options, stream, 0):
                raise _RefusedError
            return out

        return run

    def accepted() -> Iterator[Run]:
        for run in map(layer, kernels(cell)):
            with contextlib.suppress(_RefusedError):
                run(0)
                yield run

    return parts.fastest(case, accepted())


MOE = (
    Contender(
        "colonels",
        _moe,
        ("bf16", "fp8-block"),
        parts.NEEDS,
        takes=lambda cell: bool(kernels(cell)),
        kernels=kernels,
    ),
)
