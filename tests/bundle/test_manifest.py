import json
import os
import platform
import re
import signal

import pytest

import itfs
from itfs import bundle
from itfs.bundle import manifest, search, writer
from itfs.catalogue import Config
from itfs.runtime import memo
from tests.cli.processes import contents, python

SORTING = Config("sorting", "", "cpu")


@pytest.fixture(autouse=True)
def no_bundles(monkeypatch):
    monkeypatch.setattr(search, "_folders", [])
    monkeypatch.delenv("ITFS_BUNDLE", raising=False)


def make(folder, data=b"code"):
    writer.add(folder, {"cpu/sorting": writer.Content(data), manifest.TUNING: writer.Content(data)})
    return folder


def edit(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_last_loaded_bundle_comes_first_and_then_the_variable_s(tmp_path, monkeypatch):
    a, b, c = (make(tmp_path / name, name.encode()) for name in "abc")
    assert bundle.lookup(SORTING) is None
    monkeypatch.setenv("ITFS_BUNDLE", f"{a}::{b}")
    assert bundle.lookup(SORTING).read_bytes() == b"a"
    itfs.load_bundle(b)
    itfs.load_bundle(str(c))
    assert bundle.lookup(SORTING).read_bytes() == b"c"
    assert [path.read_bytes() for path in bundle.tuning_files()] == [b"c", b"b", b"a"]
    assert bundle.lookup(Config("sorting", "", "gfx942")) is None


def test_a_bundle_s_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make(tmp_path / "b")
    itfs.load_bundle("~/b")
    assert bundle.lookup(SORTING).read_bytes() == b"code"


def test_loading_makes_calls_look_again(tmp_path):
    prepared = memo.call_cache()
    prepared["call"] = "library"
    itfs.load_bundle(make(tmp_path))
    assert not prepared


@pytest.mark.parametrize("damage", [b"", b"cod", b"Code", None])
def test_a_damaged_library_is_never_offered(tmp_path, damage):
    itfs.load_bundle(make(tmp_path))
    path = tmp_path / "cpu/sorting.so"
    path.unlink() if damage is None else path.write_bytes(damage)
    with pytest.raises(itfs.Error, match=r"cpu/sorting\.so (is missing|does not have the hash)"):
        bundle.lookup(SORTING)


@pytest.mark.parametrize("closed", [".", "cpu"])
def test_a_folder_that_may_not_be_entered_is_not_called_missing(tmp_path, monkeypatch, closed):
    def stat(path, **options):
        if path.parent == tmp_path / closed:
            raise PermissionError(13, "Permission denied")  # a mode would not stop root
        return os.stat(path, **options)

    monkeypatch.setenv("ITFS_BUNDLE", str(make(tmp_path)))
    with monkeypatch.context() as patch, pytest.raises(itfs.Error, match="Permission denied"):
        patch.setattr(type(tmp_path), "stat", stat)
        bundle.lookup(SORTING)


def test_a_damaged_tuning_file_costs_only_a_warning(tmp_path):
    itfs.load_bundle(make(tmp_path))
    (tmp_path / "tuning.json").write_text("{}")
    with pytest.warns(UserWarning, match="tuning.json"):
        assert bundle.tuning_files() == []


@pytest.mark.parametrize("name", ["../outside.so", "cpu/../../outside.so", "{outside}", "", "cpu/\0"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path, name):
    (outside := tmp_path / "outside.so").write_bytes(b"code")
    entry = {"path": name.format(outside=outside), "sha256": manifest.sha256(b"code")}
    edit(make(tmp_path / "bundle"), files={"cpu/sorting": entry})
    with pytest.raises(itfs.Error, match="not a plain name inside the bundle's folder"):
        itfs.load_bundle(tmp_path / "bundle")


def test_links_may_lead_to_the_folder_but_not_out_of_it(tmp_path):
    folder = make(tmp_path / "bundle")
    (tmp_path / "current").symlink_to(folder)
    itfs.load_bundle(tmp_path / "current")
    assert bundle.lookup(SORTING).read_bytes() == b"code"
    (folder / "cpu").rename(tmp_path / "elsewhere")
    (folder / "cpu").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(itfs.Error, match="outside the bundle"):
        bundle.lookup(SORTING)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 2, "files": "another layout"}, "has format 2, and this itfs reads format 1"),
        ({"host": "riscv128"}, f"is for riscv128 hosts, and this one is {platform.machine()}"),
        ({"files": []}, "not a valid bundle manifest"),
        ({"files": {"cpu/sorting": {"path": 1}}}, 'needs a "path" and a "sha256"'),
        ({"padding": "x" * manifest.MAX_BYTES}, "limit of 4 MiB"),
    ],
)
def test_a_bundle_that_cannot_serve_is_refused_by_name(tmp_path, changes, cause):
    edit(make(tmp_path), **changes)
    with pytest.raises(itfs.Error, match=re.escape(cause)):
        itfs.load_bundle(tmp_path)
    assert bundle.loaded() == []


@pytest.mark.parametrize("text", ["", "{", "[" * 100_000, "[]", '{"format": "1"}'], ids=lambda text: text[:9])
def test_a_damaged_manifest_is_an_error(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(itfs.Error, match="not a valid bundle manifest"):
        itfs.load_bundle(tmp_path)


def test_keys_from_a_later_release_are_ignored(tmp_path):
    entry = {"path": "cpu/sorting.so", "sha256": manifest.sha256(b"code"), "signature": "x"}
    edit(make(tmp_path), licence="x", files={"cpu/sorting": entry})
    itfs.load_bundle(tmp_path)
    assert bundle.lookup(SORTING).read_bytes() == b"code"


KILLED_WRITER = """
import itertools, os, pathlib, signal, sys
from itfs.bundle import writer

steps = itertools.count()

def die_at_the_chosen_step(event, arguments):
    if event in ("os.rename", "os.remove") and next(steps) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die_at_the_chosen_step)
writer.add(pathlib.Path(sys.argv[1]), {role: writer.Content(b"new") for role in ("cpu/sorting", "tuning")})
"""


@pytest.mark.parametrize("step", range(11))
def test_a_killed_writer_leaves_the_old_bundle_or_the_new(tmp_path, step):
    folder = make(tmp_path / "bundle", b"old")
    python("-S", "-c", KILLED_WRITER, folder, step, status=-signal.SIGKILL)
    left = manifest.read(folder)
    assert [left.checked_path(role).read_bytes() for role in left.entries] in ([b"old"] * 2, [b"new"] * 2)
    assert contents(make(folder, b"last")) == contents(make(tmp_path / "fresh", b"last"))


def test_a_full_disk_leaves_the_bundle_as_it_was(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = contents(make(tmp_path))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(itfs.Error, match="No space left"):
        make(tmp_path, b"new")
    assert contents(tmp_path) == before
