"""The shipped binaries: used while fresh, and never after."""

import json
import os

import pytest

from itfs.catalogue import shipped_configs
from itfs.errors import Error
from itfs.toolchain import amd, binaries, nvidia, sources

KERNEL = {
    "kernels/k.cu": b'#include "inner/twice.h"\n'
    b'extern "C" __attribute__((global)) void doubled(float* x) { *x = twice(*x); }\n',
    "kernels/inner/twice.h": b"static __attribute__((device)) float twice(float x) { return FACTOR * x; }\n",
}
COMPILERS = [
    (nvidia.Nvrtc, "sm_90a"),
    (nvidia.Nvrtc, "compute_80"),
    (nvidia.Nvcc, "sm_80"),
    (amd.Clang, "gfx950"),
    (amd.Hiprtc, "gfx942"),
]


def test_a_fresh_binary_needs_no_kernel_compiler(site):
    site.binaries()
    assert site.call("sm_90a", ITFS_NVCC="/no/nvcc") == "42 first kernel"
    entry = json.loads((site.root / "cubins/sm_90a/manifest.json").read_text())["sorting"]
    assert entry["compiler"] == "nvcc 1.2" and "-std=c++17" in entry["flags"]


def test_a_stale_or_damaged_binary_fails_the_check_and_is_not_used(site):
    site.binaries()
    assert "built by nvcc 1.2, not NVRTC 12.9" in site.binaries("--check", status=1)
    assert "stale" in site.binaries("--check", status=1, ITFS_KERNEL_FLAGS="-DX")

    site.write("kernels/body.h", "other kernel")
    assert "sm_90a sorting: stale" in site.binaries("--check", status=1)
    assert site.call("sm_90a") == "42 other kernel"

    site.write("kernels/body.h", "first kernel")
    site.write("cubins/sm_90a/sorting.cubin.xz", "junk")
    assert "sm_90a sorting: damaged" in site.binaries("--check", status=1)
    assert site.call("sm_90a") == "42 first kernel"


def test_a_fresh_binary_is_skipped_and_a_changed_one_is_embedded_anew(site):
    site.binaries()
    assert site.call("sm_90a") == "42 first kernel"
    site.tool("nvcc", '[ "$1" = --version ] || echo recompiled > kernels.cubin')
    site.binaries()
    assert site.call("sm_90a") == "42 recompiled"

    manifest = site.root / "cubins/sm_90a/manifest.json"
    manifest.write_text(manifest.read_text().replace("nvcc (unknown version)", nvidia.RELEASE_COMPILER))
    runs = site.runs("nvcc")
    assert site.binaries() == site.binaries("--check") == "1 of 1 binaries are fresh"
    assert site.runs("nvcc") == runs


def test_a_sample_has_every_architecture_and_every_config_and_no_more_than_that_takes():
    known = shipped_configs()
    sample = binaries.sample_of(known)
    archs, names = {config.arch for config in known}, {config.name for config in known}
    assert ({config.arch for config in sample}, {config.name for config in sample}) == (archs, names)
    assert len(sample) < len(archs) + len(names)


def test_a_sample_fails_on_bytes_that_the_sources_do_not_give(site):
    compiler = '[ "$1" = --version ] && echo "release 1.2" || echo $TEXT > kernels.cubin'
    site.tool("nvcc", compiler)
    site.binaries(TEXT="shipped")
    code = (
        "from itfs.toolchain import binaries, nvidia; nvidia.RELEASE_COMPILER = 'nvcc 1.2'\n"
        "sys.exit(binaries.main(['--arch', 'sm_90a', '--config', 'sorting', '--sample']))"
    )
    assert "sorting: differs" in site.run(code, status=1, TEXT="other")[0]
    assert "sorting: the same bytes" in site.run(code, TEXT="shipped")[0]


def test_a_failed_kernel_fails_the_command(site):
    site.tool("nvcc", "echo its own words; exit 1")
    assert "its own words" in site.binaries(status=1)
    assert not (site.root / "cubins").exists()


@pytest.mark.parametrize(("kind", "arch"), COMPILERS)
def test_a_real_compiler_repeats_its_bytes_and_reports_errors(kind, arch, tmp_path, monkeypatch):
    try:
        compiler = kind()
    except Error as error:
        if os.environ.get("CI") and kind in (nvidia.Nvrtc, amd.Clang):
            raise
        pytest.skip(str(error))

    def compile_with(factor):
        with sources.unpacked(KERNEL, "k") as folder:
            return compiler.compile(folder, "kernels/k.cu", arch, [f"-DFACTOR={factor}"])

    first = compile_with(2)
    assert first.binary.startswith(b"//" if arch.startswith("compute") else b"\x7fELF")
    if kind is not amd.Hiprtc:  # which builds nothing that is shipped
        odd = tmp_path / "a b 'é'"
        odd.mkdir()
        monkeypatch.setattr("tempfile.tempdir", str(odd))
        (tmp_path / "kernels/inner").mkdir(parents=True)
        (tmp_path / "kernels/inner/twice.h").write_text("#error a header from the working directory\n")
        monkeypatch.chdir(tmp_path)
        assert compile_with(2).binary == first.binary
        if not arch.startswith("compute"):
            used = (amd if kind is amd.Clang else nvidia).resources(first.log)["doubled"]
            assert used["registers"] > 0 and used["spills"] == 0
    with pytest.raises(Error, match=r"twice\.h.*undeclared_name"):
        compile_with("undeclared_name")
