"""What is measured: the cells, and the suites that group them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    experts: int
    topk: int
    hidden: int
    inter: int


MAIN_SHAPES = {
    "dsv3-tp8": Shape(256, 8, 7168, 256),
    "dsv3-ep": Shape(32, 4, 7168, 2048),
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "mixtral": Shape(8, 2, 4096, 14336),
}
# These show whether a lead is general, so no heuristic may be tuned on them.
HELD_OUT_SHAPES = {
    "kimi-k2-tp8": Shape(384, 8, 7168, 256),
    "qwen3-235b": Shape(128, 8, 4096, 1536),
    "qwen3-next": Shape(512, 10, 2048, 512),
    "glm-4.5-air": Shape(128, 8, 4096, 1408),
    "gpt-oss-120b": Shape(128, 4, 2880, 2880),
    "granite": Shape(32, 8, 1024, 512),
}
# A size that is no multiple of a tile, a round one with as many weights, and the round ones on either side.
ODD_SHAPES = {
    "awkward": Shape(128, 8, 2880, 176),
    "round": Shape(128, 8, 2048, 256),
    "narrower": Shape(128, 8, 2816, 128),
    "wider": Shape(128, 8, 2816, 256),
}
SHAPES = MAIN_SHAPES | HELD_OUT_SHAPES | ODD_SHAPES

MAIN_MODES = ("bf16", "fp8-channel", "fp8-block")
MORE_MODES = ("int8", "int8-smooth", "a16", "int4")  # a16 has FP8 weights by channel
TOKENS = (1, 8, 64, 512, 4096)
SCALE_BLOCK = 128


@dataclass(frozen=True)
class MoeCell:
    shape: str
    mode: str
    tokens: int
    routing: str = "uniform"  # or "skewed": an expert's popularity falls as 1 / rank

    @property
    def sizes(self) -> Shape:
        return SHAPES[self.shape]

    @property
    def error_bound(self) -> float:
        """For the worst row's relative L2 error."""
        return 0.01 if self.mode in ("bf16", "a16") else 0.05 if self.mode.startswith("int8") else 0.08

    @property
    def variant(self) -> str:
        return "" if self.routing == "uniform" else self.routing


@dataclass(frozen=True)
class GemmCell:
    mode: str  # "low-latency" (one scale), or with block scales "normal", "contiguous" or "masked"
    n: int
    k: int
    tokens: int  # the rows of each group
    groups: int = 1
    error_bound = 0.01

    @property
    def shape(self) -> str:
        return f"{self.n}x{self.k}"

    @property
    def variant(self) -> str:
        return "" if self.groups == 1 else f"{self.groups} groups"


Cell = MoeCell | GemmCell


def moe_cells(shapes: Iterable[str], modes: Sequence[str], tokens: Sequence[int] = TOKENS) -> list[MoeCell]:
    """Cells that share weights come together, so that the weights are made once."""
    return [MoeCell(shape, mode, count) for shape in shapes for mode in modes for count in tokens]


def _gemm_cells() -> list[GemmCell]:
    expert = ((4096, 7168), (7168, 2048))
    dense = ((2112, 7168), (24576, 1536), (7168, 16384), *expert)
    return [
        *(GemmCell("low-latency", n, k, m) for n, k in ((2560, 32768), *expert) for m in (1, 16, 64)),
        *(GemmCell("normal", n, k, m) for n, k in dense for m in (64, 128, 4096)),
        *(GemmCell("contiguous", n, k, 32768 // groups, groups) for n, k in expert for groups in (4, 8)),
        *(GemmCell("masked", n, k, 1024 // groups, groups) for n, k in expert for groups in (4, 2)),
    ]


def _held_out_cells() -> list[MoeCell]:
    return [
        MoeCell(name, mode, tokens, routing)
        for name, shape in HELD_OUT_SHAPES.items()
        for mode in MAIN_MODES
        if mode != "fp8-block" or shape.hidden % SCALE_BLOCK == 0  # no peer takes a partial block
        for tokens, routing in ((3, "uniform"), (48, "skewed"), (700, "uniform"), (3000, "skewed"))
    ]


@dataclass(frozen=True)
class Suite:
    about: str
    cells: Sequence[Cell]
    ours: tuple[str, ...] = ("itfs",)
    with_peers: bool = False


MOE_CELLS = moe_cells(MAIN_SHAPES, MAIN_MODES)
GEMM_CELLS = _gemm_cells()
_TWO_SHAPES, _TWO_MODES = ("dsv3-tp8", "qwen3-30b"), ("bf16", "fp8-block")

SUITES = {
    "moe": Suite("the MoE layer beside its peers", MOE_CELLS, with_peers=True),
    "gemm": Suite("the FP8 GEMMs beside their peers", GEMM_CELLS, with_peers=True),
    "held-out": Suite("other shapes, odd token counts, skewed routing", _held_out_cells(), with_peers=True),
    "cpu": Suite(
        "a small layer beside a torch loop over experts",
        moe_cells(["granite"], ["bf16"], (1, 8, 64, 512)),
        with_peers=True,
    ),
    "modes": Suite(
        "int8, smooth int8, a16 and int4 against FP8 by channel",
        moe_cells(MAIN_SHAPES, ("fp8-channel", *MORE_MODES), (1, 8, 64, 4096)),
    ),
    "awkward": Suite(
        "I = 176, H = 2880 against round sizes, for each byte of weights",
        moe_cells(ODD_SHAPES, ("bf16", "fp8-channel")),
    ),
    "invariant": Suite(
        "the cost of batch_invariant", moe_cells(_TWO_SHAPES, _TWO_MODES), ("itfs", "itfs-invariant")
    ),
    "tuning": Suite(
        "untuned against tuned calls",
        [*moe_cells(_TWO_SHAPES, _TWO_MODES), *GEMM_CELLS],
        ("itfs", "itfs-tuned"),
    ),
    "scaling": Suite(
        "time and scratch memory from 4,096 to 40,960 tokens",
        moe_cells(_TWO_SHAPES, _TWO_MODES, (4096, 16384, 40960)),
    ),
    "first-call": Suite(
        "a new process's first call, with a cold and a warm disk cache",
        [*moe_cells(["granite"], _TWO_MODES, [8]), GemmCell("normal", 7168, 2048, 64)],
        ("itfs-cold", "itfs-warm"),
    ),
}
