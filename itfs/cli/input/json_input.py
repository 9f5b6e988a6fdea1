"""Reads users' JSON files, however an editor saved them. Every complaint has a file, a line and a cause."""

import io
import json
import re
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from itertools import islice
from pathlib import Path
from typing import Any

import click

MAX_DOCUMENT_BYTES = 32 << 20  # a quantiser may list every expert of every layer
MAX_DOCUMENT_VALUES = 1_000_000
MAX_RECORDS_BYTES = 64 << 20
MAX_RECORD_CHARACTERS = 16 << 10
MAX_DEPTH = 32

# An object stays a tuple of pairs, so that a repeated key is seen. A number stays text, so that
# 4608 and "4608" are one case, and so that no time goes into converting a number that nobody reads.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=str)
# It takes in what comes before a token, which is many times faster than searching from each character.
_TOKEN = re.compile(r'[^"\[\]{}]*(?:("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|([\[{])|([\]}]))')
_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # joined files have a BOM inside; DOS tools end with Ctrl-Z
_SMALLEST, _LARGEST = 1e-30, 1e30  # well inside float32
_FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class InputError(click.ClickException):
    exit_code = 2


class Fields:
    """A JSON object. Keys match in any letter case, and null is the same as no value."""

    def __init__(self, pairs: tuple, path: Path, text: str, start: int, parents: tuple[str, ...] = ()):
        self._path, self._text, self._start, self._parents = path, text, start, parents
        self._values: dict[str, Any] = {}
        self._conflicts = set()
        for key, value in pairs:
            name = key.strip().lower()
            if self._values.setdefault(name, value) != value:
                self._conflicts.add(name)

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def mentions(self, key: str) -> bool:
        """Also if its value is null."""
        return key.lower() in self._values

    def get(self, key: str) -> Any:
        if key.lower() in self._conflicts:
            raise self.error(f"{key} is given twice, with different values", key)
        return self._values.get(key.lower())

    def integer(self, key: str, low: int, high: int, multiple_of: int = 1) -> int:
        values = self.integers(key, low, high)
        if len(set(values)) != 1:  # some models repeat a size for each layer
            raise self.refuse(key, "one number")
        if values[0] % multiple_of:
            raise self.refuse(key, f"a multiple of {multiple_of}")
        return values[0]

    def integers(self, key: str, low: int, high: int) -> list[int]:
        given = self.get(key)
        values = [_whole_number(item, low, high) for item in (given if isinstance(given, list) else [given])]
        if None in values:
            raise self.refuse(key, f"a whole number from {low:,} to {high:,}")
        return values  # type: ignore[return-value]

    def number(self, key: str) -> float:
        values = self.numbers(key)
        if len(set(values)) != 1:
            raise self.refuse(key, "one number")
        return values[0]

    def numbers(self, key: str) -> list[float]:
        """They are never negative, and a null in a list is 0."""
        values = [0.0 if item is None else _real_number(item) for item in self._items(key)]
        if None in values:
            raise self.refuse(key, f"0, or a number from {_SMALLEST:g} to {_LARGEST:g}")
        return values  # type: ignore[return-value]

    def words(self, key: str) -> list[str]:
        if not all(isinstance(item, str) for item in self._items(key)):
            raise self.refuse(key, "a list of names")
        return [item.strip() for item in self._items(key)]

    def flag(self, key: str, default: bool = False) -> bool:
        return _FLAGS[self.word(key, *_FLAGS)] if key in self else default

    def word(self, key: str, *choices: str) -> str:
        word = str(self.get(key)).strip().lower()
        if choices and word not in choices:
            raise self.refuse(key, "one of " + ", ".join(choices))
        return word

    def section(self, key: str) -> "Fields":
        pairs = self.get(key)
        if not isinstance(pairs, tuple):
            raise self.refuse(key, "an object")
        return Fields(pairs, self._path, self._text, self._start, (*self._parents, key.lower()))

    def refuse(self, key: str, expected: str) -> InputError:
        value = self.get(key)
        if value is None:
            return self.error(f"{key} is missing; it must be {expected}", key)
        shown = "an object" if isinstance(value, tuple) else f"{value!r:.60}"
        return self.error(f"{key} must be {expected}, got {shown}", key)

    def error(self, cause: str, key: str = "") -> InputError:
        return _error(self._path, self._text, self._offset_of((*self._parents, key.lower())), cause)

    def _items(self, key: str) -> list[Any]:
        given = self.get(key)
        return given if isinstance(given, list) else [] if given is None else [given]

    def _offset_of(self, keys: tuple[str, ...]) -> int:
        """Where the innermost of these nested keys stands, or else the nearest one around it."""
        offset, found, depth = self._start, 0, 0
        for token in _TOKEN.finditer(self._text, self._start):
            depth += bool(token[3]) - bool(token[4])
            if found == len(keys) or (token[4] and depth <= found):
                break
            if token[2] and depth == found + 1 and token[1][1:-1].strip().lower() == keys[found]:
                offset, found = token.start(1), found + 1
        return offset


