"""The C structs keep the offsets that they were released with, and can grow at their ends."""

import dataclasses
import re
import struct
import subprocess
from pathlib import Path

import pytest

from itfs import abi
from itfs.toolchain import render

RELEASED_HEADER = (Path(__file__).parent / "bundle/format1/itfs.h").read_text()
RELEASED_SIZES = {"moe": 312, "gemm": 224, "sorting": 128}


def measured(header, name, folder):
    """The size of a struct and its fields' offsets, as a C compiler lays them out."""
    body = re.search(rf"typedef struct {name} {{(.*?)}} {name};", header, re.DOTALL)[1]
    fields = re.findall(r"^ .*? (\w+);", body, re.MULTILINE)
    values = [f"sizeof({name})", *(f"__builtin_offsetof({name}, {field})" for field in fields)]
    prints = "".join(f'__builtin_printf("%zu ", {value});' for value in values)
    source = f"#include <stdint.h>\n{header}\nint main() {{ {prints} }}"
    subprocess.run(["g++", "-x", "c", "-", "-o", folder / "show"], input=source, text=True, check=True)
    size, *offsets = map(int, subprocess.check_output(folder / "show").split())
    return size, dict(zip(fields, offsets, strict=True))


@pytest.mark.parametrize("op", RELEASED_SIZES)
def test_released_fields_keep_their_offsets_and_new_ones_lie_past_the_released_size(op, tmp_path):
    declared = abi.STRUCTS[op]
    released_size, released = measured(RELEASED_HEADER, declared.name, tmp_path)
    size, offsets = measured(render.header(), declared.name, tmp_path)
    assert released_size == RELEASED_SIZES[op]
    assert {name: offsets[name] for name in released} == released
    assert all(offsets[name] >= released_size for name in offsets.keys() - released.keys())
    assert (declared.size, {name: declared.offset_of(name) for name in offsets}) == (size, offsets)


def test_a_struct_can_gain_pointers_and_floats(tmp_path):
    more = abi.Field("const void*", "table"), abi.Field("float", "factor"), abi.Field("void*", "result")
    grown = dataclasses.replace(abi.SORTING, later=abi.SORTING.later + more)
    size, offsets = measured(grown.declaration(), grown.name, tmp_path)
    packed = bytes(grown.address_packer.size) + grown.pack_sizes(table=2**40, factor=0.5, result=24)
    assert len(packed) == size
    assert struct.unpack_from("P", packed, offsets["table"]) == (2**40,)
    assert struct.unpack_from("f", packed, offsets["factor"]) == (0.5,)
    assert struct.unpack_from("P", packed, offsets["result"]) == (24,)
