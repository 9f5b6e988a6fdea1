"""The CuTe-DSL MoE, in its default form: the second GEMM adds each slot's result to the output in bf16."""

import functools
import sys
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.cells import MoeCell
from benchmarks.contenders.base import Contender, Run, copies_of
from benchmarks.contenders.flashinfer import parts
from benchmarks.data.cases import MoeCase

# The one function that a kernel needs and that the DSL's static runtime lacks.
_RAISE_CUDA_ERROR = """
#include <string>
extern "C" void CuteDSLRT_TVMFFISetRaisedCudaError(void (*raise)(const char*, const char**, int), int code) {
  const std::string text = "CUDA error " + std::to_string(code);
  const char* part = text.c_str();
  raise("RuntimeError", &part, 1);
}
"""


@functools.cache
def _hopper_kernels() -> Any:
    for name in ("flashinfer", "flashinfer.fused_moe", "flashinfer.fused_moe.cute_dsl"):
        package = ModuleType(name)  # so that its __init__.py is not run
        package.__path__ = [str(parts.folder_of("flashinfer").parent / name.replace(".", "/"))]
        package.__spec__ = mock.Mock(submodule_search_locations=package.__path__)
        sys.modules[name] = package
    for name in ("api_logging", "utils", "jit.moe_utils"):
        sys.modules[f"flashinfer.{name}"] = mock.MagicMock(flashinfer_api=lambda function: function)
    return import_module("flashinfer.fused_moe.cute_dsl.hopper")


@dataclass(frozen=True)
class Kernel:
    is_up: bool
    topk: int
    rows: int
    columns: int
    swizzle: int = 1
    cluster: int = 1
    walks_rows_first: bool = False
    processors: int = field(default_factory=lambda: torch.cuda.get_device_properties().multi_processor_count)

    def build(self) -> Path:
        return parts.library(self, "fused_moe/cute_dsl/hopper", self._object)

    def _object(self, folder: Path) -> list[str]:
        cutlass, cute, hopper = import_module("cutlass"), import_module("cutlass.cute"), _hopper_kernels()
        up = hopper.Sm90ContiguousGatherGroupedGemmActFusionKernel
        gemm = (up if self.is_up else hopper.Sm90ContiguousGroupedGemmFinalizeFusionKernel)(
            acc_dtype=cutlass.Float32,
            tile_shape_mn=(self.rows, self.columns),
            topk=self.topk,
            cluster_shape_mn=(1, self.cluster),
            swizzle_size=self.swizzle,
            raster_along_m=self.walks_rows_first,
            enable_pdl=True,
        )
        # Of these arguments only the types count.
        pointers = [(cutlass.BFloat16, 16)] * 3 + [(cutlass.Int32, 4)] * 4
        pointers += [] if self.is_up else [(cutlass.Float32, 4)]
        cute.compile(
            gemm.wrapper,
            *(cute.runtime.make_ptr(kind, 0, cute.AddressSpace.gmem, align) for kind, align in pointers),
            *[1] * (5 if self.is_up else 6),
            max_active_clusters=self.processors // self.cluster,
            stream=cute.runtime.make_fake_stream(),
            options="--enable-tvm-ffi --gpu-arch sm_90a",
        ).export_to_c(str(folder / "kernel.o"), "run")
        (folder / "raise.cpp").write_text(_RAISE_CUDA_ERROR)
        runtime = parts.folder_of("cutlass").parents[1] / "cu13/lib/libcuda_dialect_runtime_static.a"
        return ["kernel.o", "raise.cpp", str(runtime)]


def kernels(cell: MoeCell) -> list[Kernel]:
    """A part of its tuner's list: the winners of a sweep on an H100, and narrow tiles for few tokens."""
    sizes, found = cell.sizes, []
    up, down = (functools.partial(Kernel, is_up, sizes.topk) for is_up in (True, False))
    if cell.rows_of_an_expert < 96:
        found += [up(64, 128), down(64, 128, cluster=2), down(64, 128)]
    if cell.rows_of_an_expert < 12:
        found += [up(64, 64), down(64, 64)]
    if cell.rows_of_an_expert > 32:
        found += [up(128, 256), up(128, 256, swizzle=8), up(128, 128)]
        found += [down(128, 128, cluster=2), down(128, 256, cluster=2), down(128, 256)]
        found += [down(128, 128, cluster=2, walks_rows_first=True)] if sizes.inter <= 384 else []
    return [kernel for kernel in found if -(-sizes.hidden // kernel.columns) % kernel.cluster == 0]


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """Only one, since torch's pool of streams would in time hand out the one that is captured."""
    return torch.cuda.Stream()


class _Layer:
    """With tiles of one height, which the sort and both GEMMs share."""

    def __init__(self, case: MoeCase, w1_copies: list[Tensor], rows: int) -> None:
        self._case, self._w1_copies, self._side = case, w1_copies, _side_stream()
        self._order = order = parts.Order(case, rows)
        in_use = (order.pairs.view(-1, rows) < case.topk_ids.numel()).sum(1)
        ends = (in_use + rows * torch.arange(len(in_use), device=case.device)).int()
        self._routing = order.experts, ends, order.pairs, order.length // rows

    def __call__(self, up: Kernel, down: Kernel, copy: int) -> Tensor:
        case, sizes, main = self._case, self._case.cell.sizes, torch.cuda.current_stream()
        tokens, padded = len(case.x), len(self._order.pairs)

        def launch(kernel: Kernel, tensors: tuple[Tensor, ...], *numbers: int) -> None:
            parts.function_of(kernel)(*(tensor.data_ptr() for tensor in tensors), *numbers, main.cuda_stream)

        self._order.sort()
        h, out = case.x.new_empty(padded, sizes.inter), torch.empty_like(case.x)
        self._side.wait_stream(main)
        with torch.cuda.stream(self._side):
            out.zero_()
        tensors = case.x, self._w1_copies[copy], h, *self._routing
        launch(up, tensors, tokens, padded, 2 * sizes.inter, sizes.hidden, sizes.experts)
        main.wait_stream(self._side)
        tensors = h, case.weights.copies[copy][1], out, *self._routing, case.topk_weight
        launch(down, tensors, padded, sizes.hidden, sizes.inter, sizes.experts, tokens, tokens)
        return out


def _moe(case: MoeCase) -> Run:
    gate, up = case.weights.w1.values.chunk(2, 1)
    w1_copies, offered = copies_of(parts.interleaved(up, gate, rows=32), case.copies), kernels(case.cell)

    def tuned(rows: int) -> Run:
        """The best first GEMM, and then the best second one."""
        layer = _Layer(case, w1_copies, rows)
        ups, downs = ([k for k in offered if (k.is_up, k.rows) == (is_up, rows)] for is_up in (True, False))
        by_run: dict[Run, Kernel] = {functools.partial(layer, kernel, downs[0]): kernel for kernel in ups}
        best_up = by_run[parts.fastest(case, by_run)]
        return parts.fastest(case, (functools.partial(layer, best_up, kernel) for kernel in downs))

    return parts.fastest(case, map(tuned, {kernel.rows for kernel in offered}))


MOE = (Contender("flashinfer-cute", _moe, ("bf16",), parts.NEEDS, kernels=kernels),)