def read_document(path: Path) -> Fields:
    """A file that holds one object."""
    text = _read(path, MAX_DOCUMENT_BYTES)
    if sum(map(text.count, ",[{")) > MAX_DOCUMENT_VALUES:
        raise InputError(f"{path}: more values than the limit of {MAX_DOCUMENT_VALUES:,}")
    first, *others = islice(_objects(path, text, len(text) + 1), 2)
    if others:
        raise others[0].error("a second object begins; this file must hold one")
    return first


def read_records(path: Path) -> Iterator[Fields]:
    """A file of objects: one a line, or an array of them."""
    return _objects(path, _read(path, MAX_RECORDS_BYTES), MAX_RECORD_CHARACTERS)


def _read(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{path}: larger than the limit of {limit >> 20} MiB")
    # Every value that is used is ASCII, so a legacy code page elsewhere in the file does no harm.
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()


def _objects(path: Path, text: str, limit: int) -> Iterator[Fields]:
    at = _skip_blanks(text, 0)
    in_array = text.startswith("[", at)
    at = _skip_blanks(text, at + in_array)
    if text[at : at + 1] in ("", "]"):
        raise _error(path, text, 0, "the file is empty; expected a JSON object")
    while text[at : at + 1] not in ("", "]"):
        pairs, length = _decode(path, text, at, limit)
        yield Fields(pairs, path, text, at)
        at = _skip_blanks(text, at + length)
        at = _skip_blanks(text, at + text.startswith(",", at))
    if in_array and at == len(text):
        raise _error(path, text, at, "the array has no closing ]; is the file cut short?")
    if _skip_blanks(text, at + in_array) < len(text):
        raise _error(path, text, at, "unexpected text after the last object")


def _decode(path: Path, text: str, start: int, limit: int) -> tuple[tuple, int]:
    window = text[start : start + limit]
    too_deep = f"nested deeper than the limit of {MAX_DEPTH} levels"
    if not window.startswith("{"):
        raise _error(path, text, start, f"expected a JSON object, got {window[:40].splitlines()[0]!r}")
    try:
        pairs, length = _DECODER.raw_decode(window)
    except RecursionError:
        raise _error(path, text, start, too_deep) from None
    except json.JSONDecodeError as error:
        if len(window) == limit and "\n" not in window[error.pos :]:
            raise _error(path, text, start, f"longer than the limit of {limit:,} characters") from None
        # The fault in a line that is cut short only shows at the start of the next one.
        end = len(window[: error.pos].rstrip()) if error.colno == 1 else error.pos
        raise _error(path, text, start + end, f"not valid JSON: {error.msg.removesuffix(' at')}") from None
    if window.count("{", 0, length) + window.count("[", 0, length) > MAX_DEPTH:
        depth = 0
        for token in _TOKEN.finditer(window, 0, length):
            depth += bool(token[3]) - bool(token[4])
            if depth > MAX_DEPTH:
                raise _error(path, text, start + token.start(3), too_deep)
    return pairs, length


def _whole_number(value: object, low: int, high: int) -> int | None:
    try:
        number = Decimal(value) if isinstance(value, str) else None
        return int(number) if number is not None and low <= number <= high and number == int(number) else None
    except InvalidOperation:
        return None


def _real_number(value: object) -> float | None:
    try:
        number = float(value) if isinstance(value, str) else -1
    except ValueError:
        return None
    return number if number == 0 or _SMALLEST <= number <= _LARGEST else None


def _skip_blanks(text: str, at: int) -> int:
    return _BLANK.match(text, at).end()  # type: ignore[union-attr]


def _error(path: Path, text: str, offset: int, cause: str) -> InputError:
    line = text.count("\n", 0, offset) + 1
    return InputError(f"{path}, line {line}: {cause}")
