"""Runs the command, or a script, in a process of its own."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from itfs import settings

ROOT = Path(__file__).parents[2]
INPUTS = Path(__file__).with_name("inputs")


def environment(**variables):
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {name: str(value) for name, value in variables.items()}


def python(*arguments, status=0, cwd=None, **variables):
    """Returns all that the process printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def itfs(*arguments, **options):
    return python("-m", "itfs", *arguments, **options)


def sealed(bundle, folder):
    """The variables of a server with no tools. Even root can't make a folder inside a file."""
    (folder / "file").touch()
    nowhere = folder / "file" / "folder"
    return {"PATH": "", "ITFS_NO_JIT": 1, "ITFS_BUNDLE": bundle, "ITFS_CACHE_DIR": nowhere, "HOME": nowhere}


def compiler(folder, script):
    """A CXX that runs a shell script, and then the real compiler."""
    path = folder / "compiler"
    path.write_text(f'#!/bin/sh\n{script}\nexec {shlex.join(settings.cxx())} "$@"\n')
    path.chmod(0o755)
    return path


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
