"""The disk cache among racing, dying and careless neighbours."""

import os
import resource
import signal
import time
from contextlib import suppress

import pytest

from itfs.toolchain import cache
from tests.toolchain.installation import FAKE_NVCC, finish, obey_permissions, wait_for

FOUR_THREADS = """
from concurrent.futures import ThreadPoolExecutor
print(*set(ThreadPoolExecutor(4).map(call, ["sm_90a"] * 4)))
"""
NO_LOCKS = """
import errno, fcntl
def flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = flock
"""


@pytest.fixture
def stuck_builder(site):
    """A process that holds the lock, in the middle of a compile that never ends."""
    site.tool("cxx", '[ "$STUCK" ] && touch "$STUCK" && sleep 600\nexec g++ "$@"')
    process = site.start(STUCK=str(site.folder / "compiling"))
    wait_for(site.folder / "compiling")
    yield process
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def test_racing_builders_compile_once(site):
    site.tool("cxx", 'sleep 1; exec g++ "$@"')
    processes = [site.start(FOUR_THREADS) for _ in range(8)]
    assert [finish(process)[0] for process in processes] == ["42 first kernel"] * 8
    assert (site.runs("cxx"), site.runs("nvcc")) == (1, 1)


def test_a_killed_owner_is_taken_over_without_waiting_for_the_deadline(site, stuck_builder):
    waiter = site.start()
    time.sleep(0.5)
    assert waiter.poll() is None and site.runs() == 1
    stuck_builder.kill()  # its compiler lives on, and must not keep the lock
    assert finish(waiter) == ("42 cpu", "")
    assert [path.suffix for path in site.cached()] == [".so"]


def test_a_stopped_owner_is_passed_at_the_deadline(site, stuck_builder):
    stuck_builder.send_signal(signal.SIGSTOP)
    out, err = site.run("from itfs import locks; locks.DEADLINE_SECONDS = 0.2; print(call())")
    assert out == "42 cpu"
    assert "another process has held" in err and "for 0.2 s" in err


def test_a_file_system_without_locks_still_gives_right_results(site):
    processes = [site.start(NO_LOCKS + FOUR_THREADS) for _ in range(2)]
    assert [finish(process) for process in processes] == [("42 first kernel", "")] * 2
    assert [path.suffix for path in site.cached()].count(".tmp") == 0


def test_a_warm_call_starts_no_process_and_imports_no_template_engine(site):
    site.call("sm_90a")
    out, _ = site.run(
        "import subprocess; subprocess.Popen = None\n"
        "print(call('sm_90a'), 'jinja2' in sys.modules, 'torch' in sys.modules)"
    )
    assert out == "42 first kernel False False"


def test_every_input_is_in_the_key(site):
    template = (site.root / "templates/sorting.cpp.jinja").read_text()
    abi = (site.root / "itfs/abi.py").read_text()
    changes = [
        (lambda: None, "42 first kernel"),
        (lambda: site.write("kernels/answer.h", "constexpr int kAnswer = 43;"), "43 first kernel"),
        (
            lambda: site.write("templates/sorting.cpp.jinja", template.replace("+", "+ 1 +")),
            "44 first kernel",
        ),
        (lambda: site.write("kernels/body.h", "other kernel"), "44 other kernel"),
        (lambda: site.env.update(ITFS_KERNEL_FLAGS="-DEXTRA=10"), "54 other kernel"),
        (lambda: site.tool("nvcc", FAKE_NVCC.replace("cat", "tr a-z A-Z <")), "54 OTHER KERNEL"),
        (lambda: site.tool("cxx", 'exec g++ "$@" -UEXTRA'), "44 OTHER KERNEL"),
        (lambda: site.write("itfs/abi.py", abi.replace("RELU2 = 3", "RELU2 = 30")), "44 OTHER KERNEL"),
    ]
    for builds, (change, expected) in enumerate(changes, start=1):
        change()
        assert (site.call("sm_90a"), site.runs()) == (expected, builds)
    site.call("sm_80")
    assert site.runs() == len(changes) + 1
    site.write("kernels/unrelated.h", "")
    site.call("sm_80")
    assert site.runs() == len(changes) + 1


