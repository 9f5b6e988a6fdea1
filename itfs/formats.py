"""The weight formats. Python's checks and both compilers read these rows, so this module imports no torch."""

import enum
from dataclasses import dataclass

from itfs.abi import Dtype
from itfs.limits import BLOCK_SIZES


class ScaleShape(enum.IntEnum):
    """Which weights of a matrix may share a scale."""

    TENSOR = 1
    CHANNEL = 2
    BLOCK = 4
    GROUP = 8  # some adjacent columns of one row


@dataclass(frozen=True)
class Format:
    name: str
    dtype: Dtype
    bits: int
    stored: tuple[str, ...]  # the torch dtypes that hold it, the usual one first
    largest: float | None = None  # the magnitude that quantising maps a block's largest weight to
    narrow_input: Dtype = Dtype.NONE  # the activations' type, unless they keep 16 bits
    scale_dtypes: tuple[Dtype, ...] = ()
    scale_shapes: int = 0  # ScaleShapes, ORed: torch 2.11 can't trace a set of flags
    groups: tuple[int, ...] = ()  # the numbers of columns that a group may have
    zero_points: bool = False
    global_scale: bool = False  # one more factor for a whole matrix
    named: bool = False  # a caller must name it, since its dtype doesn't tell
    fp8_on_request: bool = False  # it keeps 16-bit activations unless a16 is False

    @property
    def has_scales(self) -> bool:
        return bool(self.scale_dtypes)

    def takes(self, shape: ScaleShape) -> bool:
        return bool(self.scale_shapes & shape.value)

    @property
    def is_packed(self) -> bool:
        """Whether one element of a tensor holds several weights."""
        return self.bits < 8

    @property
    def size_multiple(self) -> int:
        """The hidden and intermediate sizes are multiples of this, so that rows are 16-byte aligned."""
        return max(128 // self.bits, self.only_group)

    @property
    def only_group(self) -> int:
        """The size of a group, where the format fixes it; else 0."""
        return self.groups[0] if len(self.groups) == 1 else 0

    @property
    def defines(self) -> dict[str, int]:
        """The macros from which kernels/formats/format.h makes `kFormat`."""
        return {
            "ITFS_FORMAT": self.dtype.value,
            "ITFS_FORMAT_BITS": self.bits,
            "ITFS_FORMAT_NARROW_INPUT": self.narrow_input.value,
            "ITFS_FORMAT_SCALE_DTYPES": sum(1 << dtype for dtype in self.scale_dtypes),
            "ITFS_FORMAT_SCALE_SHAPES": self.scale_shapes,
            "ITFS_FORMAT_GROUPS": sum(self.groups),
            "ITFS_FORMAT_ZERO_POINTS": int(self.zero_points),
            "ITFS_FORMAT_GLOBAL_SCALE": int(self.global_scale),
            "ITFS_FORMAT_SIZE_MULTIPLE": self.size_multiple,
        }


_FLOATS = (Dtype.FP32, Dtype.BF16, Dtype.FP16)
_SCALES = (*_FLOATS, Dtype.E8M0), ScaleShape.TENSOR | ScaleShape.CHANNEL | ScaleShape.BLOCK
_MX_SCALES = (Dtype.E8M0,), ScaleShape.GROUP.value, (32,)
_NV_SCALES = (Dtype.FP8,), ScaleShape.GROUP.value, (16,)
_UINT4_SCALES = _FLOATS, ScaleShape.CHANNEL | ScaleShape.GROUP, BLOCK_SIZES
_FP4, _WORDS = ("uint8", "int8", "float4_e2m1fn_x2"), ("int32", "uint32")

FORMATS = {
    row.name: row
    for row in (
        Format("bf16", Dtype.BF16, 16, ("bfloat16",)),
        Format("fp16", Dtype.FP16, 16, ("float16",)),
        Format("fp8", Dtype.FP8, 8, ("float8_e4m3fn",), 448, Dtype.FP8, *_SCALES),
        Format("fp8fnuz", Dtype.FP8FNUZ, 8, ("float8_e4m3fnuz",), 240, Dtype.FP8FNUZ, *_SCALES),
        Format("int8", Dtype.INT8, 8, ("int8",), 127, Dtype.INT8, *_SCALES),
        Format("int4", Dtype.INT4, 4, _WORDS, 7, Dtype.FP8, *_SCALES),
        Format("mxfp4", Dtype.MXFP4, 4, _FP4, 6, Dtype.NONE, *_MX_SCALES, named=True, fp8_on_request=True),
        Format("nvfp4", Dtype.NVFP4, 4, _FP4, 6, Dtype.NONE, *_NV_SCALES, global_scale=True, named=True),
        Format("mxfp8", Dtype.MXFP8, 8, ("float8_e4m3fn",), 448, Dtype.NONE, *_MX_SCALES, named=True),
        Format("uint4", Dtype.UINT4, 4, _WORDS, 7, Dtype.NONE, *_UINT4_SCALES, zero_points=True, named=True),
    )
}
