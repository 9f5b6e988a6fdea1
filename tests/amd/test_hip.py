"""The HIP driver layer against HIP's real headers, compiler and runtime, and against the stand-in."""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import itfs
from itfs import abi, settings
from itfs.catalogue import Config
from itfs.reference import cases
from itfs.runtime import library
from itfs.toolchain import render, sources
from itfs.toolchain.targets import flags_of, switches_of
from tests.amd import tools
from tests.emulator import Edit, emulate
from tests.ops import exact
from tests.ops.judge import assert_exact

CALL = """
import ctypes, sys, itfs
from itfs.reference import cases
from itfs.runtime import devices
loaded = [ctypes.CDLL(path) for path in sys.argv[1:]]
with devices.override("cpu", "gfx942"):
    try:
        itfs.moe_sorting(**cases.routing(2, 2, 1), num_experts=2)
    except itfs.Error as error:
        print(error)
"""


def compile_declarations(*edits):
    folders = [root / "include" for root in (settings.rocm_path(), Path("/opt/rocm"), Path("/usr")) if root]
    headers = next((folder for folder in folders if (folder / "hip/hip_runtime_api.h").is_file()), None)
    tools.need(headers, "HIP's headers")
    files = sources.snapshot("launcher/driver/hip.h", render.HEADER_TEMPLATE)
    files["itfs.h"] = render.render(files, render.HEADER_TEMPLATE, render.header_values()).encode()
    for edit in edits:
        files[edit.file] = edit.apply(files[edit.file])
    command = ["g++", "-std=c++17", "-O1", "-c", "-D__HIP_PLATFORM_AMD__", "-I.", "-Ilauncher", "-Ikernels"]
    command += [
        *flags_of(switches_of("gfx942")),
        f"-I{headers}",
        Path(__file__).with_name("declarations.cpp"),
    ]
    with sources.unpacked(files, "declarations") as folder:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_our_declarations_are_hips():
    result = compile_declarations()
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hipSetDevice, int, int)", "hipSetDevice, int, long)", "static assertion failed: hipSetDevice"),
        ("kEnd = 3", "kEnd = 0", "a key of the launch protocol differs"),
    ],
)
def test_a_wrong_declaration_does_not_compile(old, new, message):
    assert message in compile_declarations(Edit("launcher/driver/hip.h", old, new)).stderr


@pytest.mark.emulated
def test_a_launcher_built_by_hipcc_runs(monkeypatch):
    monkeypatch.setenv("CXX", tools.program("hipcc"))
    case, want = exact.moe_case("bf16", tokens=3)
    with emulate("gfx942"):
        assert_exact(itfs.asm_moe(**case), want)
        assert b"clang" in library.find(Config("moe", "bf16", "gfx942")).path.read_bytes()


def error_of_a_call(*preloaded):
    """In a new process, since a launcher binds its runtime once."""
    hidden = {**os.environ, "HIP_VISIBLE_DEVICES": "-1", "ROCR_VISIBLE_DEVICES": "-1"}
    command = [sys.executable, "-c", CALL, *preloaded]
    return subprocess.check_output(command, env=hidden, cwd=sources.root(), text=True)


def test_the_real_runtime_with_no_gpu_gives_a_clear_error():
    tools.need(ctypes.util.find_library("amdhip64"), "the HIP runtime")
    message = error_of_a_call()
    assert message.startswith("no AMD GPU can be used") and "HIP error" in message


@pytest.mark.skipif(bool(torch.version.hip), reason="torch loads its own runtime first")
def test_the_runtime_that_is_already_loaded_wins(tmp_path):
    command = ["g++", "-shared", "-x", "c++", "/dev/null", "-Wl,-soname,libamdhip64.so.6"]
    subprocess.check_call([*command, "-o", tmp_path / "empty.so"])
    assert "it has no hipGetErrorString" in error_of_a_call(tmp_path / "empty.so")


@pytest.mark.emulated
def test_a_call_runs_on_its_own_device_and_stream_and_restores_the_current_device():
    routing = cases.routing(2, 2, 1)
    with emulate("gfx942") as gpu:
        outputs = itfs.moe_sorting(**routing, num_experts=2)
        inputs = [routing["topk_ids"].data_ptr(), routing["topk_weight"].data_ptr(), 0]
        addresses = abi.SORTING.address_packer.pack(
            abi.SORTING.size, 0x5EA, *inputs, *(tensor.data_ptr() for tensor in outputs)
        )
        sizes = {"tokens": 2, "topk": 1, "experts": 2, "block_size": 32, "num_valid_count": 2}
        sizes |= {"topk_ids_dtype": abi.Dtype.INT32, "topk_weight_dtype": abi.Dtype.FP32}
        sorting = library.find(Config("sorting", "", "gfx942"))
        sorting.raise_for(sorting.launch(addresses + abi.SORTING.pack_sizes(device=1, **sizes)))
        with pytest.raises(itfs.Error, match="hipSetDevice: invalid device ordinal"):
            sorting.raise_for(sorting.launch(addresses + abi.SORTING.pack_sizes(device=5, **sizes)))
    assert [(launch.function.device, launch.stream) for launch in gpu.launches] == [(0, 0), (1, 0x5EA)]
    assert gpu.current_device == 0
