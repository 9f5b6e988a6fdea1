"""Building a library: its tools, its failures, its settings and its bytes."""

import shutil

import pytest

import itfs
from itfs.catalogue import Config
from itfs.toolchain.launcher import Launcher
from tests.toolchain.installation import Installation, obey_permissions

MAKE_BUNDLE = """
from pathlib import Path
from itfs.bundle import writer
content = library.find(Config("sorting", "", "cpu")).path.read_bytes()
writer.add(Path("bundle"), {"cpu/sorting": writer.Content(content)})
"""


def test_a_bundle_needs_no_tool_no_source_and_no_writable_folder(site):
    site.run(MAKE_BUNDLE)
    shutil.rmtree(site.root / "templates")
    shutil.rmtree(site.cache)
    for folder in (site.folder, site.folder / "tmp", site.folder / "bundle"):
        folder.chmod(0o555)
    result = site.run(preexec_fn=obey_permissions, PATH="", CXX=None, ITFS_BUNDLE="bundle", ITFS_NO_JIT="1")
    assert result == ("42 cpu", "")


def test_loading_a_bundle_replaces_what_was_found_before(site):
    site.run(MAKE_BUNDLE)
    site.write("kernels/answer.h", "constexpr int kAnswer = 43;")
    assert site.run("print(call()); itfs.load_bundle('bundle'); print(call())")[0] == "43 cpu\n42 cpu"


def test_a_bundle_rebuilt_in_place_is_loaded_anew(site):
    rebuild = f"""
itfs.load_bundle("bundle")
print(call())
Path({str(site.root)!r}, "kernels/answer.h").write_text("constexpr int kAnswer = 43;")
from itfs.toolchain.launcher import Launcher
content = Launcher.of(Config("sorting", "", "cpu")).build().read_bytes()
writer.add(Path("bundle"), {{"cpu/sorting": writer.Content(content)}})
itfs.load_bundle("bundle")
print(call())
"""
    assert site.run(MAKE_BUNDLE + rebuild)[0] == "42 cpu\n43 cpu"


def test_no_jit_names_the_config_and_the_command_even_with_a_warm_cache(site):
    site.call()
    assert "itfs build --config sorting --arch cpu -o DIR" in site.error(ITFS_NO_JIT="1")
    _, err = site.run("library.find(Config('gemm', 'fp8', 'sm_90a', (8, 16)))", 1, ITFS_NO_JIT="1")
    assert "itfs build --tuning FILE -o DIR" in err


def test_a_missing_tool_is_named(site):
    assert "the C++ compiler g++ was not found" in site.error(PATH="", CXX=None)
    assert "/no/nvcc was not found" in site.error("sm_90a", ITFS_NVCC="/no/nvcc")
    assert "/no/cuda/bin/nvcc was not found" in site.error("sm_90a", ITFS_NVCC=None, CUDA_HOME="/no/cuda")


def test_a_missing_nvrtc_names_the_extra(site):
    _, err = site.run("sys.modules['cuda.bindings'] = None; call('sm_90a')", 1, ITFS_CUDA_COMPILER=None)
    assert "NVRTC is not available" in err and "`cuda` extra" in err


@pytest.mark.parametrize(
    ("tool", "script", "cause"),
    [
        ("cxx", "exit 1", "failed with status 1"),
        ("cxx", "exit 0", "wrote nothing"),
        ("cxx", "echo text > launcher.so", "not a shared library"),
        ("nvcc", "exit 1", "failed with status 1"),
        ("nvcc", "touch kernels.cubin", "wrote nothing"),
    ],
)
def test_a_failed_compile_gives_its_output_and_caches_nothing(site, tool, script, cause):
    site.tool(tool, f"printf 'its own \\377 words' >&2; {script}")
    message = site.error("sm_90a" if tool == "nvcc" else "cpu")
    assert cause in message and "its own \ufffd words" in message
    assert site.cached() == [] and not any((site.folder / "tmp").iterdir())


def test_odd_paths_work_and_give_the_same_bytes(site, tmp_path):
    odd = Installation(tmp_path / "a b 'c' \"d\" $(touch e); [é*] 日本")
    assert odd.call("sm_90a") == site.call("sm_90a") == "42 first kernel"
    libraries = {path.read_bytes() for each in (odd, site) for path in each.cache.glob("*.so")}
    assert len(libraries) == 1


@pytest.mark.parametrize(
    "config",
    [
        Config("moe", "1; rm x", "cpu"),
        Config("../moe", "bf16", "cpu"),
        Config("moe", "bf16", "{{7*7}}"),
        Config("gemm", "fp8", "cpu", ("{{7*7}}", 128)),
    ],
)
def test_a_value_outside_the_catalogue_never_reaches_source_code(config):
    with pytest.raises(itfs.Error, match=r"not in the catalogue|no kernels for"):
        Launcher.of(config)


def test_cxx_may_be_a_command_with_arguments(site):
    assert site.call(CXX="g++ -DEXTRA=100") == "142 cpu"


def test_the_debug_log_shows_sources_commands_and_times(site):
    _, err = site.run("call('sm_90a')", ITFS_LOG_LEVEL="debug")
    for expected in ("kernels/body.h", "-arch=sm_90a", "-shared", "cxx took", " ms"):
        assert expected in err


def test_the_dump_folder_keeps_sources_and_binaries_even_after_a_failure(site):
    dumped = site.folder / "dump/sorting-sm_90a"
    site.call("sm_90a", ITFS_DUMP_DIR="dump")
    assert (dumped / "kernels.cubin").read_text() == "first kernel"
    assert (dumped / "launcher.so").read_bytes().startswith(b"\x7fELF")
    site.write("templates/sorting.cpp.jinja", "nonsense for {{ config.arch }}")
    site.error("sm_90a", ITFS_DUMP_DIR="dump")
    assert (dumped / "launcher.cpp").read_text().startswith("nonsense for sm_90a")
