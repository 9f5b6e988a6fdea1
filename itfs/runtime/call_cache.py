"""Remembers prepared calls, so that arguments like those of an earlier call skip the checks."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeVar

from torch import get_num_threads

from itfs.runtime.calls import chooser
from itfs.runtime.memo import call_cache
from itfs.runtime.shortcuts import matcher

MAX_KEYS = 4096
MAX_VARIANTS = 16  # of optional tensors, shapes, strides, dtypes and devices under one key

Prepared = TypeVar("Prepared")
# The places that the guard can't take, each with None for an absent tensor, or with the place of the
# same tensor given earlier, as when `output` is `hidden_states`.
Skipped = list[tuple[int, int | None]]


class CallCache(Generic[Prepared]):
    """A hit means the same options, and tensors that differ only in their addresses and values.

    That is all that the checks look at, but for addresses. Two sizes and the options make the key.
    The rest is left to torch.compile's guard, which compares it in C++ at a fraction of Python's cost.
    """

    def __init__(self) -> None:
        self.entries: dict[object, list[tuple[Skipped, Callable, Callable, Prepared]]] = call_cache()

    def find(self, tensors: Sequence[Any], *options: object) -> tuple[object, Prepared | None]:
        """The key, and the call if it is known. The first two of `tensors` are never optional."""
        try:
            first, second = tensors[0].numel(), tensors[1].numel()
            key = (chooser.get(), get_num_threads(), first, second, len(tensors), options)
            variants = self.entries.get(key, ())
        except (AttributeError, TypeError, RuntimeError):
            return None, None  # not a plain tensor, or not hashable: the checks will say which
        for skipped, guarded, matches, prepared in variants:
            for place, twin in skipped:
                if tensors[place] is not (None if twin is None else tensors[twin]):
                    break
            else:
                if matches(*guarded(tensors)):
                    return key, prepared
        return key, None

    def add(self, key: object, tensors: Sequence[Any], prepared: Prepared) -> Prepared:
        if len(self.entries) >= MAX_KEYS:
            self.entries.clear()  # unlike dropping the oldest, this needs no lock and no work on a hit
        if key is not None:
            skipped, guarded = _split(tensors)
            older = self.entries.get(key, [])[: MAX_VARIANTS - 1]
            self.entries[key] = [(skipped, guarded, matcher(*guarded(tensors)), prepared), *older]
        return prepared


def _split(tensors: Sequence[Any]) -> tuple[Skipped, Callable]:
    """The skipped places, and a function that picks the tensors at all the others."""
    skipped: Skipped = []
    places: dict[int, int] = {}
    for place, tensor in enumerate(tensors):
        if tensor is None or id(tensor) in places:
            skipped.append((place, places.get(id(tensor))))
        else:
            places[id(tensor)] = place
    return skipped, itemgetter(*places.values()) if len(places) > 1 else itemgetter(slice(1))
