"""`itfs build`, `precompile`, `verify` and `cache`, as real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

from itfs import catalogue
from itfs.bundle import manifest, writer
from itfs.cli import batch, building, main
from itfs.errors import Error
from itfs.tuning import file as tuning_file
from tests.cli.processes import INPUTS, compiler, contents, environment, itfs, python

BUILD_SORTING = ("build", "--config", "sorting", "--arch", "cpu", "-o")
GEMMS = INPUTS / "gemms.jsonl"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    itfs(*BUILD_SORTING, folder)
    return folder


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


@pytest.fixture
def requested(monkeypatch):
    """The libraries that a command line asks for."""

    def run(*arguments):
        seen = set()
        monkeypatch.setattr(batch, "build", lambda configs, *rest: seen.update(configs))
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return {f"{config.arch}/{config.name}" for config in seen}

    return run


def test_a_model_needs_its_weights_libraries_and_on_gfx942_the_native_fp8_too(requested):
    assert requested("build", "--model", INPUTS, "--arch", "sm_90a,gfx942", "-o", "b") == {
        *("sm_90a/moe_fp8", "sm_90a/gemm_fp8", "sm_90a/sorting"),
        *("gfx942/moe_fp8", "gfx942/gemm_fp8", "gfx942/sorting", "gfx942/moe_fp8fnuz", "gfx942/gemm_fp8fnuz"),
    }


def test_options_add_libraries(requested):
    build = ("build", "--arch", "cpu", "-o", "b")
    assert "cpu/moe_int8" in requested(*build, "--model", INPUTS, "--quant", "int8_smooth")
    assert requested(*build, "--config", "moe_int4", "sorting") == {"cpu/moe_int4", "cpu/sorting"}
    assert requested(*build, "--config", "moe_int4, SORTING") == {"cpu/moe_int4", "cpu/sorting"}
    assert len(requested(*build, "--all", "--arch", "sm_80")) == len(
        catalogue.configs("cpu") + catalogue.configs("sm_80")
    )


@pytest.mark.parametrize(
    "flags",
    [
        ("--config_file", GEMMS, "--expert_parallel", 4, "--num_threads", 2),
        ("--config-file", GEMMS, "--expert-parallel-size", 4, "--num-threads", 2),
        ("--config_file", GEMMS, "--ep", 4),
    ],
)
def test_precompile_takes_fastdeploy_s_flags(requested, flags):
    assert requested("precompile", *flags) >= {f"{arch}/gemm_fp8" for arch in building.local_archs()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("build", "-o", "b"), "Say what to build"),
        (("build", "--all"), "--output"),
        (("build", "--all", "--tp", "2", "-o", "b"), "give --model too"),
        (("build", "--all", "--arch", "sm_70", "-o", "b"), "'sm_70' is not one of"),
        (("build", "--all", "--arch", "", "-o", "b"), "'' is not one of"),
        (("build", "--config", "1; rm x", "-o", "b"), "is not one of"),
        (("build", "--model", "absent.json", "-o", "b"), "absent.json: No such file"),
        (("build", "--model", INPUTS, "--tp", "0", "-o", "b"), "--tp"),
        (("build", "--model", INPUTS, "--tp", "3", "-o", "b"), "config.json, line 8"),
        (("build", "--all", "--tuning", GEMMS, "-o", "b"), "not a usable tuning file"),
        (("build", "--all", "-o", GEMMS), "is a file"),
        (("precompile",), "deep_gemm_pre_compile_config.jsonl"),
        (("precompile", "--config_file", GEMMS, "--num_threads", "0"), "--num_threads"),
        (("precompile", "--config_file", GEMMS, "--ep", "61", "-o", "b"), "gemms.jsonl, line 3"),
        (("verify", ".", "--hashes-only", "--require-run"), "can't go with"),
        (("verify", "."), "is not a bundle"),
        (("bench", "--model", INPUTS, "--device", "tpu"), "--device tpu is not here"),
        (("bench", "--model", INPUTS, "--tokens", "1,x"), "--tokens"),
        (("tune", "--model", INPUTS, "-o", "absent/tuning.json"), "not a writable folder"),
        (("tune", "-o", "tuning.json"), "Say what to tune"),
        (("tune", "--gemm", "64x128", "--tp", 2, "-o", "tuning.json"), "give --model too"),
        (("tune", "--gemm", "64", "-o", "tuning.json"), "is not NxK"),
        (("tune", "--gemm", "0x128", "-o", "tuning.json"), "N must be a multiple of 8"),
        (("tune", "--gemm", "64x24", "-o", "tuning.json"), "K must be a multiple of 16"),
        (("matrix", "--show", "-f", "absent.csv"), "absent.csv"),
    ],
)
def test_a_user_s_mistake_exits_2_and_writes_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert (result.exit_code, cause in result.output) == (2, True), result.output
    assert not list(tmp_path.iterdir())


def test_the_same_inputs_give_the_same_bytes_in_any_folder(original, tmp_path):
    odd = tmp_path / 'it\'s "here" & $(there) {{7*7}} ünï'
    odd.mkdir()
    itfs(*BUILD_SORTING, odd / "bundle", ITFS_CACHE_DIR=odd / "cache", TMPDIR=odd, cwd=odd)
    assert contents(odd / "bundle") == contents(original)
    assert set(contents(original)) == {"manifest.json", "itfs.h", "cpu/sorting.so"}


def test_a_rerun_builds_only_what_is_missing(original, bundle, tmp_path):
    cold = {"ITFS_CACHE_DIR": tmp_path / "cache", "CXX": compiler(tmp_path, "echo compiled; exit 1")}
    assert "(unchanged)" in itfs(*BUILD_SORTING, bundle, **cold)
    (bundle / "cpu/sorting.so").write_bytes(b"damaged")
    assert "compiled" in itfs(*BUILD_SORTING, bundle, **cold, status=1)
    assert "(unchanged)" not in itfs(*BUILD_SORTING, bundle)
    assert contents(bundle) == contents(original)


def test_a_library_from_other_sources_is_replaced_and_a_user_s_is_kept(original, bundle):
    writer.add(bundle, {"cpu/sorting": writer.Content(b"old", "0" * 16), "cpu/mine": writer.Content(b"mine")})
    itfs(*BUILD_SORTING, bundle)
    assert manifest.read(bundle).checked_path("cpu/mine").read_bytes() == b"mine"
    assert contents(bundle / "cpu") == contents(original / "cpu") | {"mine.so": b"mine"}


def test_a_rerun_mends_a_damaged_manifest_and_names_what_it_left_out(original, bundle):
    writer.add(bundle, {"cpu/mine": writer.Content(b"mine")})
    os.truncate(bundle / "manifest.json", 50)
    damaged = (bundle / "manifest.json").read_bytes()
    output = itfs(*BUILD_SORTING, bundle)
    assert "until added again: cpu/mine.so" in output
    assert contents(bundle) == contents(original) | {"cpu/mine.so": b"mine", "manifest.json.bak": damaged}
    assert "Building" not in output  # the progress bar, which has no place in a log


def test_another_program_s_manifest_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    assert "not a valid bundle manifest" in itfs(*BUILD_SORTING, tmp_path, status=2)
    assert contents(tmp_path) == {"manifest.json": b'{"name": "an app"}'}


def test_a_cross_built_bundle_names_its_libraries_processor(bundle, tmp_path):
    library = bytearray((bundle / "cpu/sorting.so").read_bytes())
    library[18:20] = (243).to_bytes(2, "little")
    (tmp_path / "riscv.so").write_bytes(library)
    script = (
        f'[ "$1" = -dumpmachine ] && exec echo riscv64-linux-gnu; exec cp {tmp_path}/riscv.so launcher.so'
    )
    cross, folder = (
        {"CXX": compiler(tmp_path, script), "ITFS_CACHE_DIR": tmp_path / "cache"},
        tmp_path / "cross",
    )
    itfs(*BUILD_SORTING, folder, **cross)
    assert manifest.read(folder).host == "riscv64"

    assert "is for riscv64 hosts" in itfs(*BUILD_SORTING, folder, status=2)
    assert "builds for riscv64" in itfs(*BUILD_SORTING, bundle, **cross, status=2)
    with pytest.raises(Error, match="builds for riscv64"):
        writer.add(bundle, {"cpu/mine": writer.Content(bytes(library))})

    path = folder / "manifest.json"  # as release 0.1 wrote it
    path.write_text(json.dumps(json.loads(path.read_text()) | {"host": manifest.read(bundle).host}))
    itfs(*BUILD_SORTING, folder, **cross)
    assert manifest.read(folder).host == "riscv64"


@pytest.mark.parametrize("content", [b"print('mine')\n", b"mode,kernel\n1,2\n", b"\xff\xfe\0"])
def test_matrix_overwrites_no_file_but_its_own(tmp_path, content):
    (path := tmp_path / "mine.csv").write_bytes(content)
    result = CliRunner().invoke(main, ["matrix", "--quick", "-f", str(path)])
    assert result.exit_code == 2 and "name another file" in result.output
    assert path.read_bytes() == content


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_leaves_the_earlier_bundle(original, bundle, tmp_path, interruption):
    slow = compiler(tmp_path, 'touch "$0.started"; exec sleep 60')
    process = subprocess.Popen(
        [sys.executable, "-m", "itfs", "build", "--all", "--arch", "cpu", "-j", "1", "-o", bundle],
        env=environment(CXX=slow, ITFS_CACHE_DIR=tmp_path / "cache", TMPDIR=tmp_path),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        start_new_session=True,
    )
    while not slow.with_suffix(".started").exists():
        assert process.poll() is None
        time.sleep(0.02)
    while process.poll() is None:  # again, should a second compiler have started meanwhile
        os.killpg(process.pid, interruption)
        time.sleep(0.2)
    assert process.returncode != 0
    assert contents(bundle) == contents(original)


@pytest.mark.parametrize("status", [1, 0])
def test_a_build_goes_on_past_a_failed_compile_and_then_lists_it(tmp_path, status):
    failing = compiler(tmp_path, f'case "$*" in *ITFS_FORMAT*) echo "out of ink"; exit {status};; esac')
    cache, folder = tmp_path / "cache", tmp_path / "bundle"
    arguments = ("--config", "gemm_fp8,moe_int4,sorting", "--arch", "cpu", "-j", 1, "-o", folder)
    output = itfs("build", *arguments, CXX=failing, ITFS_CACHE_DIR=cache, status=1)
    assert "out of ink" in output
    assert "2 of 3 libraries failed to build: cpu/gemm_fp8, cpu/moe_int4" in output
    assert manifest.read(folder).libraries == ["cpu/sorting"]

    listing = itfs("cache", "list", ITFS_CACHE_DIR=cache)
    assert "sorting-cpu" in listing and "entries: 1" in listing
    assert "Entries removed: 1" in itfs("cache", "clear", ITFS_CACHE_DIR=cache)
    assert not contents(cache)


def test_precompile_checks_the_whole_file_before_it_builds(tmp_path):
    (tmp_path / "deep_gemm_pre_compile_config.jsonl").write_text(GEMMS.read_text() + '{"N": 8}')
    assert "line 5: K is missing" in itfs("precompile", "-o", "b", cwd=tmp_path, status=2)
    assert not (tmp_path / "b").exists()


def test_a_bad_precompile_log_level_is_bad_input():
    output = itfs("precompile", "--config_file", GEMMS, PRE_COMPILE_LOG_LEVEL="loud", status=2)
    assert "PRE_COMPILE_LOG_LEVEL must be one of" in output


def test_precompile_reduces_lines_to_libraries_without_torch(tmp_path):
    command = ("-X", "importtime", "-m", "itfs", "precompile", "--config_file", GEMMS, "--arch", "cpu")
    output = python(*command, "-o", tmp_path, PRE_COMPILE_LOG_LEVEL="DEBUG")
    assert "Lines: 4. Shapes: 3. Libraries that serve them: 1." in output
    assert "60 experts (8 on each of 4 ranks, 7 on each of 4)" in output
    assert "DEBUG: masked GEMM, N 4096, K 1536" in output
    assert "itfs.cli" in output and " torch\n" not in output
    assert manifest.read(tmp_path).libraries == ["cpu/gemm_fp8"]


def test_a_bundle_carries_a_tuning_file_and_warns_of_stale_choices(bundle, tmp_path):
    key, entry = (
        tuning_file.Key("cpu", "cpu", "moe", "bf16", "tokens<=1"),
        tuning_file.Entry("old", 0, None, 1),
    )
    tuning_file.write(tmp_path / "tuned.json", {key: entry})
    assert "1 of 1 tuned choices fit no library" in itfs(
        *BUILD_SORTING, bundle, "--tuning", tmp_path / "tuned.json"
    )
    assert tuning_file.read(manifest.read(bundle).checked_path(manifest.TUNING)) == {key: entry}
    assert "1 of 1 tuned choices fit no library" in itfs(*BUILD_SORTING, bundle)
    (bundle / "tuning.json").unlink()
    assert "Give --tuning" in itfs(*BUILD_SORTING, bundle)


def test_verify_names_each_damaged_file(bundle):
    assert "All 2 files passed" in itfs("verify", "--hashes-only", bundle)
    (bundle / "itfs.h").unlink()
    (bundle / "cpu/sorting.so").write_bytes(b"")
    assert "2 of 2 files failed: cpu/sorting.so, itfs.h" in itfs("verify", bundle, status=1)


def test_verify_runs_nothing_from_another_kind_of_host(bundle):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "riscv128"}))
    output = itfs("verify", bundle)
    assert "not run: it is for riscv128 hosts" in output and "Libraries run here: 0 of 1" in output
    assert "no library ran here" in itfs("verify", "--require-run", bundle, status=1)


def test_verify_runs_only_the_libraries_that_this_release_knows(bundle):
    writer.add(bundle, {f"cpu/{name}": writer.Content(b"later") for name in ("moe_fp4", "gemm_fp4", "mine")})
    assert "All 5 files passed. Libraries run here: 1 of 4" in itfs("verify", "--require-run", bundle)


def test_without_torch_info_works_and_a_command_that_needs_it_says_so(bundle):
    no_torch = ("-c", "import sys; sys.modules['torch'] = None; from itfs.cli import main; main()")
    assert "torch can't be imported" in python(*no_torch, "info")
    for command in (["demo"], ["verify", bundle]):
        assert "needs torch" in python(*no_torch, *command, status=1)
