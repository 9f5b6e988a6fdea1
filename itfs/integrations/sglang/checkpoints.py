"""Parameters for checkpoints of compressed-tensors, GPTQ and AWQ.

SGLang's own methods refuse some of these, and transpose the others for Marlin. Ours are in itfs's layout
from the start, and each tensor is converted as it arrives, so updates and moves of experts need nothing more.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from itfs.integrations.sglang.layouts import PROJECTIONS, Layout
from itfs.ops.checks import FLOATS
from itfs.ops.packing import pack_nibbles, unpack_awq, unpack_nibbles

_FP8 = torch.float8_e4m3fn
_WHOLE = 0  # a block's side that spans the matrix


@dataclass(frozen=True)
class Part:
    """One of a projection's tensors: its name in the checkpoint, and how to make it [rows, columns]."""

    name: str
    dtype: torch.dtype
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor


@dataclass(frozen=True)
class Scheme:
    values: Part
    scale: Part
    block: tuple[int, int]  # the rows and columns that share a scale
    packed: int = 1  # weights in each element of `values`
    format: str | None = None
    zero_point: Part | None = None
    global_scale: Part | None = None
    a16: bool = True
    unused: list[str] = field(default_factory=list)  # a model's loader needs a place for every tensor
    alias: str | None = None  # another name under which a model's loader may bring `values`


def compressed_tensors(layer: Any, weights: Any, inputs: Any, stored_as: str) -> Scheme:
    """`weights` and `inputs` are the library's QuantizationArgs."""
    if weights.actorder in ("group", "dynamic"):
        raise ValueError("its columns are in activation order (actorder: group)")
    blocks = {"tensor": (_WHOLE, _WHOLE), "channel": (1, _WHOLE), "block": weights.block_structure}
    block = tuple(blocks.get(weights.strategy) or (1, weights.group_size))
    kind, packed = f"{weights.type}{weights.num_bits}", stored_as == "pack-quantized"
    unused = ["weight_shape"] if packed else []
    if inputs is not None and inputs.dynamic is not True:
        unused.append("input_global_scale" if block[1] == 16 else "input_scale")
    common: dict[str, Any] = {"block": block, "unused": unused}
    exponents, floats = Part("weight_scale", torch.uint8), Part("weight_scale", torch.float32)

    if kind == "int4" and packed:
        zeros = Part("weight_zero_point", torch.uint8, lambda packed_rows: unpack_nibbles(packed_rows.T).T)
        values, scale = Part("weight_packed", torch.int32), Part("weight_scale", layer.params_dtype)
        zero_point = None if weights.symmetric else zeros
        return Scheme(values, scale, packed=8, format="uint4", zero_point=zero_point, **common)
    if kind == "float4" and block == (1, 16):
        values, scale = Part("weight_packed", torch.uint8), Part("weight_scale", _FP8)
        divisor = Part("weight_global_scale", torch.float32, lambda scale: 1 / scale.float())
        return Scheme(values, scale, packed=2, format="nvfp4", global_scale=divisor, **common)
    if kind == "float4":
        name, alias = ("weight", "weight_packed") if layer.serves_fused_mxfp4 else ("weight_packed", "weight")
        return Scheme(Part(name, torch.uint8), exponents, packed=2, format="mxfp4", alias=alias, **common)
    if kind == "float8" and stored_as == "mxfp8-quantized":
        return Scheme(Part("weight", _FP8), exponents, format="mxfp8", **common)
    if kind == "float8":
        return Scheme(Part("weight", _FP8), floats, a16=inputs is None, **common)
    if kind == "int8" and weights.symmetric:
        values = Part("weight_packed", torch.int8, _signed_bytes) if packed else Part("weight", torch.int8)
        return Scheme(values, floats, a16=inputs is None, **common)
    symmetry = "symmetric" if weights.symmetric else "asymmetric"
    raise ValueError(f"it has no {symmetry} {kind} weights stored as {stored_as}")


def gptq(layer: Any, config: dict[str, Any]) -> Scheme:
    if config.get("desc_act"):
        raise ValueError("its columns are in activation order (desc_act: true)")
    offset = 0 if config.get("checkpoint_format") == "gptq_v2" else 1  # the first format stores one less
    zeros = Part("qzeros", torch.uint8, lambda packed: (unpack_nibbles(packed).T + offset) & 0xF)
    unused = ["g_idx", "qzeros"] if config["sym"] else ["g_idx"]
    return _int4(layer, config, torch.t, None if config["sym"] else zeros, unused)


def awq(layer: Any, config: dict[str, Any]) -> Scheme:
    if not config["zero_point"] or config.get("version", "gemm").lower() != "gemm":
        raise ValueError('it reads AWQ only with zero points, in the version "gemm"')
    zeros = Part("qzeros", torch.uint8, unpack_awq)
    return _int4(layer, config, _awq_words, zeros, [])


