"""itfs.Kernel, with real binaries: on the stand-in drivers, which record a launch, and on a GPU."""

import ctypes
import functools
import re
import struct
import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import itfs
from examples import own_kernel
from itfs.bundle import manifest
from itfs.runtime import devices
from itfs.toolchain import amd, nvidia, sources
from itfs.toolchain.targets import vendor_of
from tests.amd import tools
from tests.emulator import stand_in

ARGS = {"out": torch.Tensor, "x": torch.Tensor, "n": ctypes.c_int64, "by": ctypes.c_float}
PTX = b"""
.version 7.0
.target sm_80
.address_size 64
.visible .entry scale(.param .u64 out, .param .u64 x, .param .u64 n, .param .f32 by) { ret; }
"""
SOURCE = (
    b"""
#ifdef __AMDGCN__
#define __global__ __attribute__((global))
struct Index { unsigned x; };
#define blockIdx Index{__builtin_amdgcn_workgroup_id_x()}
#define blockDim Index{__builtin_amdgcn_workgroup_size_x()}
#define threadIdx Index{__builtin_amdgcn_workitem_id_x()}
#endif
extern "C" __global__ void mixed(bool a, double* out, short b, double c, unsigned char d) {
  extern __attribute__((shared)) double last[];
  last[6999] = a + b + c + d;
  if (out) *out = *(volatile double*)&last[6999];
}
"""
    + own_kernel.SOURCE
)
MIXED = {
    "a": ctypes.c_bool,
    "out": torch.Tensor,
    "b": ctypes.c_short,
    "c": ctypes.c_double,
    "d": ctypes.c_uint8,
}
X = torch.ones(8)
SHAPE = {"grid": (1,), "block": (32,)}


@functools.cache
def compiled(arch):
    try:
        with sources.unpacked({"own.cu": SOURCE}, "own") as folder:
            return vendor_of(arch).compiler().compile(folder, "own.cu", arch, []).binary
    except itfs.Error as error:  # there is none, or it is too old
        tools.need(False, f"a compiler for {arch}: {error}")


@pytest.fixture
def gpu(request):
    driver = stand_in(getattr(request, "param", "sm_90a"))
    driver.launches = []
    with devices.override("cpu", driver.arch, driver.path):
        yield driver


@pytest.mark.parametrize("gpu", ["sm_90a", "sm_120", "compute_90", "gfx942"], indirect=True)
def test_the_driver_gets_the_binary_the_shape_and_each_parameter_in_its_place(gpu, tmp_path):
    binary, out = compiled(gpu.arch), torch.ones(3, dtype=torch.float64)[1:]
    (tmp_path / "mixed.bin").write_bytes(binary)
    mixed = itfs.Kernel("mixed", {gpu.arch: tmp_path / "mixed.bin"}, MIXED)
    mixed(True, out, -2, 0.1, 255, grid=(5, 6, 7), block=[8, 2], shared_bytes=56_000)
    mixed(False, out, 0, 0, 0, grid=(0,), block=(1,))
    (launch,) = gpu.launches
    assert (launch.name, launch.grid, launch.block) == ("mixed", (5, 6, 7), (8, 2, 1))
    assert launch.shared_bytes == 56_000
    assert struct.unpack("<?7xQh6xdB", launch.argument) == (True, out.data_ptr(), -2, 0.1, 255)
    assert ctypes.string_at(launch.function.image, len(binary) + 1) == binary + b"\0"


@pytest.mark.parametrize("gpu", ["sm_90a", "gfx942"], indirect=True)
def test_the_example_launches(gpu, monkeypatch):
    def act_as_the_kernel(launch, device):
        out, x, n, by = struct.unpack("<QQqf", launch.argument)
        out, x = ((ctypes.c_float * n).from_address(address) for address in (out, x))
        for i in range(min(n, launch.grid[0] * launch.block[0])):
            out[i] = x[i] * by

    monkeypatch.setattr(gpu, "_start", act_as_the_kernel)
    own_kernel.run({gpu.arch: compiled(gpu.arch)}, "cpu")  # which checks the result


