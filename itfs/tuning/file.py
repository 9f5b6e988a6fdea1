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
    """Raises OSError, or ValueError for a damaged file or one of another version."""
    try:
        document = json.loads(path.read_bytes())
        if document["version"] != VERSION:
            raise ValueError(f"it has version {document['version']!r}, and this release reads {VERSION}")
        return dict(map(_parse, document["entries"]))
    except KeyError as error:
        raise ValueError(f"{path} is not a usable tuning file: the field {error} is missing") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a usable tuning file: {error}") from None


def write(path: Path, entries: Mapping[Key, Entry]) -> None:
    rows = [key._asdict() | entries[key]._asdict() for key in sorted(entries)]
    text = json.dumps({"version": VERSION, "entries": rows}, indent=1) + "\n"
    write_atomically(path, text.encode(), mode=0o666)  # the umask says who else may write it


def _parse(row: dict) -> tuple[Key, Entry]:
    key = Key(*(row[name] for name in Key._fields))
    build, tactic, fixed, microseconds = (row[name] for name in Entry._fields)
    if not all(isinstance(text, str) for text in (*key, build)):
        raise ValueError(f"{', '.join(Key._fields)} and build must be text")
    if key.arch not in TARGETS or key.weights not in WEIGHTS.get(key.op, ()):
        raise ValueError(f"there is no library {key.op}_{key.weights} for {key.arch}")
    if type(tactic) is not int or not 0 <= tactic < 2**63 or type(microseconds) not in (int, float):
        raise ValueError("tactic must be a 63-bit integer and microseconds a number")
    if fixed is not None:
        # These reach a compiler's command line.
        if key.op != "gemm" or len(fixed) != 2 or not all(type(n) is int and 0 < n < 2**31 for n in fixed):
            raise ValueError(f"fixed_n_k must be null, or a GEMM's two sizes, got {fixed!r}")
        fixed = tuple(fixed)
    return key, Entry(build, tactic, fixed, microseconds)
