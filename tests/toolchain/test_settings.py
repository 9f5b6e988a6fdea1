from pathlib import Path

import pytest

import itfs
from itfs import settings


def test_the_cache_folder_follows_xdg(monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    for ours, xdg, expected in [
        ("/ours", "/xdg", "/ours"),
        ("~/ours", "", "/home/a/ours"),
        ("", "/xdg", "/xdg/itfs"),
        ("", "relative", "/home/a/.cache/itfs"),
        ("", "", "/home/a/.cache/itfs"),
    ]:
        monkeypatch.setenv("ITFS_CACHE_DIR", ours)
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        assert settings.cache_dir() == Path(expected)


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("True", True), ("0", False), ("", False)])
def test_no_jit_is_a_boolean(monkeypatch, value, expected):
    monkeypatch.setenv("ITFS_NO_JIT", value)
    assert settings.no_jit() is expected


@pytest.mark.parametrize(
    ("variable", "read"),
    [
        ("ITFS_NO_JIT", settings.no_jit),
        ("ITFS_LOG_LEVEL", settings.log_level),
        ("ITFS_CUDA_COMPILER", settings.cuda_compiler),
        ("CXX", settings.cxx),
    ],
)
def test_a_bad_value_is_refused_by_name(monkeypatch, variable, read):
    monkeypatch.setenv(variable, "what's this")
    with pytest.raises(itfs.Error, match=f"{variable}.*what's this"):
        read()


@pytest.mark.parametrize(
    ("variable", "read"),
    [
        ("ITFS_BUNDLE", lambda: settings.bundles()[0]),
        ("ITFS_CACHE_DIR", settings.cache_dir),
        ("ITFS_TUNING_FILE", settings.tuning_file),
        ("ITFS_DUMP_DIR", settings.dump_dir),
        ("ITFS_NVCC", settings.nvcc),
        ("CUDA_HOME", settings.cuda_home),
        ("ROCM_PATH", settings.rocm_path),
        ("CXX", lambda: settings.cxx()[0]),
    ],
)
def test_a_path_may_start_at_home_or_be_relative_and_outlives_a_chdir(monkeypatch, tmp_path, variable, read):
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv(variable, "~/b")
    assert str(read()) == "/home/a/b"
    monkeypatch.setenv(variable, "some/where")
    for folder in (tmp_path, "/"):
        monkeypatch.chdir(folder)
        assert str(read()) == f"{tmp_path}/some/where"
