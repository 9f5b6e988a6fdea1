"""From a checked problem to a prepared call, which is cached under its arguments' signature."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from itfs import abi
from itfs.ops import choices
from itfs.ops.problem import Choice, Problem
from itfs.runtime import devices
from itfs.runtime.library import Library

MAX_CACHED_CALLS = 4096

Prepared = TypeVar("Prepared")

# Picks a problem's tactic. It is part of every cache key, so replacing it affects no other thread.
chooser: ContextVar[Callable[[Problem], Choice]] = ContextVar("chooser", default=choices.lookup)


@dataclass(frozen=True, slots=True)
class Call:
    """All of a launch but its addresses."""

    library: Library
    pack: Callable[..., bytes]
    struct_size: int
    stream: Callable[[], int]
    sizes: bytes

    def launch(self, *addresses: int) -> None:
        packed = self.pack(self.struct_size, self.stream(), *addresses) + self.sizes
        if status := self.library.launch(packed):
            self.library.raise_for(status)


def prepare(problem: Problem, choice: Choice, **more_sizes: int) -> Call:
    struct = abi.STRUCTS[problem.op]
    return Call(
        problem.library(choice),
        struct.address_packer.pack,
        struct.size,
        devices.stream_getter(problem.device),
        problem.pack_sizes(choice, **more_sizes),
    )


def lookup(
    cache: dict[Any, Prepared], tensors: Iterable[Any], *options: object
) -> tuple[object, Prepared | None]:
    """The arguments' signature, and the call that is cached under it, if there is one.

    A signature holds all that the checks look at, but addresses, so equal ones pass or fail together.
    Arguments that aren't tensors or can't be hashed have none, and are left to the checks.
    """
    try:
        described = [
            None if t is None else (type(t), t.dtype, t.device, t.shape, t.stride()) for t in tensors
        ]
        key = (chooser.get(), torch.get_num_threads(), options, *described)
        return key, cache.get(key)
    except (AttributeError, TypeError, RuntimeError):
        return None, None


def need_grad(*tensors: object) -> bool:
    for tensor in tensors:  # noqa: SIM110 (any() of a generator takes twice as long)
        if getattr(tensor, "requires_grad", False):
            return True
    return False


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def remember(cache: dict[Any, Prepared], key: object, prepared: Prepared) -> Prepared:
    if len(cache) >= MAX_CACHED_CALLS:
        cache.clear()  # needs no lock and no bookkeeping on a hit, unlike dropping the oldest
    if key is not None:
        cache[key] = prepared
    return prepared


@contextmanager
def choosing(choose: Callable[[Problem], Choice]) -> Iterator[None]:
    token = chooser.set(choose)
    try:
        yield
    finally:
        chooser.reset(token)


@contextmanager
def forced(tactic: int, fixed_n_k: bool = False) -> Iterator[None]:
    """This thread's calls use `tactic`, or raise ValueError if it can't serve them."""
    with choosing(lambda problem: Choice(tactic, fixed_n_k)):
        yield


@contextmanager
def recorded() -> Iterator[list[tuple[Problem, Choice]]]:
    """Lists each kind of call that this thread makes, with the choice that serves it."""
    seen, choose = [], chooser.get()

    def record(problem: Problem) -> Choice:
        seen.append((problem, choose(problem)))
        return seen[-1][1]

    with choosing(record):
        yield seen