def create_parameters(layer: Any, scheme: Scheme, weight_loader: Callable[..., None]) -> Layout:
    if layer.with_bias:
        raise ValueError("it reads no biases from this kind of checkpoint")
    w13_block, w2_block = (_create_projection(layer, name, scheme, weight_loader) for name in PROJECTIONS)
    return Layout(
        scheme.values.name,
        scheme.scale.name,
        scheme.zero_point.name if scheme.zero_point else None,
        scheme.global_scale.name if scheme.global_scale else None,
        scheme.format,
        (w13_block, w2_block),
        scheme.a16,
    )


def _create_projection(
    layer: Any, prefix: str, scheme: Scheme, weight_loader: Callable[..., None]
) -> list[int] | None:
    """Returns the block that shares a scale on this rank, or None for scales by tensor or channel."""
    hidden, inter = layer.hidden_size, layer.intermediate_size_per_partition
    rows, columns, split_axis = (inter, hidden, 0) if prefix == "w13" else (hidden, inter, 1)
    halves = 2 if prefix == "w13" and layer.moe_runner_config.is_gated else 1
    one_each = (2,) if halves == 2 else ()

    def add(part: Part, shape: tuple[int, ...], kind: str) -> None:
        parameter = _parameter(layer, f"{prefix}_{part.name}", shape, part.dtype)
        parameter.quant_method = kind  # tells SGLang's loader how to split the tensor
        parameter.weight_loader = _converting(weight_loader, part)

    # A block that straddles two ranks becomes several, each with the same scale.
    block, ranks = list(scheme.block), 1 if layer.use_presharded_weights else layer.moe_tp_size
    if ranks > 1 and block[split_axis]:
        block[split_axis] = math.gcd(block[split_axis], inter)

    add(scheme.values, (halves * rows, columns // scheme.packed), "group")
    for part in filter(None, (scheme.scale, scheme.zero_point)):
        if not block[0]:
            add(part, one_each, "tensor")
        elif not block[1]:
            add(part, (halves * rows, 1), "channel")
        else:
            side = block[split_axis]
            finer = _repeated(part, scheme.block[split_axis] // side, split_axis, ranks * inter // side)
            add(finer, (halves * math.ceil(rows / block[0]), math.ceil(columns / block[1])), "group")
    if scheme.global_scale:
        add(scheme.global_scale, one_each, "tensor")
    for name in scheme.unused:
        _parameter(layer, f"{prefix}_{name}").weight_loader = lambda *_, **__: None
    if scheme.alias:
        _parameter(layer, f"{prefix}_{scheme.alias}").weight_loader = _redirected(
            layer, f"{prefix}_{scheme.values.name}"
        )
    return block if all(block) else None


def _int4(
    layer: Any,
    config: dict[str, Any],
    convert: Callable[[Tensor], Tensor],
    zeros: Part | None,
    unused: list[str],
) -> Scheme:
    if config["bits"] != 4:
        raise ValueError(f"it reads GPTQ and AWQ with 4 bits, not {config['bits']}")
    values, scale = Part("qweight", torch.int32, convert), Part("scales", layer.params_dtype, torch.t)
    block = (1, max(config["group_size"], _WHOLE))  # -1 stands for whole rows
    return Scheme(values, scale, block, packed=8, format="uint4", zero_point=zeros, unused=unused)


def _signed_bytes(packed: Tensor) -> Tensor:
    return (packed.contiguous().view(torch.uint8) ^ 0x80).view(torch.int8)  # stored with an offset of 128


def _awq_words(packed: Tensor) -> Tensor:
    return pack_nibbles(unpack_awq(packed)).view(torch.int32)


def _repeated(part: Part, repeats: int, axis: int, length: int) -> Part:
    if repeats == 1:
        return part
    return Part(
        part.name,
        part.dtype,
        lambda t: part.convert(t).repeat_interleave(repeats, axis).narrow(axis, 0, length),
    )


def _parameter(
    layer: Any, name: str, shape: tuple[int, ...] = (1,), dtype: torch.dtype = torch.float32
) -> Any:
    data = torch.zeros((layer.num_local_experts, *shape), dtype=dtype)
    layer.register_parameter(name, torch.nn.Parameter(data, requires_grad=False))
    return getattr(layer, name)


def _converting(weight_loader: Callable[..., None], part: Part) -> Callable[..., None]:
    def load(param: Any, loaded_weight: Tensor, *args: Any, **options: Any) -> None:
        tensor = part.convert(loaded_weight)
        # SGLang would cast it, which turns packed or 8-bit numbers into others.
        if tensor.dtype != part.dtype and not {tensor.dtype, part.dtype} <= set(FLOATS):
            raise ValueError(
                f"The experts' {part.name} must be {part.dtype}, as the checkpoint's "
                f"quantization_config says, got {tensor.dtype}."
            )
        weight_loader(param, tensor, *args, **options)

    return load


def _redirected(layer: Any, name: str) -> Callable[..., None]:
    def load(param: Any, *args: Any, **options: Any) -> None:
        getattr(layer, name).weight_loader(getattr(layer, name), *args, **options)

    return load
