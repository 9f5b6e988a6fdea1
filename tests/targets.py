"""Where a test runs: a device, the architecture whose kernels it uses, and a forced mainloop."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest
import torch

from itfs.abi import Mainloop
from itfs.catalogue import Config
from itfs.runtime.library import Library, find
from itfs.runtime.problem import DEFAULT, Choice, Problem
from tests.emulator import emulate
from tests.ops import layouts


@dataclass(frozen=True)
class Target:
    device: str
    arch: str | None = None  # None: the device's own
    mainloop: Mainloop = Mainloop.AUTO

    @property
    def is_emulated(self) -> bool:
        return self.device == "cpu" and self.arch is not None

    @property
    def name(self) -> str:
        return f"{self.arch or 'gpu'}-{self.mainloop.name.lower()}"

    def put(self, value: Any) -> Any:
        return guarded(value) if self.is_emulated else put(value, self.device)

    def serves(self, problem: Problem) -> bool:
        problem.plan()  # a call that no mainloop serves is a failure, not a skip
        try:
            problem.plan(Choice(self.mainloop))
        except ValueError:
            return False
        return True

    def chooser(self) -> Callable[[Problem], Choice]:
        """Forces the mainloop, and prints each plan, which pytest shows beside a failure."""

        def choose(problem: Problem) -> Choice:
            if not problem.sizes.get("tokens", problem.sizes.get("m")):
                return DEFAULT
            if not self.serves(problem):
                pytest.skip(f"{self.mainloop.name} doesn't serve this call")
            print(problem.plan(Choice(self.mainloop)))
            return Choice(self.mainloop)

        return choose


def planner(weights: str, arch: str) -> Library:
    """The MoE library of any architecture, to ask for plans. It needs no kernel to be compiled."""
    with contextlib.nullcontext() if arch == "cpu" else emulate(arch):
        return find(Config("moe", weights, arch))


def put(value: Any, device: torch.device | str) -> Any:
    """A copy of a case on `device`. Cases are made on the CPU, so every target sees the same numbers."""
    return _copied(value, lambda tensor: tensor.to(device, copy=True))


def guarded(value: Any) -> Any:
    return _copied(value, layouts.guarded)


def _copied(value: Any, copy: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, dict):
        return {name: _copied(item, copy) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_copied(item, copy) for item in value)
    return copy(value) if isinstance(value, torch.Tensor) else value
