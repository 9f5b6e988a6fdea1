"""Remembers prepared calls, so that arguments like those of an earlier call skip the checks."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeVar

from torch import get_num_threads
from torch._C import _len_torch_dispatch_stack

from itfs.runtime.calls import chooser
from itfs.runtime.memo import call_cache
from itfs.runtime.shortcuts import matcher

MAX_KEYS = 4096
MAX_VARIANTS = 16  # of optional tensors, shapes, strides, dtypes and devices under one key

Prepared = TypeVar("Prepared")
# The guard can't take an absent tensor, nor one given twice, as when `output` is `hidden_states`.
Absent = list[int]
Twins = list[tuple[int, int]]


class CallCache(Generic[Prepared]):
    """A hit means the same options, and tensors that differ only in their addresses and values.

    That is all that the checks look at, but for addresses. Two sizes and the options make the key.
    The rest is left to torch.compile's guard, which compares it in C++ at a fraction of Python's cost.
    No call is found while a tracer is active, so an operation need ask `tracing` only after a miss.
    """

    def __init__(self) -> None:
        self.entries: dict[object, list[tuple[Absent, Twins, Callable, Callable, Prepared]]] = call_cache()

    def find(
        self, tensors: Sequence[Any], options: object, has_shapes: bool = False
    ) -> tuple[Any, Prepared | None]:
        """A known call, with `distinct(tensors)`; or else the key to add it by, and None.

        The first two of `tensors` are never optional. If `options` already tell the weights' shapes, the
        second's size is left to the guard.
        """
        if _len_torch_dispatch_stack():
            return None, None  # the guard sees every other tracer, but not make_fx
        try:
            first, second = tensors[0].numel(), has_shapes or tensors[1].numel()
            key = (chooser.get(), get_num_threads(), first, second, len(tensors), options)
            variants = self.entries.get(key, ())
        except (AttributeError, TypeError, RuntimeError):
            return None, None  # not a plain tensor, or not hashable: the checks will say which
        for absent, twins, guarded, matches, prepared in variants:
            for place in absent:
                if tensors[place] is not None:
                    break
            else:
                if (not twins or _are_twins(tensors, twins)) and matches(*(given := guarded(tensors))):
                    return given, prepared
        return key, None

    def add(self, key: object, tensors: Sequence[Any], prepared: Prepared) -> Prepared:
        if len(self.entries) >= MAX_KEYS:
            self.entries.clear()  # unlike dropping the oldest, this needs no lock and no work on a hit
        if key is not None:
            absent, twins, guarded = _split(tensors)
            older = self.entries.get(key, [])[: MAX_VARIANTS - 1]
            self.entries[key] = [(absent, twins, guarded, matcher(*guarded(tensors)), prepared), *older]
        return prepared


def distinct(tensors: Sequence[Any]) -> Sequence[Any]:
    """Those that are present, each once."""
    return _split(tensors)[2](tensors)


def _are_twins(tensors: Sequence[Any], twins: Twins) -> bool:
    for place, earlier in twins:  # noqa: SIM110 (all() of a generator takes twice as long)
        if tensors[place] is not tensors[earlier]:
            return False
    return True


def _split(tensors: Sequence[Any]) -> tuple[Absent, Twins, Callable]:
    """The places that the guard can't take, and a function that picks the tensors at all the others."""
    absent, twins, places = Absent(), Twins(), dict[int, int]()
    for place, tensor in enumerate(tensors):
        if tensor is None:
            absent.append(place)
        elif places.setdefault(id(tensor), place) != place:
            twins.append((place, places[id(tensor)]))
    return absent, twins, itemgetter(*places.values()) if len(places) > 1 else itemgetter(slice(1))
