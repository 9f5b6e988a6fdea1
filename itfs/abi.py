"""The C ABI of every library: one declaration gives the C header and the packing.

Each call's struct starts with its own size and grows only at its end, where zero must mean
"as before". So a library and a caller of different ages understand each other.
"""

import enum
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple


class Dtype(enum.IntEnum):
    NONE = 0
    BF16 = 1
    FP16 = 2
    FP8 = 3  # float8_e4m3fn
    FP8FNUZ = 4
    INT8 = 5
    INT4 = 6
    FP32 = 7
    INT32 = 8
    INT64 = 9
    E8M0 = 10  # a power of two, for scales
    MXFP4 = 11  # these four name formats of weights, which no dtype tells
    NVFP4 = 12
    MXFP8 = 13
    UINT4 = 14


class Activation(enum.IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU2 = 3


class Scores(enum.IntEnum):
    """What a router makes of its logits."""

    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


class Layout(enum.IntEnum):
    BATCHED = 0  # a plain GEMM is a batch of one
    CONTIGUOUS = 1
    MASKED = 2
    OFFSETS = 3


class Mainloop(enum.IntEnum):
    """A tactic's low byte. Its other bytes belong to the library; zero leaves it the choice."""

    AUTO = 0
    STREAM = 1
    STAGED = 2
    TILE = 3


class Status(enum.IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    DRIVER_ERROR = 2


_PACK_CODES = {"const void*": "P", "void*": "P", "int64_t": "q", "int32_t": "i", "float": "f"}


class Field(NamedTuple):
    ctype: str
    name: str
    note: str = ""


def _codes(fields: Iterable[Field]) -> str:
    return "".join(_PACK_CODES[f.ctype] for f in fields)


@dataclass(frozen=True)
class Struct:
    """`addresses` change with every call, and `sizes` are packed once for each kind of call.

    New fields, of any type, go at the end of `later`. The first must be 8 bytes wide, so that it does not
    fall in the padding at the end of the older struct, where an older library would not see it.
    """

    name: str
    addresses: tuple[Field, ...]
    sizes: tuple[Field, ...]
    later: tuple[Field, ...] = ()

    @property
    def fields(self) -> tuple[Field, ...]:
        size = Field("int64_t", "struct_size", f"sizeof({self.name})")
        return (size, *self.addresses, *self.sizes, *self.later)

    @cached_property
    def pointers(self) -> list[str]:
        return [f.name for f in self.fields if _PACK_CODES[f.ctype] == "P"]

    @property
    def layout(self) -> list[tuple[str, str]]:
        """Each field's type and name."""
        return [(f.ctype, f.name) for f in self.fields]

    @cached_property
    def size(self) -> int:
        return self.address_packer.size + self._size_packer.size

    @cached_property
    def address_packer(self) -> struct.Struct:
        """Packs the struct's size, then the addresses in their order."""
        return struct.Struct("q" + _codes(self.addresses))

    @cached_property
    def _size_packer(self) -> struct.Struct:
        return struct.Struct(_codes(self.sizes + self.later) + "0q")

    def pack_sizes(self, **values: float) -> bytes:
        """Packs the rest of the struct, `sizes` and `later`; a field that is not named is zero."""
        packed = self._size_packer.pack(*(values.pop(f.name, 0) for f in self.sizes + self.later))
        if values:
            raise TypeError(f"{self.name} has no field {', '.join(values)}")
        return packed

    def packer(self, packed: bytes, places: Mapping[str, int]) -> tuple[Callable[..., bytes], Callable, list]:
        """`pack(*arrange(addresses + kept))` is `packed`, with each field of `places` from `addresses`."""
        codes, order, end = "", [], 0
        kept: list[bytes] = []
        for start, place in [*sorted((self.offset_of(n), i) for n, i in places.items()), (self.size, None)]:
            if any(between := packed[end:start]):
                codes += f"{len(between)}s"
                kept.insert(0, between)
                order.append(-len(kept))
            else:
                codes += f"{len(between)}x"
            if place is not None:
                codes, end = codes + "P", start + 8
                order.append(place)
        return struct.Struct(codes).pack, itemgetter(*order), kept

    def offset_of(self, name: str) -> int:
        index = [f.name for f in self.fields].index(name)
        return struct.calcsize(_codes(self.fields[:index]) + "0" + _codes([self.fields[index]]))

    def declaration(self) -> str:
        lines = [f"  {f.ctype} {f.name};" + (f" /* {f.note} */" if f.note else "") for f in self.fields]
        return "\n".join([f"typedef struct {self.name} {{", *lines, f"}} {self.name};"])


def _input(name: str, note: str = "") -> Field:
    return Field("const void*", name, note)


def _output(name: str, note: str = "") -> Field:
    return Field("void*", name, note)


def _i64(name: str, note: str = "") -> Field:
    return Field("int64_t", name, note)


def _i32(name: str, note: str = "") -> Field:
    return Field("int32_t", name, note)


def _f32(name: str, note: str = "") -> Field:
    return Field("float", name, note)


_STREAM = _output("stream", "a CUstream or hipStream_t")
_DEVICE = _i32("device", "the GPU's ordinal; on the CPU, the number of threads (0: all cores)")
_TACTIC = _i64("tactic", "0: the library chooses")
_ROUTER_ADDRESSES = (
    _input("logits", "[tokens, one for each id]"),
    _input("selection_bias", "[one for each id], added to the scores for the choice alone; or NULL"),
    _input("padding", "a byte for each token; where it is not 0, the ids are -1 and the weights 0; or NULL"),
)
_ROUTER_SIZES = (
    _i64("logits_stride", "between rows, in elements"),
    _i32("logits_dtype", "FP32, BF16 or FP16"),
    _i32("selection_bias_dtype", "likewise"),
    _i32("router_scores"),
    _i32("router_groups", "equal runs of ids; at least 1"),
    _i32("router_top_groups", "the groups that a token may choose in; at least 1"),
    _i32("router_group_top", "a group ranks by the sum of its best so many; at least 1"),
    _i32("router_normalize", "the chosen scores are divided by their sum"),
    _f32("router_scale", "multiplies the weights; positive"),
)

MOE = Struct(
    "itfs_moe_args",
    addresses=(
        _STREAM,
        _input("hidden_states", "[tokens, hidden]"),
        _input("w1", "[experts, (1 + gated) * inter, hidden]"),
        _input("w2", "[experts, hidden, inter]"),
        _input("topk_weight", "[tokens, topk]; NULL with logits. Without topk_ids, NULL means 1"),
        _input("topk_ids", "[tokens, topk]; NULL with logits. With one expert and topk 1, NULL means 0"),
        _output("output", "[tokens, hidden]; may be hidden_states"),
        _output("workspace", "16-byte aligned, with any contents"),
        _input("fc1_scale", "[experts, row blocks, column blocks], dense; NULL for 16-bit weights"),
        _input("fc2_scale", "likewise"),
        _input("fc1_smooth_scale", "[experts, hidden], or NULL"),
        _input("fc2_smooth_scale", "[experts, inter], or NULL"),
        _input("per_tensor_quant_scale", "one float, or NULL"),
        _input("expert_mask", "[global_experts], or NULL"),
        _input("a8_scale", "floats: the scales of 8-bit hidden_states, else NULL"),
        _input("w1_bias", "[experts, rows of w1], or NULL"),
        _input("w2_bias", "[experts, hidden], or NULL"),
    ),
    sizes=(
        _TACTIC,
        _i64("workspace_bytes"),
        _i64("hidden_states_stride", "between rows; every stride counts elements"),
        _i64("output_stride"),
        _i64("topk_weight_stride"),
        _i64("topk_ids_stride"),
        _i64("a8_scale_stride"),
        _i64("a8_scale_block_stride", "between blocks of 128 columns; 0: one scale a token"),
        _DEVICE,
        _i32("tokens"),
        _i32("topk"),
        _i32("experts"),
        _i32("global_experts", "entries of expert_mask or expert_map, at most 4096"),
        _i32("hidden"),
        _i32("inter"),
        _i32("gated"),
        _i32("activation"),
        _i32("a16", "0 lets the activations be rounded to 8 bits, with MXFP4 too"),
        _i32("batch_invariant"),
        _i32("fc1_block_rows", "rows that share a scale: 1, 32, 64 or 128; 0: all"),
        _i32("fc1_block_columns", "32, 64 or 128, or NVFP4's 16; 0: all"),
        _i32("fc2_block_rows"),
        _i32("fc2_block_columns"),
        _i32("hidden_states_dtype"),
        _i32("output_dtype"),
        _i32("topk_weight_dtype"),
        _i32("topk_ids_dtype"),
        _i32("fc1_scale_dtype"),
        _i32("fc2_scale_dtype"),
        _i32("fc1_smooth_scale_dtype"),
        _i32("fc2_smooth_scale_dtype"),
        _i32("expert_mask_dtype", "INT8 (also for bool), INT32 or INT64"),
        _i32("w1_bias_dtype"),
        _i32("w2_bias_dtype"),
    ),
    later=(
        _input("expert_map", "[global_experts]: each id's place in w1, or -1; or NULL"),
        _input("counts", "int32 [experts]: the live rows of each. Not NULL selects the batched form"),
        _input("fc1_zero_point", "uint8, one for each scale; NULL: 8"),
        _input("fc2_zero_point"),
        _input("fc1_global_scale", "floats [experts, 1 + split_global_scale]; NULL: 1"),
        _input("fc2_global_scale", "floats [experts]; NULL: 1"),
        _i64("w1_row_bytes", "between rows, a multiple of 16; 0: dense"),
        _i64("w1_expert_bytes", "between experts, a multiple of 16; 0: right after the last row's stride"),
        _i64("w2_row_bytes"),
        _i64("w2_expert_bytes"),
        _i64("hidden_states_expert_stride", "batched: hidden_states is [experts, tokens, hidden], topk is 1"),
        _i64("output_expert_stride", "batched: output too, unweighted; topk_ids and topk_weight are NULL"),
        _i64("a8_scale_expert_stride"),
        _f32("routed_scale", "multiplies the result; 0: 1"),
        _f32("gate_limit", "the gate is at most this, and up within +- this; 0: no limit"),
        _f32("gate_alpha", "SILU is g * sigmoid(alpha * g); 0: 1"),
        _f32("up_offset", "added to up, after its limit and cap"),
        _f32("gate_soft_cap", "SILU's first factor is cap * tanh(g / cap); 0: none"),
        _f32("up_soft_cap", "up is cap * tanh(u / cap); 0: none"),
        _i32("limit_after", "the limit applies to the activated gate"),
        _i32("expert_map_dtype", "INT32 or INT64"),
        _i32("weight_on_input", "topk_weight multiplies an expert's input, not its output"),
        _i32("interleaved", "even rows of w1 and w1_bias are the gate's, and odd rows up's"),
        _i32("split_scales", "the rows of fc1_scale are the gate's, then up's, whose blocks start afresh"),
        _i32("split_global_scale"),
        _i32("expected_rows", "batched: a hint of an expert's live rows; 0: tokens"),
        *_ROUTER_ADDRESSES,
        *_ROUTER_SIZES,
        _input("shared_w1", "one more expert, which every token visits, laid out as one of w1; or NULL"),
        _input("shared_w2"),
        _input("shared_fc1_scale", "each of these six is given exactly when the routed experts' is"),
        _input("shared_fc2_scale"),
        _input("shared_fc1_zero_point"),
        _input("shared_fc2_zero_point"),
        _input("shared_fc1_global_scale"),
        _input("shared_fc2_global_scale"),
        _input("shared_weight", "[tokens], which multiplies the shared expert's output; NULL: 1"),
        _input("addend", "[tokens, hidden] in output_dtype, added to the result; may be output; or NULL"),
        _i64("shared_weight_stride"),
        _i64("addend_stride"),
        _i32("shared_weight_dtype"),
    ),
)

GEMM = Struct(
    "itfs_gemm_args",
    addresses=(
        _STREAM,
        _input("a", "[m, k]; [groups, m, k] when batched or masked"),
        _input("a_scale", "floats, one for each row and 128 columns; or NULL"),
        _input("b", "[groups, n, k]"),
        _input("b_scale", "floats, one for each 128 x 128 block; NULL exactly when a_scale is"),
        _input("alpha", "one float that scales the result, or NULL"),
        _input("selector", "m_indices, masked_m or offsets"),
        _output("out", "a's leading sizes, then n"),
    ),
    sizes=(
        _TACTIC,
        _i64("a_stride", "between rows; every stride counts elements"),
        _i64("a_group_stride"),
        _i64("a_scale_stride"),
        _i64("a_scale_block_stride"),
        _i64("a_scale_group_stride"),
        _i64("b_stride"),
        _i64("b_group_stride"),
        _i64("b_scale_stride"),
        _i64("b_scale_block_stride"),
        _i64("b_scale_group_stride"),
        _i64("out_stride"),
        _i64("out_group_stride"),
        _DEVICE,
        _i32("layout"),
        _i32("groups"),
        _i32("m"),
        _i32("n"),
        _i32("k"),
        _i32("expected_m", "a hint: live rows of a masked group"),
        _i32("b_prepared", "b is in the low-latency layout [k / 128, n, 128]"),
        _i32("alpha_bits", "a float's bits, used when alpha is NULL; 0 means 1.0"),
        _i32("a_dtype", "FP8 or FP8FNUZ"),
        _i32("out_dtype", "BF16 or FP16"),
        _i32("selector_dtype"),
    ),
)

SORTING = Struct(
    "itfs_sorting_args",
    addresses=(
        _STREAM,
        _input("topk_ids", "[tokens, topk]"),
        _input("topk_weight", "[tokens, topk]"),
        _input("expert_mask", "[experts], or NULL"),
        _output("sorted_token_ids", "int32 [tokens * topk + experts * block_size - min(topk, experts)]"),
        _output("sorted_weights", "float, as long"),
        _output("sorted_expert_ids", "int32, one for each block"),
        _output("num_valid_ids", "int32 [num_valid_count]"),
    ),
    sizes=(
        _i64("topk_ids_stride", "between rows, in elements"),
        _i64("topk_weight_stride"),
        _DEVICE,
        _i32("tokens"),
        _i32("topk"),
        _i32("experts"),
        _i32("block_size"),
        _i32("num_valid_count", "1 or 2"),
        _i32("topk_ids_dtype"),
        _i32("topk_weight_dtype"),
        _i32("expert_mask_dtype"),
    ),
)

ROUTER = Struct(
    "itfs_router_args",
    addresses=(
        _STREAM,
        *_ROUTER_ADDRESSES,
        _output("topk_weight", "floats [tokens, topk], dense, the best first"),
        _output("topk_ids", "int32, likewise"),
    ),
    sizes=(*_ROUTER_SIZES, _DEVICE, _i32("tokens"), _i32("topk"), _i32("experts", "at most 4096")),
)

STRUCTS = {"moe": MOE, "gemm": GEMM, "sorting": SORTING, "router": ROUTER}
ENUMS = (Dtype, Activation, Scores, Layout, Mainloop, Status)
