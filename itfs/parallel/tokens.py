"""Tokens with their routing, and their form on the wire: one row of bytes a token."""

from typing import NamedTuple

import torch
from torch import Tensor

_ROW_ALIGNMENT = 16  # the kernels read the received rows in place


class Tokens(NamedTuple):
    states: Tensor  # [tokens, hidden]
    scales: Tensor  # [tokens, blocks], with no columns when the states are 16-bit
    weights: Tensor  # [tokens, topk]
    ids: Tensor  # [tokens, topk], global

    def chunk(self, start: int, stop: int) -> "Tokens":
        return Tokens(*(part[start:stop] for part in self))

    def pack(self, rows: int) -> Tensor:
        """Returns `rows` rows of bytes; those past the last token are routed nowhere."""
        width = sum(size for _, size in self._layout())
        packed = self.states.new_zeros(rows, width + -width % _ROW_ALIGNMENT, dtype=torch.uint8)
        wire, count = self.unpack(packed), len(self.ids)
        wire.ids[count:].fill_(-1)
        # The clamp keeps an int64 sentinel from wrapping round to a real expert.
        ids = self.ids.clamp(-1, torch.iinfo(torch.int32).max)
        for field, part in zip(wire, self._replace(ids=ids), strict=True):
            field[:count] = part
        return packed

    def unpack(self, packed: Tensor) -> "Tokens":
        """Views rows that were packed from tokens like these."""
        parts, start = [], 0
        for dtype, size in self._layout():
            parts.append(packed[:, start : start + size].view(dtype))
            start += size
        return Tokens(*parts)

    def _layout(self) -> list[tuple[torch.dtype, int]]:
        dtypes = (self.states.dtype, torch.float32, torch.float32, torch.int32)
        return [(dtype, part.shape[1] * dtype.itemsize) for dtype, part in zip(dtypes, self, strict=True)]