def test_an_edit_during_a_compile_does_not_land_under_the_old_key(site):
    site.tool("cxx", f'echo "constexpr int kAnswer = 7;" > {site.root}/kernels/answer.h\nexec g++ "$@"')
    assert [site.call(), site.call()] == ["42 cpu", "7 cpu"]


def test_a_damaged_entry_is_rebuilt(site):
    site.call()
    (entry,) = site.cached()
    whole = entry.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], whole.replace(b"cpu\0", b"bad\0")):
        entry.write_bytes(damaged)
        out, err = site.run()
        assert out == "42 cpu" and "damaged" in err
        assert entry.read_bytes() == whole


def test_a_full_disk_is_a_clear_error_and_leaves_no_partial_file(site):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, resource.RLIM_INFINITY))

    # Only the cache's own write meets the limit: the library is larger, and its sources are smaller.
    site.tool("cxx", 'ulimit -f unlimited; exec g++ "$@"')
    site.write("kernels/answer.h", "constexpr int kAnswer = 42; ITFS_EXPORT char ballast[80000] = {1};")
    assert f"can't write {site.cache}" in site.error(preexec_fn=limit_file_size, PYTHONDONTWRITEBYTECODE="1")
    assert site.cached() == []
    assert site.call() == "42 cpu"


def test_importing_writes_nothing(site):
    home = site.folder / "home"
    home.mkdir()
    before = set(site.folder.rglob("*"))
    site.run(
        "import itfs.toolchain.launcher", HOME=str(home), ITFS_CACHE_DIR=None, PYTHONDONTWRITEBYTECODE="1"
    )
    assert set(site.folder.rglob("*")) == before


def test_a_read_only_cache_serves_what_it_has_and_the_rest_is_built_privately(site):
    site.call()
    for folder in (site.cache, site.root, site.root / "templates", site.root / "kernels"):
        folder.chmod(0o555)
    assert site.run(preexec_fn=obey_permissions) == ("42 cpu", "")
    out, err = site.run("print(call('sm_90a'))", preexec_fn=obey_permissions)
    assert out == "42 first kernel"
    assert err.count("can't be written") == 1 and "ITFS_CACHE_DIR" in err
    assert len(site.cached()) == 1 and not any((site.folder / "tmp").iterdir())


def test_with_no_home_a_build_uses_a_private_folder(site):
    out, err = site.run("import pwd; pwd.getpwuid = {}.__getitem__; print(call())", ITFS_CACHE_DIR=None)
    assert out == "42 cpu" and "no home folder" in err


def test_with_nowhere_to_write_the_error_says_what_to_set(site):
    site.cache.write_text("a file, not a folder")
    _, err = site.run("import tempfile; tempfile.tempdir = '/dev/null'; call()", status=1)
    assert "no temporary folder. Set ITFS_CACHE_DIR" in err


@pytest.mark.parametrize("exposure", ["group", "world", "owner"])
def test_a_cache_that_another_user_can_write_is_not_loaded(site, exposure):
    site.call()
    if exposure != "owner":
        site.cache.chmod({"group": 0o775, "world": 0o1777}[exposure])
    elif os.geteuid() == 0:
        os.chown(site.cache, 12345, -1)
    else:
        pytest.skip("only root can give a folder away")
    out, err = site.run("print(library.find(Config('sorting', '', 'cpu')).path)")
    assert "another user can write" in err
    assert not out.startswith(str(site.cache))


def test_a_loose_umask_does_not_make_our_own_cache_untrusted(site):
    assert [site.run(preexec_fn=lambda: os.umask(0)) for _ in range(2)] == [("42 cpu", "")] * 2
    assert site.runs() == 1


def test_clear_removes_only_our_files(site, monkeypatch):
    site.call("sm_90a")
    (site.cache / "libtheirs.so").touch()
    monkeypatch.setenv("ITFS_CACHE_DIR", str(site.cache))
    assert sorted(path.suffix for path in cache.entries()) == [".cubin", ".so"]
    assert cache.clear() == 2
    assert os.listdir(site.cache) == ["libtheirs.so"]
