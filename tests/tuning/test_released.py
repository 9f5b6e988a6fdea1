"""What the first release tuned still applies to that release's bundle.

That release wrote released_tuning.json, on the libraries of tests/bundle/format1. If a test here fails, mend
the package: users' files hold the same keys.
"""

import platform
import shutil
from pathlib import Path

import pytest

from itfs.bundle import manifest, writer
from itfs.ops.moe.checks import moe_problem
from itfs.reference.cases import moe_case
from itfs.tuning import choices
from tests.cli.processes import ROOT, python, sealed

CALLS = """
import torch, itfs
from itfs.reference import cases
from itfs.runtime import calls
from itfs.tuning import choices

with calls.recorded() as seen:
    itfs.asm_moe(**cases.moe_case(tokens=3))
    itfs.asm_moe(**cases.moe_case(tokens=9, experts=4, bias=True), expert_mask=torch.arange(8) < 4)
    itfs.fp8_gemm(**cases.gemm_case())
    itfs.fp8_grouped_gemm(**cases.gemm_case("masked"), expected_m=5)
    itfs.mm_fp8(**cases.mm_case())
    itfs.asm_moe(**cases.moe_case(tokens=5))
print([choices.known(problem) is not None for problem, _ in seen])
"""
SIZES = "tokens<=16 topk=2 experts=8 hidden=256 inter=128 gated=1"
BY_CHANNEL = "fc1_block_rows=1 fc2_block_rows=1"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundle holds x86-64 code")
def test_a_released_bundle_s_tuning_applies_to_it(tmp_path):
    bundle = shutil.copytree(ROOT / "tests/bundle/format1", tmp_path / "bundle")
    tuning = Path(__file__).with_name("released_tuning.json").read_bytes()
    writer.add(bundle, {manifest.TUNING: writer.Content(tuning)})
    output = python("-c", CALLS, **sealed(bundle, tmp_path))
    assert str([True] * 5 + [False]) in output and "Ignoring" not in output


@pytest.mark.parametrize(
    ("mode", "words"),
    [
        (
            "fp8_block",
            "hidden_states_dtype=1 fc1_block_rows=128 fc1_block_columns=128 fc2_block_rows=128 "
            "fc2_block_columns=128",
        ),
        (
            "int8_static",
            f"hidden_states_dtype=1 {BY_CHANNEL} fc1_smooth_scale fc2_smooth_scale per_tensor_quant_scale",
        ),
        ("fp8_input", f"hidden_states_dtype=3 {BY_CHANNEL}"),
        ("int4_a16", f"a16=1 hidden_states_dtype=1 {BY_CHANNEL}"),
    ],
)
def test_a_quantised_layer_has_its_released_key(mode, words):
    assert choices.key_of(moe_problem(moe_case(mode))).problem == f"{SIZES} {words}"
