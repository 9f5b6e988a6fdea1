"""A private copy of the package with one tiny operation, driven through real processes.

Its "nvcc" copies the kernel's source, so a test can see which text reached the loaded library.
"""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import itfs
from itfs.toolchain import sources

TEMPLATE = """{{ header }}
{{ binary }}
#include "answer.h"
#ifndef EXTRA
#define EXTRA 0
#endif
int itfs_sorting(const itfs_sorting_args*) { return kAnswer + EXTRA; }
{% if target.driver == "cpu" %}
const char* itfs_last_error(void) { return "cpu"; }
{% else %}
const char* itfs_last_error(void) { return (const char*)kBinary; }
{% endif %}
"""

PRELUDE = """
import sys
import itfs
from itfs.catalogue import Config
from itfs.runtime import library

def call(arch="cpu"):
    found = library.find(Config("sorting", "", arch))
    try:
        found.raise_for(found.launch(b""))
    except itfs.Error as error:
        return f"{found.launch(b'')} {error}".strip()
"""

FAKE_NVCC = """
[ "$1" = --version ] && { echo "release 1.2"; exit; }
for last; do :; done
cat kernels/body.h > "$last"
"""


def obey_permissions() -> None:
    """Makes a child of root as unable to write to a read-only folder as any other user."""
    drop_from_bounding_set, override_permissions = 24, 1
    ctypes.CDLL(None).prctl(drop_from_bounding_set, override_permissions, 0, 0, 0)


def wait_for(path: Path) -> None:
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.01)


class Installation:
    def __init__(self, folder: Path) -> None:
        self.folder, self.root, self.cache = folder, folder / "site", folder / "cache"
        shutil.copytree(Path(itfs.__file__).parent, self.root / "itfs", ignore=shutil.ignore_patterns("data"))
        shutil.copytree(sources.root() / "templates", self.root / "templates")
        self.write("templates/sorting.cpp.jinja", TEMPLATE)
        self.write("kernels/answer.h", "constexpr int kAnswer = 42;")
        self.write("kernels/sorting.cu", '#include "body.h"')
        self.write("kernels/body.h", "first kernel")
        (folder / "tmp").mkdir()
        self.env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(self.root),
            "TMPDIR": str(folder / "tmp"),
            "ITFS_CACHE_DIR": str(self.cache),
            "ITFS_CUDA_COMPILER": "nvcc",
            "ITFS_NVCC": self.tool("nvcc", FAKE_NVCC),
            "CXX": self.tool("cxx", 'exec g++ "$@"'),
        }

    def write(self, name: str, text: str) -> None:
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).write_text(text)

    def tool(self, name: str, script: str) -> str:
        """A shell script that counts its runs."""
        path = self.folder / name
        path.write_text(f"#!/bin/sh\necho >> {shlex.quote(f'{path}.runs')}\n{script}\n")
        path.chmod(0o755)
        return str(path)

    def runs(self, tool: str = "cxx") -> int:
        path = self.folder / f"{tool}.runs"
        return len(path.read_text()) if path.exists() else 0

    def start(self, code: str = "print(call())", preexec_fn=None, **env: str | None) -> subprocess.Popen:
        return subprocess.Popen(
            [sys.executable, "-c", PRELUDE + code],
            env={name: value for name, value in {**self.env, **env}.items() if value is not None},
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            preexec_fn=preexec_fn,
            start_new_session=True,
        )

    def run(self, code: str = "print(call())", status: int = 0, **options) -> tuple[str, str]:
        return finish(self.start(code, **options), status)

    def call(self, arch: str = "cpu", **options) -> str:
        return self.run(f"print(call({arch!r}))", **options)[0]

    def error(self, arch: str = "cpu", **options) -> str:
        """The message of the itfs.Error that a call ends in."""
        _, found, message = self.run(f"call({arch!r})", 1, **options)[1].rpartition("itfs.errors.Error: ")
        assert found, message
        return message

    def binaries(self, *arguments: str, status: int = 0, **options) -> str:
        arguments = ("--arch", "sm_90a", "--config", "sorting", *arguments)
        code = f"from itfs.toolchain import binaries; sys.exit(binaries.main({arguments!r}))"
        return self.run(code, status, **options)[0]

    def cached(self) -> list[Path]:
        return sorted(path for path in self.cache.glob("*") if path.suffix != ".lock")


def finish(process: subprocess.Popen, status: int = 0) -> tuple[str, str]:
    out, err = process.communicate(timeout=120)
    assert process.returncode == status, out + err
    return out.strip(), err
