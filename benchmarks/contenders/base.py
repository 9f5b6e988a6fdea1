"""What a contender is, and what it may ask of the machine."""

import copy
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Run = Callable[[int], torch.Tensor]  # takes the number of a copy of the weights


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[Any], Run]  # given a case, does what a server does once, when it loads a model
    modes: tuple[str, ...] = ()  # empty: all
    needs: tuple[str, ...] = ()
    by_default: bool = True
    takes: Callable[[Any], bool] = lambda cell: True  # of the cells in its modes
    context: Callable[[], AbstractContextManager] = nullcontext  # surrounds `prepare` and every run
    # Those of a cell's kernels that need no GPU to be built. Each has a method `build`.
    kernels: Callable[[Any], Sequence[Any]] = lambda cell: ()


def copies_of(prepared: Any, count: int) -> list[Any]:
    """Of weights that a peer has put in an order of its own."""
    return [prepared, *(copy.deepcopy(prepared) for _ in range(count - 1))]


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    has: frozenset[str]
    vllm: Path | None


def _find_vllm(folder: Path | None) -> Path | None:
    if folder is None:
        spec = importlib.util.find_spec("vllm")
        return Path(spec.origin).parent if spec and spec.origin else None
    for package in (folder / "vllm", folder):
        if (package / "model_executor").is_dir():
            return package.resolve()
    raise ValueError(f"--vllm must be vLLM's package folder or an unpacked wheel, got {folder}")


def inspect_machine(device: str | None, vllm_folder: Path | None) -> Machine:
    vllm = _find_vllm(vllm_folder)
    if device == "cpu" or (device is None and not torch.cuda.is_available()):
        return Machine("cpu", f"CPU, {torch.get_num_threads()} threads", frozenset({"cpu"}), None)
    is_nvidia = torch.version.hip is None
    found = {
        "nvidia": is_nvidia,
        "hopper": is_nvidia and torch.cuda.get_device_capability()[0] == 9,
        "vllm": is_nvidia and vllm is not None,
        "humming": is_nvidia and importlib.util.find_spec("humming") is not None,
        "flashinfer": is_nvidia and importlib.util.find_spec("flashinfer") is not None,
        "aiter": not is_nvidia and importlib.util.find_spec("aiter") is not None,
    }
    return Machine("cuda", torch.cuda.get_device_name(), frozenset(k for k, v in found.items() if v), vllm)
