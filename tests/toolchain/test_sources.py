"""Which edits of the real sources make a binary or a tuning entry stale, and which fail to compile."""

import shutil
import subprocess

import pytest

from itfs.catalogue import Config
from itfs.toolchain import constants, sources
from itfs.toolchain.kernels import Binary, Kernels
from itfs.toolchain.launcher import Launcher
from itfs.toolchain.targets import flags_of, switches_of

ARCHS = ("sm_80", "sm_90a", "gfx942")


@pytest.fixture
def root(tmp_path, monkeypatch):
    for folder in sources.INCLUDE_FOLDERS:
        shutil.copytree(sources.root() / folder, tmp_path / folder)
    monkeypatch.setattr(sources, "root", lambda: tmp_path)
    monkeypatch.setattr(Kernels, "binary", lambda kernels: Binary(kernels.source_hash, "", bytes))
    return tmp_path


def binary_hashes():
    return {arch: Kernels(Config("moe", "fp8", arch)).source_hash for arch in ARCHS}


def build_ids():
    return [Launcher.of(Config("moe", "fp8", arch)).build_id for arch in (*ARCHS, "cpu")]


def test_comments_change_no_binary_and_no_build_id(root):
    before = binary_hashes(), build_ids()
    for path in [*root.glob("*/**/*.h"), *root.glob("*/*.cu"), *root.glob("*/*.jinja")]:
        path.write_text(
            "// It's new.\n\n/* And\n   so is this. */\n" + path.read_text().replace("// ", "// So: ")
        )
    assert (binary_hashes(), build_ids()) == before


@pytest.mark.parametrize(
    ("name", "old", "stale"),
    [
        ("tile/consumer.h", "namespace itfs {", {"sm_90a"}),
        ("bulk/params.h", "namespace itfs {", {"sm_90a"}),
        ("arch/hopper.h", "namespace itfs {", {"sm_90a"}),
        ("moe.cu", "ITFS_KERNEL(itfs_sort_rows", {"sm_90a"}),
        ("arch/nvidia.h", "namespace itfs {", {"sm_80", "sm_90a"}),
        ("arch/amd.h", "namespace itfs {", {"gfx942"}),
        ("stream/kernel.h", "namespace itfs {", set(ARCHS)),
    ],
)
def test_an_edit_makes_stale_the_binaries_that_compile_it_and_no_others(root, name, old, stale):
    before, path = binary_hashes(), root / "kernels" / name
    path.write_text(path.read_text().replace(old, f"int added; {old}"))
    assert {arch for arch, digest in binary_hashes().items() if digest != before[arch]} == stale


def test_text_in_a_string_is_no_comment():
    code = b'f("a // b", \'"\'); // gone\n#if ON\n#ifdef X\nkept\n#endif\n#else\ngone\n#endif'
    assert (
        sources.live_code(code, {"ON": 1}) == b'f("a // b", \'"\');\n#if ON\n#ifdef X\nkept\n#endif\n#endif'
    )


@pytest.mark.parametrize(
    ("defines", "edit", "message"),
    [
        ({"ITFS_FORMAT": 99}, (b"", b""), "each format needs its branch"),
        ({}, (b"kActivationCount = ", b"kActivationCount = 1 + "), "each activation needs its branch"),
    ],
)
def test_an_unknown_format_or_activation_does_not_compile(defines, edit, message):
    if not shutil.which("clang-22"):
        pytest.skip("needs clang-22")
    config = Config("moe", "int8", "gfx942")
    files = dict(Kernels(config).files)
    files[constants.NAME] = files[constants.NAME].replace(*edit)
    command = [
        "clang-22",
        "-x",
        "hip",
        "--offload-device-only",
        "--offload-arch=gfx942",
        "-nogpulib",
        "-nogpuinc",
    ]
    command += ["-fsyntax-only", "-Ikernels", *flags_of(switches_of(config.arch) | config.defines | defines)]
    with sources.unpacked(files, "unknown") as folder:
        result = subprocess.run([*command, "kernels/moe.cu"], cwd=folder, capture_output=True, text=True)
    assert result.returncode and message in result.stderr
