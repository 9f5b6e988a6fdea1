"""Writes the C++ header that holds the enums of abi.py and the sizes of limits.py."""

import enum

from itfs import abi, limits

NAME = "kernels/common/constants.h"
_LIMITS = ("MAX_TOKENS", "MAX_TOPK", "MAX_EXPERTS", "MAX_GLOBAL_EXPERTS", "MAX_SIZE")


def header() -> bytes:
    lines = [
        "#pragma once",
        *(f"#define ITFS_{dtype.name} {dtype.value}" for dtype in abi.Dtype),  # #if can't read an enum
        "namespace itfs {",
        *map(_declaration, (abi.Dtype, abi.Activation, abi.Scores, abi.Layout)),
        *(f"constexpr int {_constant(name)} = {getattr(limits, name)};" for name in _LIMITS),
        "}",
    ]
    return "".join(f"{line}\n" for line in lines).encode()


def _declaration(kind: type[enum.IntEnum]) -> str:
    name = kind.__name__
    members = (f"{f'kNo{name}' if m.name == 'NONE' else _constant(m.name)} = {m.value}" for m in kind)
    return f"enum {name} : int {{ {', '.join(members)} }};\nconstexpr int k{name}Count = {len(kind)};"


def _constant(name: str) -> str:
    return "k" + "".join(word.capitalize() for word in name.split("_"))
