"""FastDeploy's list of GEMMs to precompile: a JSON line for each tile choice of each shape."""

from dataclasses import dataclass
from pathlib import Path

from itfs.cli.input.json_input import Fields, read_records
from itfs.limits import MAX_GLOBAL_EXPERTS

MAX_SIZE = 1 << 24

# These choose DeepGEMM's tiles. Our launchers choose their own, so the values are only checked.
_TILE_KEYS = ("BLOCK_M", "BLOCK_N", "SWIZZLE_D_MODE", "BLOCK_N_PADDING", "NUM_STAGES", "NUM_TMA_MULTICAST")


@dataclass(frozen=True)
class GemmList:
    lines: int
    shapes: set[tuple[str, int, int]]  # layout, N, K
    expert_counts: set[int]  # of the grouped GEMMs


def read(path: Path, ranks: int) -> GemmList:
    lines, shapes, expert_counts = 0, set(), set()
    for line in read_records(path):
        layout = _layout(line)
        shapes.add((layout, line.integer("N", 8, MAX_SIZE, 8), line.integer("K", 16, MAX_SIZE, 16)))
        for key in _TILE_KEYS:
            if key in line:
                line.integer(key, 0, MAX_SIZE)
        line.flag("IS_TMA_MULTICAST_ON_A")
        if layout != "normal":
            expert_counts.add(_experts(line, ranks))
        elif "MOE_NUM_EXPERTS" in line:
            line.integer("MOE_NUM_EXPERTS", 0, MAX_GLOBAL_EXPERTS)
        lines += 1
    return GemmList(lines, shapes, expert_counts)


def _layout(line: Fields) -> str:
    contiguous, masked = line.flag("IS_GROUPED_CONTIGUOUS"), line.flag("IS_GROUPED_MASKED")
    if contiguous and masked:
        raise line.error("IS_GROUPED_CONTIGUOUS and IS_GROUPED_MASKED are both true; a GEMM has one layout")
    return "contiguous" if contiguous else "masked" if masked else "normal"


def _experts(line: Fields, ranks: int) -> int:
    experts = line.integer("MOE_NUM_EXPERTS", 1, MAX_GLOBAL_EXPERTS)
    if experts < ranks:
        raise line.error(f"{experts} experts are too few for --ep {ranks}", "MOE_NUM_EXPERTS")
    return experts
