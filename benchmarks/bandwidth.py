"""How fast this GPU's memory can be read. H100s differ in that by a few percent."""

import functools

import torch
import triton
import triton.language as tl

from benchmarks.timing import graph_us

_WORDS = 1 << 30  # of 4 bytes: so many that the launch's start and tail don't count


@triton.jit
def _read(words, sums, block: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0)
    tl.store(sums + index, tl.sum(tl.load(words + index * block + tl.arange(0, block))))


@functools.cache
def read_bytes_per_us() -> float:
    """The best of a few block sizes."""
    words = torch.empty(_WORDS, dtype=torch.int32, device="cuda").random_()

    def read_us(block: int) -> float:
        sums = words.new_empty(_WORDS // block)
        return graph_us(lambda _: _read[(len(sums),)](words, sums, block, num_warps=8), 1, is_light=True)

    return words.nbytes / min(map(read_us, (4096, 16384, 32768)))
