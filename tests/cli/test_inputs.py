import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from itfs.cli.input import gemm_list, json_input, model_config
from itfs.cli.input.gates import StatedGate
from itfs.cli.input.json_input import InputError
from itfs.cli.input.model_config import Layer
from itfs.cli.input.quantization import Quantization
from tests.cli.processes import INPUTS

CONFIG = (INPUTS / "config.json").read_text(encoding="utf-8")
GEMMS = (INPUTS / "gemms.jsonl").read_text()
LINE = GEMMS.splitlines()[2]
LAYER = Layer(12, 1, 2, 256, 256, StatedGate(), (Quantization("fp8_block"),))
SHAPES = {("normal", 5120, 4096), ("contiguous", 3072, 4096), ("masked", 4096, 1536)}

SAVED_AS = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a bom": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
    "quoted numbers": lambda text: re.sub(r"(?<=[ \[])(\d+)\b", r'"\1"', text).encode(),
    "floats": lambda text: re.sub(r"(?<=[ \[])(\d+)\b", r"\1.0", text).encode(),
    "1 for true": lambda text: text.replace("true", "1").replace("false", "0").encode(),
    "quoted flags": lambda text: text.replace("true", '"True"').replace("false", '"FALSE"').encode(),
    "other case in keys": lambda text: re.sub(r'"\w+":', lambda key: key[0].swapcase(), text).encode(),
    "array": lambda text: ("[" + text.replace("}\n{", "},\n{") + "]").encode(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "input.json"


def layer_of(path, tp=1, ep=1, quant=(), **changes):
    path.write_text(json.dumps(json.loads(CONFIG) | changes, indent=1))
    return model_config.read(str(path), tp, ep, quant)


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_means_the_same_however_it_was_saved(path, way):
    path.write_bytes(SAVED_AS[way](CONFIG))
    assert model_config.read(str(path)) == LAYER
    path.write_bytes(SAVED_AS[way](GEMMS))
    assert gemm_list.read(path, 8) == gemm_list.GemmList(4, SHAPES, {60})


def test_joined_files_add_no_shapes(path):
    path.write_bytes(2 * GEMMS.encode("utf-8-sig"))
    assert gemm_list.read(path, 8) == gemm_list.GemmList(8, SHAPES, {60})


def test_records_may_span_lines(path):
    path.write_text(json.dumps([json.loads(line) for line in GEMMS.splitlines()], indent=4))
    assert gemm_list.read(path, 8).shapes == SHAPES


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINE[:-1], "not valid JSON"),
        (LINE[:22], "not valid JSON"),
        ("N=3072", "expected a JSON object, got 'N=3072'"),
        (LINE.replace('"K": 4096, ', ""), "K is missing"),
        (LINE.replace("3072", "3072.5"), "N must be a whole number"),
        (LINE.replace("3072", "3073"), "N must be a multiple of 8"),
        (LINE.replace("3072", "-8"), "N must be a whole number from 8"),
        (LINE.replace("3072", "true"), "N must be a whole number"),
        (LINE.replace("3072", "NaN"), "N must be a whole number"),
        (LINE.replace("3072", "1e999999999999"), "N must be a whole number"),
        (LINE.replace("3072", "9" * 5000), "N must be a whole number"),
        (LINE.replace("3072", '"1; rm x"'), "got '1; rm x'"),
        (LINE.replace(" 96", '"{{7*7}}"'), "BLOCK_N must be a whole number"),
        (LINE.replace("{", '{"n": 8, '), "N is given twice"),
        (LINE.replace("false", "true"), "are both true"),
        (LINE.replace("false", "2"), "IS_GROUPED_MASKED must be one of"),
        (LINE.replace("60", "7"), "7 experts are too few for --ep 8"),
        (LINE.replace(" 96", "[" * 33 + "]" * 33), "limit of 32 levels"),
        (LINE.replace(" 96", "[" * 100_000), "limit of"),
        (LINE.replace(" 96", '"' + "x" * 20_000 + '"'), "limit of 16,384 characters"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_line_is_named_with_its_cause(path, line, cause):
    path.write_text(f"{GEMMS}\n{line}\n{GEMMS}", newline="\r\n")
    with pytest.raises(InputError, match=re.escape(f"{path}, line 6: ") + ".*" + re.escape(cause)):
        gemm_list.read(path, 8)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1: the file is empty"),
        (" \n[]", "line 1: the file is empty"),
        (f"[{LINE},\n{LINE}", "line 2: the array has no closing"),
        (f"[{LINE}]\n[{LINE}]", "unexpected text after the last object"),
        (f"{LINE}\n]", "line 2: unexpected text"),
    ],
)
def test_an_empty_or_cut_file_is_refused(path, text, cause):
    path.write_text(text)
    with pytest.raises(InputError, match=cause):
        gemm_list.read(path, 8)


def test_a_file_past_its_size_limit_is_refused_unread(path):
    with path.open("wb") as file:
        file.truncate(json_input.MAX_RECORDS_BYTES + 1)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        gemm_list.read(path, 8)
    with pytest.raises(InputError, match="limit of 32 MiB"):
        model_config.read(str(path))
    with pytest.raises(InputError, match="limit of 1,000,000"):
        layer_of(path, padding="," * 1_000_000)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.sampled_from([CONFIG, GEMMS]), st.integers(0, 400), st.integers(0, 9), st.text('{}[]",:\\\n 0e.-x'))
def test_any_edit_is_read_or_refused_with_a_line(tmp_path_factory, text, at, removed, inserted):
    path = tmp_path_factory.getbasetemp() / "edited.json"
    path.write_text(text[:at] + inserted + text[at + removed :], encoding="utf-8")
    try:
        model_config.read(str(path)) if text is CONFIG else gemm_list.read(path, 8)
    except InputError as error:
        assert error.message.startswith(f"{path}, line ")
