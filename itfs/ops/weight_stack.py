"""itfs.Weights: a stack of matrices that knows what its bytes mean."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from itfs.ops import checks, packing
from itfs.ops.storage import Hints, Parts, Storage, block_of, format_named, row_bytes, storage_of
from itfs.runtime import tracing

_NAMES = Parts(*Parts._fields)
_CHUNK_ELEMENTS = 2**24  # bounds the float32 temporaries, whatever the number of experts
_WORDS = (torch.int32, torch.uint32)


class Weights:
    """Matrices [E, R, C] with their scales. It holds the caller's tensors, and copies none.

    `interleaved`: even rows are the gate's and odd rows up's. `split_scales`: the two halves were
    quantised apart, so each has its own scales. docs/api/weights.md describes every format.
    """

    def __init__(
        self,
        values: Tensor,
        scale: Tensor | None = None,
        *,
        format: str | None = None,
        block_shape: Sequence[int] | None = None,
        zero_point: Tensor | None = None,
        global_scale: Tensor | None = None,
        interleaved: bool = False,
        split_scales: bool = False,
    ) -> None:
        self._parts = Parts(values, scale, zero_point, global_scale)
        storage = storage_of(_NAMES, self._parts, Hints(format, block_shape, interleaved, split_scales))
        row_bytes("values", values)
        if zero_point is not None and not (is_compiling() or tracing.needs_operator(zero_point)):
            _check_zero_points(zero_point)
        # A format that the dtype tells is left unnamed, so that 16-bit weights may be cast.
        block = None if block_shape is None else (int(block_shape[0]), int(block_shape[1]))
        self._hints = Hints(format if storage.format.named else None, block, interleaved, split_scales)

    @property
    def values(self) -> Tensor:
        return self._parts.values

    @property
    def scale(self) -> Tensor | None:
        return self._parts.scale

    @property
    def zero_point(self) -> Tensor | None:
        return self._parts.zero_point

    @property
    def global_scale(self) -> Tensor | None:
        return self._parts.global_scale

    @property
    def block_shape(self) -> tuple[int, int] | None:
        """The rows and columns that share a scale; None unless they are blocks or groups."""
        block = self._storage().block
        return block if block[1] else None

    @property
    def interleaved(self) -> bool:
        return self._hints.interleaved

    @property
    def split_scales(self) -> bool:
        return self._hints.split_scales or self._storage().split_scales

    @property
    def format(self) -> str:
        return self._storage().format.name

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._storage().shape)

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __repr__(self) -> str:
        return f"Weights({self.format}, {list(self.shape)}, {self.device})"

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, experts: slice) -> "Weights":
        """A view of a range of experts, such as one rank's."""
        if not isinstance(experts, slice) or experts.step not in (None, 1):
            raise TypeError(f"Weights takes a range of experts, as in w[2:4], got {experts!r}.")
        return self._map(lambda part: (part.view(len(self), -1) if len(part) > len(self) else part)[experts])

    def to(self, device: torch.device | str | int) -> "Weights":
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device must be a torch.device or its name, got {device!r}.")
        return self._map(lambda part: part.to(device))

    @torch.no_grad()
    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The matrices that are meant, with their rows in the stored order."""
        if dtype not in (*checks.FLOATS, torch.float64):
            raise TypeError(f"dtype must be {checks.one_of((*checks.FLOATS, torch.float64))}, got {dtype!r}.")
        storage = self._storage()
        result = torch.empty(storage.shape, dtype=dtype, device=self.device)
        for expert, matrix in enumerate(result):
            matrix.copy_(
                packing.decoded(storage, self._parts, expert, torch.promote_types(dtype, torch.float))
            )
        return result

    @staticmethod
    @torch.no_grad()
    def quantize(
        w: Tensor, format: str, block_shape: Sequence[int] | None = None, zero_point: bool = False
    ) -> "Weights":
        """Rounds [E, R, C] to a format. Where it leaves a choice, scales are by channel or `block_shape`."""
        checks.is_tensor("w", w)
        checks.dtype("w", w, (*checks.FLOATS, torch.float64))
        checks.rank("w", w, "experts", "rows", "columns")
        checks.not_shuffled("w", w)
        row = format_named(format)
        if not w.numel() or w.shape[2] % row.size_multiple:
            raise ValueError(
                f"w must have experts, rows and a multiple of {row.size_multiple} columns for {format}, "
                f"got {list(w.shape)}."
            )
        if checks.flag("zero_point", zero_point) and not row.zero_points:
            raise ValueError(f"zero_point must be False with {format} weights, which have none.")
        if block_shape is not None and not row.has_scales:
            raise ValueError(f"block_shape must be None with {format} weights, which have none.")
        block = (1, row.only_group) if block_shape is None else block_of(row, w.shape[2], block_shape)
        step = max(1, _CHUNK_ELEMENTS // w[0].numel())
        chunks = [packing.encoded(chunk, row, block, zero_point) for chunk in w.split(step)]
        parts = Parts(*(None if each[0] is None else _cat(each, 0) for each in zip(*chunks, strict=True)))
        return _from(parts, Hints(format, block_shape))

    @staticmethod
    @torch.no_grad()
    def join(gate: "Weights", up: "Weights") -> "Weights":
        """w1 from its two halves, each with its own scales. It copies them."""
        halves = []
        for name, half in (("gate", gate), ("up", up)):
            if not isinstance(half, Weights):
                raise TypeError(f"{name} must be an itfs.Weights, got {type(half).__name__}.")
            storage = half._storage()
            if storage.interleaved or storage.split_scales or storage.split_global_scale:
                raise ValueError(f"{name} must be one projection, got weights that hold a gate and an up.")
            halves.append(half._outline())
        if halves[0] != halves[1]:
            raise ValueError(f"up must be like gate, which is {halves[0]}, got {halves[1]}.")
        shape, stored = (len(gate), *gate._storage().grid), gate.values.dtype

        def joined(pair: Sequence[Tensor | None], shape: Sequence[int], absent: int) -> Tensor | None:
            given = [part for part in pair if part is not None]
            if not given:
                return None
            return _cat(
                [(torch.full_like(given[0], absent) if p is None else p).view(shape) for p in pair], 1
            )

        parts = Parts(
            _cat([half.values.view(stored).flatten(2) for half in (gate, up)], 1),
            joined((gate.scale, up.scale), shape, 1),
            joined((gate.zero_point, up.zero_point), shape, 8),
            joined((gate.global_scale, up.global_scale), (len(gate), 1), 1),
        )
        return _from(parts, Hints(gate.format, gate.block_shape, split_scales=parts.scale is not None))

    @staticmethod
    @torch.no_grad()
    def from_gptq(
        qweight: Tensor, scales: Tensor, qzeros: Tensor | None, g_idx: Tensor | None = None
    ) -> "Weights":
        """uint4 from 4-bit GPTQ: qweight [E, K/8, N], scales [E, K/G, N] and qzeros [E, K/G, N/8]."""
        _check_int4_checkpoint(qweight, scales, qzeros, "K / 8", "N")
        inputs = 8 * qweight.shape[1]
        group = _checked_group(scales, qzeros, len(qweight), inputs, qweight.shape[2])
        if g_idx is not None:
            checks.is_tensor("g_idx", g_idx)
            checks.shape("g_idx", g_idx, [len(qweight), inputs], [inputs])
            if (g_idx != torch.arange(inputs, device=g_idx.device) // group).any():
                raise ValueError("g_idx must put the groups in order: GPTQ with desc_act is not supported.")
        # GPTQ stores each zero point less one, in four bits.
        zeros = None if qzeros is None else (packing.unpack_nibbles(qzeros) + 1) & 0xF
        return _uint4(qweight.mT.contiguous(), scales, zeros)

    @staticmethod
    @torch.no_grad()
    def from_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> "Weights":
        """uint4 from AWQ's "gemm" form: qweight [E, K, N/8], scales [E, K/G, N], qzeros [E, K/G, N/8]."""
        checks.is_tensor("qzeros", qzeros)
        _check_int4_checkpoint(qweight, scales, qzeros, "K", "N / 8")
        experts, inputs, outputs = len(qweight), qweight.shape[1], 8 * qweight.shape[2]
        _checked_group(scales, qzeros, experts, inputs, outputs)
        values = qweight.new_empty(experts, outputs, inputs // 8, dtype=torch.int32)
        for matrix, words in zip(values, qweight, strict=True):
            matrix.copy_(packing.pack_nibbles(packing.unpack_awq(words)).view(torch.int32))
        return _uint4(values, scales, packing.unpack_awq(qzeros).mT)

    def _storage(self) -> Storage:
        return storage_of(_NAMES, self._parts, self._hints)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Weights":
        return _from(Parts(*(None if part is None else change(part) for part in self._parts)), self._hints)

    def _outline(self) -> str:
        storage = self._storage()
        rows, columns = (size or "all" for size in storage.block)
        scales = f" with {storage.scale_dtype.name} scales for {rows} rows by {columns} columns"
        return f"{self.format} {list(self.shape)} on {self.device}{scales * storage.format.has_scales}"


def _from(parts: Parts, hints: Hints) -> Weights:
    return Weights(**parts._asdict(), **hints._asdict())


def _cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """As bytes, since torch can't join its narrowest types."""
    return torch.cat([tensor.contiguous().view(torch.uint8) for tensor in tensors], dim).view(
        tensors[0].dtype
    )


def _check_zero_points(zero_point: Tensor) -> None:
    """Only on the CPU: on a GPU, reading them would synchronise."""
    if zero_point.is_cpu and zero_point.numel() and (largest := int(zero_point.max())) > 15:
        raise ValueError(f"zero_point must hold one value from 0 to 15 in each byte, got {largest}.")


def _check_int4_checkpoint(qweight: Tensor, scales: Tensor, qzeros: Tensor | None, *axes: str) -> None:
    checks.same_device({"qweight": qweight, "scales": scales, "qzeros": qzeros}, ["qweight", "scales"])
    checks.dtype("qweight", qweight, _WORDS)
    checks.rank("qweight", qweight, "experts", *axes)
    checks.dtype("scales", scales, checks.FLOATS)
    checks.rank("scales", scales, "experts", "K / G", "N")
    if qzeros is not None:
        checks.dtype("qzeros", qzeros, _WORDS)


def _checked_group(scales: Tensor, qzeros: Tensor | None, experts: int, inputs: int, outputs: int) -> int:
    row = format_named("uint4")
    if not inputs or inputs % row.size_multiple:
        raise ValueError(f"qweight must hold a multiple of {row.size_multiple} inputs, got {inputs}.")
    groups = [group for group in dict.fromkeys((*row.groups, inputs)) if inputs % group == 0]
    why = f" for 4-bit weights with {inputs} inputs in groups of {checks.one_of(groups)}"
    checks.shape("scales", scales, *([experts, inputs // group, outputs] for group in groups), why=why)
    if qzeros is not None:
        checks.shape("qzeros", qzeros, [experts, scales.shape[1], outputs // 8], why=" to match scales")
    return inputs // scales.shape[1]


def _uint4(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Weights:
    """Zero points that are all 8 are dropped, so that the kernels need not read them."""
    zero_point = None if zeros is None or bool((zeros == 8).all()) else zeros.mT.contiguous()
    return Weights(values, scales.mT.contiguous(), format="uint4", zero_point=zero_point)
