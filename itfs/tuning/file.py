"""The tuning file: versioned JSON that holds the winning tactics, by GPU and kernel build."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from itfs.catalogue import TARGETS, WEIGHTS, Config
from itfs.toolchain.cache import write_atomically

VERSION = 1


class Key(NamedTuple):
    gpu: str  # the device's name
    arch: str
    op: str
    weights: str
    problem: str  # its mode and sizes, with the tokens rounded up to a power of two


class Entry(NamedTuple):
    build: str  # a tactic has its meaning only in the library that it was measured with
    tactic: int
    fixed_n_k: tuple[int, int] | None
    microseconds: float


def config_of(key: Key, entry: Entry) -> Config:
    return Config(key.op, key.weights, key.arch, entry.fixed_n_k)


def read(path: Path) -> dict[Key, Entry]:
    """Raises OSError, or ValueError for a damaged file or one of another version.

    Entries for a library that this release lacks, such as a later one's weight format, are left out.
    """
    return _load(path)[1]


def write(path: Path, entries: Mapping[Key, Entry]) -> None:
    _store(path, _rows_of(entries))


def update(path: Path, entries: Mapping[Key, Entry]) -> None:
    """Adds entries to a file, if that changes it. Its other rows stay as they are, known or not."""
    rows, saved = _load(path)
    if changed := {key: entry for key, entry in entries.items() if saved.get(key) != entry}:
        _store(path, rows | _rows_of(changed))


def _rows_of(entries: Mapping[Key, Entry]) -> dict[Key, dict]:
    return {key: key._asdict() | entry._asdict() for key, entry in entries.items()}


def _store(path: Path, rows: Mapping[Key, dict]) -> None:
    text = json.dumps({"version": VERSION, "entries": [rows[key] for key in sorted(rows)]}, indent=1) + "\n"
    write_atomically(path, text.encode(), mode=0o666)  # the umask says who else may write it


def _load(path: Path) -> tuple[dict[Key, dict], dict[Key, Entry]]:
    """Every row as it is stored, and the entries of those that this release can use."""
    try:
        document = json.loads(path.read_bytes())
        if document["version"] != VERSION:
            raise ValueError(f"it has version {document['version']!r}, and this release reads {VERSION}")
        rows = {_key_of(row): row for row in document["entries"]}
        return rows, {key: _entry_of(key, row) for key, row in rows.items() if _has_library(key)}
    except KeyError as error:
        raise ValueError(f"{path} is not a usable tuning file: the field {error} is missing") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a usable tuning file: {error}") from None


def _key_of(row: dict) -> Key:
    key = Key(*(row[name] for name in Key._fields))
    if not all(isinstance(text, str) for text in key):
        raise ValueError(f"{', '.join(Key._fields)} must be text")
    return key


def _has_library(key: Key) -> bool:
    return key.arch in TARGETS and key.weights in WEIGHTS.get(key.op, ())


def _entry_of(key: Key, row: dict) -> Entry:
    build, tactic, fixed, microseconds = (row[name] for name in Entry._fields)
    if not isinstance(build, str):
        raise ValueError("build must be text")
    if type(tactic) is not int or not 0 <= tactic < 2**63 or type(microseconds) not in (int, float):
        raise ValueError("tactic must be a 63-bit integer and microseconds a number")
    if fixed is not None:
        # These reach a compiler's command line.
        if key.op != "gemm" or len(fixed) != 2 or not all(type(n) is int and 0 < n < 2**31 for n in fixed):
            raise ValueError(f"fixed_n_k must be null, or a GEMM's two sizes, got {fixed!r}")
        fixed = tuple(fixed)
    return Entry(build, tactic, fixed, microseconds)
