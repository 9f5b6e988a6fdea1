"""The quantisation modes that a model's config.json or --quant can name."""

from dataclasses import dataclass

from itfs.cli.input.json_input import Fields
from itfs.limits import BLOCK_SIZES, MAX_SIZE

_DTYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}
_COMPRESSED_TYPES = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}


@dataclass(frozen=True)
class Quantization:
    """A named mode, and how a checkpoint departs from it."""

    mode: str
    block: tuple[int, int] | None = None
    a16: bool = False

    @property
    def weights(self) -> str:
        return self.mode.partition("_")[0]

    def __str__(self) -> str:
        block = " in {} x {} blocks".format(*self.block) if self.block else ""
        return self.mode + block + (" with 16-bit activations" if self.a16 else "")


def stated_quantizations(config: Fields, outer: Fields, required: bool) -> list[Quantization]:
    """A multimodal model may state them in its text_config or around it."""
    for level in (config, outer):
        if "quantization_config" in level:
            return _quantized(level.section("quantization_config"))
    stating = [(level, key) for level in (config, outer) for key in ("dtype", "torch_dtype") if key in level]
    level, key = stating[0] if stating else (config, "dtype")
    if mode := _DTYPES.get(level.word(key).removeprefix("torch.")):
        return [Quantization(mode)]
    if required:
        raise level.refuse(key, "bfloat16 or float16, unless --quant names the mode")
    return []


def _quantized(config: Fields) -> list[Quantization]:
    method = config.word("quant_method", "fp8", "fbgemm_fp8", "compressed-tensors")
    if method == "compressed-tensors":
        groups = config.section("config_groups")
        if not list(groups):
            raise config.error("config_groups is empty", "config_groups")
        return [_compressed(groups.section(name)) for name in groups]
    if "fmt" in config:
        config.word("fmt", "e4m3", "e4m3fn", "float8_e4m3fn")
    if "weight_block_size" in config:
        return [_in_blocks("fp8", _block(config, "weight_block_size"))]
    return [Quantization("fp8_tensor" if method == "fp8" else "fp8")]


def _compressed(group: Fields) -> Quantization:
    config, a16 = group.section("weights"), "input_activations" not in group
    kind, bits = config.word("type", "float", "int"), config.integer("num_bits", 1, 64)
    if (weights := _COMPRESSED_TYPES.get((kind, bits))) is None:
        raise config.error(
            f"{bits}-bit {kind} weights are not supported, only fp8, int8 and int4", "num_bits"
        )
    if not config.flag("symmetric", default=True):
        raise config.error("weights with zero points are not supported", "symmetric")
    strategy = config.word("strategy", "tensor", "channel", "group", "block")
    if strategy == "block":
        return _in_blocks(weights, _block(config, "block_structure"), a16)
    if strategy == "group":
        raise config.error("scales by group are not supported, only by tensor, channel or block", "strategy")
    return Quantization("fp8_tensor" if (weights, strategy) == ("fp8", "tensor") else weights, a16=a16)


def _block(config: Fields, key: str) -> tuple[int, int]:
    match config.integers(key, 1, MAX_SIZE):
        case [rows, columns] if rows in BLOCK_SIZES and columns in BLOCK_SIZES:
            return rows, columns
    raise config.refuse(key, "[rows, columns], each 32, 64 or 128")


def _in_blocks(weights: str, block: tuple[int, int], a16: bool = False) -> Quantization:
    if block == (128, 128):
        return Quantization(f"{weights}_block", a16=a16)
    return Quantization(weights, block, a16)
