"""The named ways to quantise a layer. The commands list them before torch is loaded."""

from dataclasses import dataclass

from itfs.formats import FORMATS


@dataclass(frozen=True)
class Mode:
    weights: str  # a format's name
    scales: str | tuple[int, int] = "channel"  # "tensor", "channel", a block's shape or a group (1, G)
    smooth: bool = False
    a16: bool = False
    a8: bool = False  # a16=False, for a format that otherwise keeps 16 bits
    fixed_scale: bool = False  # per_tensor_quant_scale
    input: str | None = None  # the format of hidden_states that is already 8-bit
    zero_point: bool = False
    split: bool = False  # gate and up are quantised apart

    @property
    def multiple(self) -> int:
        """What the hidden and intermediate sizes must be multiples of."""
        group = self.scales[1] if isinstance(self.scales, tuple) and self.scales[0] == 1 else 1
        return max(FORMATS[self.weights].size_multiple, group)

    def fitted(self, size: int) -> int:
        """The least size from `size` on that the mode allows."""
        return size + -size % self.multiple


MODES = {
    "bf16": Mode("bf16"),
    "fp16": Mode("fp16"),
    "fp8": Mode("fp8"),
    "fp8_tensor": Mode("fp8", "tensor"),
    "fp8_split": Mode("fp8", "tensor", split=True),
    "fp8_block": Mode("fp8", (128, 128)),
    "fp8_block64": Mode("fp8", (64, 64)),
    "fp8_block32": Mode("fp8", (32, 32)),
    "fp8_smooth": Mode("fp8", smooth=True),
    "fp8_a16": Mode("fp8", a16=True),
    "fp8_static": Mode("fp8", "tensor", fixed_scale=True),
    "fp8_input": Mode("fp8", input="fp8"),
    "fp8_block_input": Mode("fp8", (128, 128), input="fp8"),
    "fp8fnuz": Mode("fp8fnuz"),
    "fp8fnuz_block": Mode("fp8fnuz", (128, 128)),
    "int8": Mode("int8"),
    "int8_block": Mode("int8", (128, 128)),
    "int8_smooth": Mode("int8", smooth=True),
    "int8_a16": Mode("int8", smooth=True, a16=True),
    "int8_static": Mode("int8", smooth=True, fixed_scale=True),
    "int8_input": Mode("int8", input="int8"),
    "int4": Mode("int4"),
    "int4_block": Mode("int4", (128, 128)),
    "int4_a16": Mode("int4", a16=True),
    "mxfp4": Mode("mxfp4", (1, 32)),
    "mxfp4_a8": Mode("mxfp4", (1, 32), a8=True),
    "nvfp4": Mode("nvfp4", (1, 16), split=True),
    "mxfp8": Mode("mxfp8", (1, 32)),
    "uint4": Mode("uint4", (1, 32)),
    "uint4_zero": Mode("uint4", (1, 32), zero_point=True),
}
