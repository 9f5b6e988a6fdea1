"""What the two layers share.

FlashInfer is never imported whole, since that takes many packages. Its kernels are built from its files
into libraries in itfs's cache, where every process finds them.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarks.contenders import vllm_parts
from benchmarks.contenders.base import Run
from benchmarks.data.cases import MoeCase, worst_row_error
from benchmarks.timing import graph_us
from itfs.toolchain import cache, sources, tools

NEEDS = ("flashinfer", "vllm", "hopper")


def folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"FlashInfer's kernels need the package {package}")
    return Path(next(iter(spec.submodule_search_locations)))


def library(kernel: object, source_folder: str, inputs: Callable[[Path], list[str]]) -> Path:
    """`inputs` writes the kernel's source or object into a folder, and returns nvcc's arguments for it."""
    files = {
        path.name: path.read_bytes() for path in sorted(folder_of("flashinfer").glob(f"{source_folder}/*.*"))
    }

    def build() -> bytes:
        with sources.unpacked({}, "flashinfer") as folder:
            linking = ["-shared", "-Xcompiler=-fPIC", f"-L{folder_of('tvm_ffi')}/lib", "-ltvm_ffi"]
            return tools.produce(["nvcc", *inputs(folder), *linking], folder, "kernel.so").binary

    return cache.fetch(cache.entry_name("flashinfer", "sm_90a", sources.digest(files, kernel), "so"), build)


@functools.cache
def function_of(kernel: Any) -> Any:
    return importlib.import_module("tvm_ffi").load_module(str(kernel.build())).run


def interleaved(first: Tensor, second: Tensor, rows: int) -> Tensor:
    """Runs of `rows` rows from each stack in turn."""
    both = first.new_empty(len(first), first.shape[1] // rows, 2, rows, first.shape[2])
    both[:, :, 0], both[:, :, 1] = first.unflatten(1, (-1, rows)), second.unflatten(1, (-1, rows))
    return both.flatten(1, 3)


class Order:
    """The token-slot pairs by expert, in padded blocks.

    FlashInfer's sort needs headers that its wheel lacks, and vLLM's gives only some of its results. So the
    order is found once, outside the timing, and `sort` launches vLLM's again, to stand for the cost.
    """

    def __init__(self, case: MoeCase, block: int) -> None:
        ids, experts = case.topk_ids, case.cell.sizes.experts
        self.sort = functools.partial(vllm_parts.sorted_blocks, ids, experts, block)
        pairs, owners, self.length = self.sort()
        most = len(pairs) // block
        self.pairs, self.experts = pairs[: most * block], owners[:most].clamp(0, experts - 1)


def fastest(case: MoeCase, runs: Iterable[Run]) -> Run:
    """Of those whose time would count, if any would."""

    def rank(run: Run) -> tuple[bool, float]:
        is_right = worst_row_error(run(0), case.expected) < 2 * case.cell.error_bound
        return not is_right, graph_us(run, case.copies, quick=True)

    return min(runs, key=rank)
