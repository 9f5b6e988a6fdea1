"""Remembers prepared calls, so that arguments like those of an earlier call skip the checks."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeVar

import torch

from itfs.ops.calls import chooser
from itfs.runtime.library import call_cache
from itfs.runtime.shortcuts import matcher

MAX_KEYS = 4096
MAX_VARIANTS = 8  # of shapes, strides, dtypes and devices under one key

Prepared = TypeVar("Prepared")


class CallCache(Generic[Prepared]):
    """A hit means the same options, and tensors of the same dtypes, devices, shapes and strides.

    That is all that the checks look at, but for addresses. Two sizes and the options make the key.
    The rest is left to torch.compile's guard, which compares it in C++ at a fraction of Python's cost.
    """

    def __init__(self) -> None:
        self.entries: dict[object, list[tuple[Callable, Callable, Prepared]]] = call_cache()

    def find(self, tensors: Sequence[Any], *options: object) -> tuple[object, Prepared | None]:
        """The key, and the call if it is known. The first two of `tensors` are never optional."""
        try:
            sizes = tensors[0].numel(), tensors[1].numel()
            key = (chooser.get(), torch.get_num_threads(), sizes, options, *map(type, tensors))
            variants = self.entries.get(key, ())
        except (AttributeError, TypeError, RuntimeError):
            return None, None  # not a plain tensor, or not hashable: the checks will say which
        for present, matches, prepared in variants:
            if matches(*present(tensors)):
                return key, prepared
        return key, None

    def add(self, key: object, tensors: Sequence[Any], prepared: Prepared) -> Prepared:
        if len(self.entries) >= MAX_KEYS:
            self.entries.clear()  # unlike dropping the oldest, this needs no lock and no work on a hit
        if key is not None:
            present = itemgetter(*(i for i, tensor in enumerate(tensors) if tensor is not None))
            older = self.entries.get(key, [])[: MAX_VARIANTS - 1]
            self.entries[key] = [(present, matcher(*present(tensors)), prepared), *older]
        return prepared
