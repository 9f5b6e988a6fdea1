"""Turns weights that AITER has shuffled back into rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from itfs.formats import FORMATS
from itfs.ops import checks

_LAYOUTS = ((16, 16), (16, 32), (32, 16), (32, 32))
_INT4 = checks.stored(FORMATS["int4"])
_DTYPES = (*checks.HALVES, *checks.BYTES, *_INT4, torch.uint8, torch.float4_e2m1fn_x2)
_CHUNK_WORDS = 2**22  # bounds the temporaries, whatever the number of experts


@torch.no_grad()
def from_aiter(
    w: Tensor, layout: Sequence[int] = (16, 16), *, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor:
    """A row-major copy of what AITER's shuffle_weight returned for these arguments, gate rows first.

    int32 is taken as AITER's int4, and repacked.
    """
    checks.is_tensor("w", w)
    checks.dtype("w", w, _DTYPES)
    if getattr(w, "is_shuffled", None) is False:
        raise ValueError("w must be shuffled, got weights that are row-major already (is_shuffled is False).")
    if not isinstance(layout, tuple | list) or tuple(layout) not in _LAYOUTS:
        raise ValueError(
            f"layout must be {checks.one_of([str(known) for known in _LAYOUTS])}, got {layout!r}."
        )
    if checks.flag("is_guinterleave", is_guinterleave) and w.dtype in _INT4:
        raise ValueError("is_guinterleave must be False for int4, which AITER doesn't shuffle that way.")
    # A tile is layout[0] rows by 16 bytes. Only the interleaving shuffle takes its width from the layout.
    width = layout[1] * w.element_size() if is_guinterleave else 16
    halves = 2 if checks.flag("gate_up", gate_up) and is_guinterleave else 1
    rows = halves * layout[0]
    if w.ndim < 2 or w.shape[-2] % rows or w.shape[-1] * w.element_size() % width or not w.numel():
        raise ValueError(
            f"w must be [..., rows, columns] in whole tiles of {rows} rows by {width} bytes, "
            f"got {list(w.shape)}."
        )
    across = w.shape[-1] * w.element_size() // width
    tiles = w.contiguous().view(torch.uint8).view(-1, w.shape[-2] // rows, halves, across, layout[0], width)
    plain = tiles.permute(0, 2, 1, 4, 3, 5).clone(memory_format=torch.contiguous_format).view(-1)
    if w.dtype in _INT4:
        for words in plain.view(-1, 4).split(_CHUNK_WORDS):
            words.copy_(_nibbles_in_order(words))
    result: Any = plain.view(w.dtype).view(w.shape)
    result.is_shuffled = False  # so that a second conversion is refused
    return result


def _nibbles_in_order(words: Tensor) -> Tensor:
    """Of a word's four bytes, AITER keeps the even columns in the first two, and the odd in the others."""
    even, odd = words[:, :2], words[:, 2:]
    return torch.stack((even & 0xF | odd << 4, even >> 4 | odd & 0xF0), dim=2).flatten(1)
