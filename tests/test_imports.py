"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import itfs

ROOT = Path(itfs.__file__).parent
# A module may import from its own part and from those before it. The longest matching name counts.
PARTS = [
    *("errors", "settings", "log", "locks", "limits", "abi", "formats", "modes", "catalogue"),
    *("bundle", "toolchain", "runtime", "tuning.file", "tuning.choices", "ops", "reference", "tuning"),
    *("compat", "parallel", "integrations", "cli", "__main__"),
]


def place(module):
    matches = [part for part in PARTS if f"{module}.".startswith(f"itfs.{part}.")]
    assert matches, f"{module} has no place in PARTS"
    return PARTS.index(max(matches, key=len))


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_module_imports_from_a_later_part():
    upward = []
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        module = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        ours = (name for name in imported(path) if name.startswith("itfs."))
        upward += [f"{module} imports {name}" for name in ours if place(name) > place(module)]
    assert not upward


def test_the_commands_load_without_torch_or_the_binary_readers():
    script = """
import sys, itfs.cli, itfs.modes, itfs.tuning.file, itfs.toolchain.foreign
assert not {"torch", "elftools", "msgpack"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT.parent)
