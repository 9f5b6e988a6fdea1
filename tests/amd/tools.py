"""The tools that `make test` doesn't need and CI installs."""

import os
import shutil

import pytest


def need(found: object, what: str) -> None:
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name: str) -> str:
    path = shutil.which(name) or ""
    need(path, name)
    return path
