"""From a checked problem to a call that is ready to launch, with the tactic that is chosen for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from itfs import abi
from itfs.ops import choices
from itfs.ops.problem import Choice, Problem
from itfs.runtime import devices, shortcuts
from itfs.runtime.library import Library

# Picks a problem's tactic. It is part of every cache key, so replacing it affects no other thread.
chooser: ContextVar[Callable[[Problem], Choice]] = ContextVar("chooser", default=choices.lookup)


@dataclass(frozen=True, slots=True)
class Call:
    """All of a launch but its addresses: `call.launch(call.pack(call.stream(), *addresses))`."""

    library: Library
    pack: Callable[..., bytes]
    stream: Callable[[], int]
    sizes: bytes
    on_cpu_target: bool

    def launch(self, addresses: bytes) -> None:
        if status := self.library.launch(addresses + self.sizes):
            self.library.raise_for(status)


def prepare(problem: Problem, choice: Choice, **more_sizes: int) -> Call:
    struct = abi.STRUCTS[problem.op]
    return Call(
        problem.library(choice),
        partial(struct.address_packer.pack, struct.size),
        shortcuts.stream_getter(problem.device),
        problem.pack_sizes(choice, **more_sizes),
        devices.arch_of(problem.device) == "cpu",
    )


def need_grad(*tensors: object) -> bool:
    for tensor in tensors:  # noqa: SIM110 (any() of a generator takes twice as long)
        if getattr(tensor, "requires_grad", False):
            return True
    return False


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
