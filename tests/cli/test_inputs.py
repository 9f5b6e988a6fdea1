import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from itfs.cli.input import gemm_list, json_input, model_config
from itfs.cli.input.json_input import InputError
from itfs.cli.input.model_config import Layer
from itfs.cli.input.quantization import Quantization
from itfs.modes import MODES
from tests.cli.processes import INPUTS

CONFIG = (INPUTS / "config.json").read_text(encoding="utf-8")
GEMMS = (INPUTS / "gemms.jsonl").read_text()
LINE = GEMMS.splitlines()[2]
LAYER = Layer(12, 1, 2, 256, 256, "silu", (Quantization("fp8_block"),))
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


def compressed(**weights):
    group = {"weights": weights, "input_activations": {"num_bits": 8}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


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
    with pytest.raises(InputError, match="limit of 4 MiB"):
        model_config.read(str(path))
    with pytest.raises(InputError, match="limit of 200,000"):
        layer_of(path, padding=[0] * 200_000)


def test_ranks_split_the_layer_and_no_expert_is_lost(path):
    layer = layer_of(path, tp=2, ep=8, num_experts=60)
    assert (layer.experts, layer.inter) == (8, 128)
    assert "60 experts (8 on each of 4 ranks, 7 on each of 4)" in str(layer)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_experts": None, "n_routed_experts": 12},
        {"num_local_experts": 12},
        {"num_experts": None, "moe_num_experts": [12, 12]},
        {"num_experts_per_tok": None, "moe_k": 2},
        {"num_experts_per_tok": None, "moe_topk": 2},
        {"moe_intermediate_size": None, "intermediate_size": 256},
        {"hidden_size": 64, "text_config": json.loads(CONFIG) | {"quantization_config": None}},
    ],
)
def test_each_family_s_keys_are_understood(path, changes):
    assert layer_of(path, **changes) == LAYER


def test_squared_relu_is_ungated(path):
    layer = layer_of(path, mlp_hidden_act="relu2")
    assert (layer.activation, layer.gated) == ("relu2", False)


@pytest.mark.parametrize(
    ("stated", "want"),
    [
        (None, Quantization("bf16")),
        ({"quant_method": "fp8"}, Quantization("fp8_tensor")),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, Quantization("fp8", (64, 64))),
        (compressed(type="float", num_bits=8, strategy="channel"), Quantization("fp8")),
        (
            compressed(type="int", num_bits=8, strategy="block", block_structure=[128, 128]),
            Quantization("int8_block"),
        ),
        (compressed(type="int", num_bits=4, strategy="channel"), Quantization("int4")),
    ],
)
def test_quant_adds_to_the_stated_mode(path, stated, want):
    layer = layer_of(path, quant=["fp16"], quantization_config=stated)
    assert layer.quantizations == (want, Quantization("fp16"))


def test_quant_knows_every_mode():
    for name, mode in MODES.items():
        assert Quantization(name).weights == mode.weights


@pytest.mark.parametrize(
    ("changes", "key", "cause"),
    [
        ({"tp": 3}, "moe_intermediate_size", "256 / --tp 3 is 85.3333, not a multiple of 16"),
        ({"ep": 13}, "num_experts", "too few for --ep 13"),
        ({"num_experts": 2048}, "num_experts", "limit of 1,024 a rank"),
        ({"num_local_experts": 8}, "num_local_experts", "but num_experts is 12"),
        ({"num_experts_per_tok": 13}, "num_experts_per_tok", "from 1 to 12"),
        ({"hidden_size": 65_552}, "hidden_size", "to 65,536"),
        ({"hidden_size": [256, 512]}, "hidden_size", "must be one number"),
        ({"hidden_act": "{{7*7}}"}, "hidden_act", "got '{{7*7}}'"),
        ({"model_type": "gpt_oss"}, "model_type", "gpt_oss is not supported"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quant_method", "got 'mxfp4'"),
        ({"quantization_config": compressed(type="float", num_bits=4)}, "num_bits", "4-bit float"),
        ({"quantization_config": compressed(type="int", num_bits=4, symmetric=False)}, "symmetric", "zero"),
        ({"quantization_config": compressed(type="int", num_bits=4, strategy="group")}, "strategy", "group"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 128]}},
            "weight_block_size",
            "each 32, 64 or 128",
        ),
        ({"quantization_config": None, "dtype": "float32"}, "dtype", "unless --quant"),
        ({"text_config": {"dtype": "float16", "moe_num_experts": 0}}, "moe_num_experts", "from 1 to 4,096"),
    ],
)
def test_a_bad_model_is_refused_at_the_line_of_its_key(path, changes, key, cause):
    with pytest.raises(InputError, match=re.escape(cause)) as refusal:
        layer_of(path, **changes)
    line = int(re.search(r", line (\d+): ", refusal.value.message)[1])
    assert f'"{key}"' in path.read_text().splitlines()[line - 1]


def test_a_dense_model_is_refused(path):
    with pytest.raises(InputError, match="not a mixture-of-experts model"):
        layer_of(path, num_experts=None)


def test_a_model_is_a_file_a_folder_or_a_hub_id(monkeypatch, tmp_path):
    hub, asked = pytest.importorskip("huggingface_hub"), []
    monkeypatch.setattr(hub, "hf_hub_download", lambda *name: asked.append(name) or INPUTS / "config.json")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for mistyped in ("models/small", "other/config.json"):
        with pytest.raises(InputError, match="No such file"):
            model_config.read(mistyped)
    assert model_config.read(str(INPUTS)) == model_config.read("maker/small-moe") == LAYER
    assert asked == [("maker/small-moe", "config.json")]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.sampled_from([CONFIG, GEMMS]), st.integers(0, 400), st.integers(0, 9), st.text('{}[]",:\\\n 0e.-x'))
def test_any_edit_is_read_or_refused_with_a_line(tmp_path_factory, text, at, removed, inserted):
    path = tmp_path_factory.getbasetemp() / "edited.json"
    path.write_text(text[:at] + inserted + text[at + removed :], encoding="utf-8")
    try:
        model_config.read(str(path)) if text is CONFIG else gemm_list.read(path, 8)
    except InputError as error:
        assert error.message.startswith(f"{path}, line ")
