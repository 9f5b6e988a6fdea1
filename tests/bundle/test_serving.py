"""Bundles at work, in processes that have no compiler and no writable cache."""

import ctypes
import itertools
import os
import platform
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from itfs import Error, Gate, MoE, Router, Weights, asm_moe, fp8_gemm, moe_sorting, settings
from itfs.reference import cases
from itfs.runtime import devices, memo
from tests import emulator
from tests.cli.processes import INPUTS, ROOT, contents, itfs, python, sealed
from tests.ops.judge import assert_moe

FORMAT_1 = Path(__file__).with_name("format1")
C_EXAMPLE = ROOT / "examples/c/moe.c"
EM_CUDA, EM_AMDGPU = 190, 224  # ELF machine numbers

SERVER = """
import sys
import itfs
from itfs.reference import cases
from itfs import reference

def forbid_processes(event, arguments):
    assert event not in ("subprocess.Popen", "os.exec", "os.fork", "os.posix_spawn", "os.system"), arguments

sys.addaudithook(forbid_processes)
device = sys.argv[1]
for tokens in (0, 1, 2, 33, 1025, 65_536):
    case = cases.moe_case("fp8_block", tokens=tokens, experts=4, hidden=128, inter=128, device=device)
    got = itfs.asm_moe(**case)
    tail = case | {name: case[name][-64:] for name in ("hidden_states", "topk_ids", "topk_weight")}
    want = reference.moe(**tail)
    assert len(got) == tokens and reference.worst_row_error(got[-64:], want) < reference.moe_bound(tail, want)
    print("served", tokens)
try:
    itfs.asm_moe(**cases.moe_case("int4", device=device))
except itfs.Error as error:
    print(error)
"""


def build(folder, *what):
    itfs("build", *what, "-o", folder)
    return folder


def test_a_model_s_bundle_serves_any_token_count_and_starts_no_compiler(tmp_path, device):
    arch = devices.arch_of(device)
    bundle = build(tmp_path / "built", "--model", INPUTS, "--arch", arch).rename(tmp_path / 'it\'s "moved" ü')
    before = contents(bundle)
    output = python("-c", SERVER, device, **sealed(bundle, tmp_path))
    assert "served 65536" in output
    assert f"itfs build --config moe_int4 --arch {arch}" in output
    assert contents(bundle) == before


def test_a_loaded_library_serves_new_token_counts_after_its_bundle_is_removed(tmp_path, monkeypatch):
    bundle = build(tmp_path / "bundle", "--config", "moe_bf16", "--arch", "cpu")
    case = cases.moe_case(tokens=2)
    want = asm_moe(**case)
    monkeypatch.setenv("ITFS_BUNDLE", str(bundle))
    memo.clear()
    asm_moe(**cases.moe_case(tokens=1))
    shutil.rmtree(bundle)
    assert torch.equal(asm_moe(**case), want)


def test_one_folder_serves_both_vendors(tmp_path, monkeypatch):
    """A stand-in driver records the launches of a real binary, and runs none of them."""
    bundle = build(tmp_path / "bundle", "--model", INPUTS, "--arch", "sm_90a,gfx942")
    drivers = {EM_CUDA: emulator.stand_in("sm_90a"), EM_AMDGPU: emulator.stand_in("gfx942")}
    for name, value in sealed(bundle, tmp_path).items():
        monkeypatch.setenv(name, str(value))
    calls = (
        (asm_moe, cases.moe_case("fp8_block", tokens=1)),
        (asm_moe, cases.moe_case("fp8_block", tokens=4096)),
        (fp8_gemm, cases.gemm_case()),
        (moe_sorting, cases.routing(9, 4, 2) | {"num_experts": 4}),
    )
    for (machine, driver), (operation, case) in itertools.product(drivers.items(), calls):
        driver.launches.clear()
        with devices.override("cpu", driver.arch, driver.path):
            operation(**case)
        assert driver.launches
        for launch in driver.launches:
            assert struct.unpack("<4s14xH", ctypes.string_at(launch.function.image, 20)) == (
                b"\x7fELF",
                machine,
            )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundle holds x86-64 code")
def test_a_bundle_from_the_first_release_still_runs(tmp_path):
    """If this fails, mend the package. Rebuilding the fixture would hide that users' bundles broke."""
    output = itfs("verify", FORMAT_1, **sealed(FORMAT_1, tmp_path))
    assert output.count("on cpu") == 3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundle holds x86-64 code")
