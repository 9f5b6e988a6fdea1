"""From a checked problem to a call that is ready to launch, with the tactic that is chosen for it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from itfs import abi
from itfs.runtime import devices, shortcuts
from itfs.runtime.library import Library
from itfs.runtime.problem import Choice, Problem

Chooser = Callable[[Problem], Choice]

# Picks a problem's tactic, given the operation's own way to do that. It is part of every cache key, so
# replacing it affects no other thread.
chooser: ContextVar[Callable[[Problem, Chooser], Choice]] = ContextVar(
    "chooser", default=lambda problem, usual: usual(problem)
)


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


def launcher(call: Call, struct: abi.Struct, places: Mapping[str, int]) -> Callable[[list[int]], None]:
    """A function that launches `call` given a list of addresses, in which `places` finds each field's."""
    pack, arrange, rest = struct.packer(call.pack(*[0] * len(struct.addresses)) + call.sizes, places)
    run = call.library.launch

    def launch(addresses: list[int]) -> None:
        if status := run(pack(*arrange(addresses + rest))):
            call.library.raise_for(status)

    return launch


def need_grad(*tensors: object) -> bool:
    for tensor in tensors:  # noqa: SIM110 (any() of a generator takes twice as long)
        if getattr(tensor, "requires_grad", False):
            return True
    return False


def choose(problem: Problem, usual: Chooser) -> Choice:
    return chooser.get()(problem, usual)


def choosing(choose: Chooser) -> AbstractContextManager[None]:
    """This thread's calls ask `choose` for their tactics."""
    return _replaced(lambda problem, usual: choose(problem))


@contextmanager
def _replaced(choose: Callable[[Problem, Chooser], Choice]) -> Iterator[None]:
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

    def record(problem: Problem, usual: Chooser) -> Choice:
        seen.append((problem, choose(problem, usual)))
        return seen[-1][1]

    with _replaced(record):
        yield seen