def test_ptx_for_a_later_gpu_of_the_same_family_goes_under_that_family_s_key():
    itfs.Kernel("scale", {"sm_80": PTX.replace(b"sm_80", b"sm_89")}, ARGS)


def test_none_is_a_null_pointer(gpu):
    itfs.Kernel("scale", {"sm_90a": PTX}, ARGS)(X, None, 2**40, 1.5, **SHAPE)
    assert struct.unpack("<QQqf", gpu.launches[0].argument) == (X.data_ptr(), 0, 2**40, 1.5)


@pytest.mark.parametrize(
    ("name", "binaries", "args", "message"),
    [
        ('x"; rm x', {"sm_80": PTX}, ARGS, "name must be"),
        ("scale\n", {"sm_80": PTX}, ARGS, "name must be"),
        ("shift", {"sm_80": PTX}, ARGS, "has no kernel 'shift'; it has ['scale']"),
        ("scale", {}, ARGS, "binaries is empty"),
        ("scale", PTX, ARGS, "binaries must be a dict"),
        ("scale", {"cpu": PTX}, ARGS, "must be among sm_80, sm_89"),
        ("scale", {"gfx942": PTX}, ARGS, "compiled for compute_80, which does not run on gfx942"),
        ("scale", {"sm_80": PTX.replace(b"sm_80", b"sm_90")}, ARGS, "compiled for compute_90"),
        ("scale", {"sm_80": "no/such.cubin"}, ARGS, "can't read 'no/such.cubin'"),
        ("scale", {"sm_80": 7}, ARGS, "must be a path or bytes"),
        ("scale", {"sm_80": b""}, ARGS, "is not a whole cubin, PTX or HSACO"),
        ("scale", {"sm_80": sys.executable}, ARGS, "is not a whole cubin, PTX or HSACO"),
        ("scale", {"gfx942": b"__CLANG_OFFLOAD_BUNDLE__"}, ARGS, "--no-gpu-bundle-output"),
        ("scale", {"sm_80": PTX}, {**ARGS, "n": int}, "args['n'] must be torch.Tensor or a ctypes number"),
        ("scale", {"sm_80": PTX}, {**ARGS, "n": ctypes.c_int * 2}, "args['n'] must be"),
        ("scale", {"sm_80": PTX}, {**ARGS, "n": ctypes.c_int32}, "sizes [8, 8, 4, 4] in bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_declaration_is_refused(name, binaries, args, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        itfs.Kernel(name, binaries, args)


@pytest.mark.parametrize(("arch", "other"), [("sm_90a", "sm_80"), ("sm_100", "sm_120"), ("gfx942", "gfx950")])
def test_a_real_binary_is_checked_before_any_driver_sees_it(arch, other):
    binary = compiled(arch)
    with pytest.raises(ValueError, match=f"compiled for {arch.rstrip('a')}, which does not run on {other}"):
        itfs.Kernel("scale", {other: binary}, ARGS)
    with pytest.raises(ValueError, match=re.escape("it has ['mixed', 'scale']")):
        itfs.Kernel("shift", {arch: binary}, ARGS)
    with pytest.raises(ValueError, match=re.escape("have [1, 8, 2, 8, 1]")):
        itfs.Kernel("mixed", {arch: binary}, ARGS)
    for size in range(4, len(binary), 97):
        with pytest.raises(ValueError, match="is not a whole"):
            itfs.Kernel("scale", {arch: binary[:size]}, ARGS)


@pytest.mark.parametrize(
    ("values", "shape", "message"),
    [
        ((X, X, 8), {}, "takes 4 arguments"),
        ((X, X.data_ptr(), 8, 1.0), {}, "x must be a tensor or None"),
        ((X, X, 8.5, 1.0), {}, "n must be a Python number that fits int64_t"),
        ((X, X, 8, X[0]), {}, "by must be a Python number"),
        ((X, X, 2**63, 1.0), {}, "n must fit int64_t"),
        ((X, X, 8, 1e39), {}, "by must fit float"),
        ((X, X.to("meta"), 8, 1.0), {}, "out on cpu, x on meta"),
        ((None, None, 8, 1.0), {}, "got no tensor"),
        ((X, X, 8, 1.0), {"grid": 4}, "grid must be a tuple"),
        ((X, X, 8, 1.0), {"grid": (1, 65536)}, "grid must hold integers"),
        ((X, X, 8, 1.0), {"block": (0,)}, "block must hold integers from 1"),
        ((X, X, 8, 1.0), {"block": (64, 32)}, "at most 1024 threads"),
        ((X, X, 8, 1.0), {"shared_bytes": -1}, "shared_bytes must be"),
    ],
)
def test_a_bad_call_is_refused_before_the_launch(gpu, values, shape, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        itfs.Kernel("scale", {"sm_90a": PTX}, ARGS)(*values, **{**SHAPE, **shape})
    assert gpu.launches == []


def test_the_drivers_refusal_comes_back_in_its_words(gpu):
    with pytest.raises(itfs.Error, match="1000000 bytes of shared memory"):
        itfs.Kernel("scale", {"sm_90a": PTX}, ARGS)(X, X, 8, 1.0, **SHAPE, shared_bytes=10**6)


def test_a_device_without_a_binary_is_named():
    with pytest.raises(ValueError, match="has binaries for sm_90a, but its tensors are on cpu"):
        itfs.Kernel("scale", {"sm_90a": PTX}, ARGS)(X, X, 8, 1.0, **SHAPE)


def test_a_bundle_serves_the_kernel_that_was_added_and_no_other(gpu, tmp_path, monkeypatch):
    itfs.Kernel("scale", {"sm_80": PTX, "sm_90a": PTX}, ARGS).build(tmp_path)
    for variable, value in {"ITFS_BUNDLE": str(tmp_path), "ITFS_NO_JIT": "1", "PATH": ""}.items():
        monkeypatch.setenv(variable, value)
    itfs.Kernel("scale", {"sm_90a": PTX}, ARGS)(X, X, 8, 1.0, **SHAPE)
    assert len(gpu.launches) == 1
    with pytest.raises(itfs.Error, match=r"is in no bundle.*build\(DIR\)"):
        itfs.Kernel("scale", {"sm_90a": PTX + b"// changed"}, ARGS)(X, X, 8, 1.0, **SHAPE)


def test_a_kernel_keeps_the_name_that_earlier_bundles_hold_it_under(tmp_path):
    """If this fails, mend the package: users' bundles would no longer serve their kernels."""
    itfs.Kernel("scale", {"sm_80": PTX}, ARGS).build(tmp_path)
    assert manifest.read(tmp_path).libraries == ["sm_80/kernel_scale_2bf391fff096597a"]


@pytest.mark.gpu
def test_on_a_gpu_a_kernel_follows_the_current_stream():
    arch = devices.arch_of(torch.device("cuda"))
    mixed = itfs.Kernel("mixed", {arch: compiled(arch)}, MIXED)
    out, graph = torch.zeros(1, dtype=torch.float64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mixed(True, out, -2, 0.5, 255, grid=(1,), block=(1,), shared_bytes=56_000)
    assert out.item() == 0
    graph.replay()
    assert out.item() == 254.5


@pytest.mark.gpu
def test_on_a_gpu_the_example_runs():
    try:
        (amd.Hiprtc if torch.version.hip else nvidia.Nvrtc)()  # the example knows no other compiler
    except itfs.Error as error:
        pytest.skip(str(error))
    subprocess.run([sys.executable, "-m", "examples.own_kernel"], cwd=sources.root(), check=True)


def test_a_tensor_without_memory_and_a_tracer_are_refused(gpu):
    kernel, freed = itfs.Kernel("scale", {"sm_90a": PTX}, ARGS), X.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x must have memory of its own"):
        kernel(X, freed, 8, 2.0, **SHAPE)
    with pytest.raises(RuntimeError, match="can't be recorded"):
        make_fx(lambda x: kernel(x, x, 8, 2.0, **SHAPE))(X)
    assert not gpu.launches