def test_the_first_releases_bundle_runs_a_layer_and_refuses_what_it_cannot_compute(tmp_path, monkeypatch):
    case = cases.moe_case()
    w1, w2, *inputs = (case[name] for name in ("w1", "w2", "hidden_states", "topk_weight", "topk_ids"))
    for name, value in sealed(FORMAT_1, tmp_path).items():
        monkeypatch.setenv(name, str(value))
    memo.clear()
    try:
        assert_moe(MoE(Weights(w1), w2, activation=Gate(), routed_scale=1)(*inputs), case)
        for option in ({"routed_scale": 2}, {"activation": Gate(limit=7)}, {"expert_map": torch.arange(8)}):
            with pytest.raises(ValueError, match="newer than this library"):
                MoE(w1, w2, **option)(*inputs)
        for shared in ((w1[:1], w2[:1]), (w1[:1, :128], w2[:1, :, :64])):
            with pytest.raises(ValueError, match="newer than this library"):
                MoE(w1, w2, shared=shared)(*inputs)
        layer, logits = MoE(w1, w2, router=Router(2)), torch.zeros(16, 8)
        assert_moe(layer(*inputs), case)
        with pytest.raises(ValueError, match="newer than this library"):
            layer(inputs[0], logits=logits)
        with pytest.raises(Error, match="has no router"):
            layer.router(logits)
    finally:
        memo.clear()


def test_a_bundle_serves_the_formats_with_groups(tmp_path):
    bundle = build(
        tmp_path / "bundle", "--config", "moe_mxfp4,moe_nvfp4,moe_mxfp8,moe_uint4", "--arch", "cpu"
    )
    assert itfs("verify", bundle, **sealed(bundle, tmp_path)).count("on cpu") == 4


def readelf(*arguments):
    return subprocess.check_output(
        ["readelf", "--wide", *arguments], env=os.environ | {"LC_ALL": "C"}, text=True
    )


def symbols_of_glibc_2_28():
    """This machine's glibc records the release in which each of its symbols first came."""
    loaded = re.findall(r"/\S*/lib(?:c|m|dl|pthread)[.-]\S*", Path("/proc/self/maps").read_text())
    symbols = re.findall(r" \d+ (\w+)@@?GLIBC_2\.(\d+)", readelf("--dyn-syms", *set(loaded)))
    return {name for name, release in symbols if int(release) <= 28} | {"__tls_get_addr"}  # the loader's own


@pytest.mark.parametrize("arch", ["cpu", "sm_90a", "gfx942"])
def test_libraries_need_nothing_but_glibc_2_28(tmp_path, arch):
    libraries = list(build(tmp_path, "--config", "moe_fp8,gemm_fp8,sorting", "--arch", arch).glob("*/*.so"))
    text = readelf("--dynamic", "--dyn-syms", *libraries)
    needed, imported = (
        set(re.findall(p, text)) for p in (r"NEEDED.*\[(.*)\]", r"GLOBAL +DEFAULT +UND (\w+)")
    )
    assert len(libraries) == 3 and imported
    assert needed <= {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0"}
    assert imported <= symbols_of_glibc_2_28()
    assert all(int(release) <= 28 for release in re.findall(r"@GLIBC_2\.(\d+)", text))


def compile_c_example(folder, arch, compiler, *link):
    bundle = build(folder / "bundle", "--config", "moe_bf16", "--arch", arch)
    command = [*compiler, C_EXAMPLE, "-I", bundle, *link, bundle / arch / "moe_bf16.so", "-lm"]
    subprocess.run([*command, "-o", folder / "moe"], check=True)


def test_a_c_program_needs_only_the_bundle(tmp_path):
    compile_c_example(tmp_path, "cpu", ["cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"])
    assert "token 4: error 0." in subprocess.check_output([tmp_path / "moe"], env={}, text=True)


@pytest.mark.gpu
def test_a_c_program_runs_on_an_nvidia_gpu(tmp_path):
    nvcc = settings.nvcc() or shutil.which("nvcc")
    if nvcc is None or torch.version.hip:
        pytest.skip("needs nvcc and an NVIDIA GPU")
    compile_c_example(tmp_path, devices.arch_of(torch.device("cuda")), [nvcc, "-DUSE_CUDA"], "-Xlinker")
    assert "token 4: error 0." in subprocess.check_output([tmp_path / "moe"], text=True)
