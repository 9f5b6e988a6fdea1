"""Fixtures that run one test body on every target that is present.

`device` is the CPU, then the GPU. `target` adds each mainloop of the GPU, forced in turn; for a test
marked `portable` it also adds the kernels of other GPUs, emulated on the CPU or forced as PTX.
"""

import contextlib
import os
from collections.abc import Iterator

import pytest
import torch

from itfs.abi import Mainloop
from itfs.runtime import calls, devices
from tests import emulator
from tests.targets import Target

MARKERS = {
    "gpu": "needs a real GPU",
    "ptx": "runs the kernels of other NVIDIA GPUs on this one, as PTX",
    "emulated": "runs GPU kernels on the CPU",
    "portable": "small enough to run on the emulated and PTX targets too",
    "smoke": "a quick pass through every kernel, for compute-sanitizer",
    "large": "needs 20 GB of GPU memory",
}
PTX_ARCHS = ("compute_90", "compute_80")
PORTABLE_MAINLOOPS = (Mainloop.STREAM, Mainloop.STAGED)


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "target" not in metafunc.fixturenames or _parametrizes_target(metafunc):
        return
    targets = [pytest.param(Target("cpu"), id="cpu")]
    gpus = [(Target("cuda", None, loop), [pytest.mark.gpu]) for loop in Mainloop]
    if metafunc.definition.get_closest_marker("portable"):
        for loop in PORTABLE_MAINLOOPS:
            gpus += [(Target("cuda", arch, loop), [pytest.mark.gpu, pytest.mark.ptx]) for arch in PTX_ARCHS]
            gpus += [(Target("cpu", arch, loop), [pytest.mark.emulated]) for arch in emulator.ARCHS]
        for loop in (Mainloop.STREAM, Mainloop.TILE):
            gpus += [(Target("cpu", "sm_90a", loop), [pytest.mark.emulated])]
    targets += [pytest.param(target, id=target.name, marks=marks) for target, marks in gpus]
    metafunc.parametrize("target", targets, indirect=True)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("ptx") and (torch.version.hip or torch.cuda.get_device_capability() < (9, 0)):
        pytest.skip("needs an NVIDIA GPU of compute capability 9.0 or later")
    if item.get_closest_marker("large") and torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of free GPU memory")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")])
def device(request: pytest.FixtureRequest) -> torch.device:
    return torch.empty(0, device=request.param).device


@pytest.fixture
def target(request: pytest.FixtureRequest) -> Iterator[Target]:
    target = request.param
    with contextlib.ExitStack() as stack:
        if target.is_emulated:
            stack.enter_context(emulator.emulate(target.arch))
        elif target.arch:
            stack.enter_context(devices.override(target.device, target.arch))
        stack.enter_context(calls.choosing(target.chooser()))
        yield target


def _parametrizes_target(metafunc: pytest.Metafunc) -> bool:
    return any("target" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
