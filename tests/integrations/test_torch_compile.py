import enum
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import itfs
from itfs.reference import cases


class Activation(enum.Enum):
    Gelu = 1


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def traced(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def every_operation(plain, quantized, normal, contiguous, masked, offsets, mm):
    return (
        itfs.asm_moe(**plain),
        itfs.asm_moe(**quantized),
        itfs.fp8_gemm(**normal),
        itfs.fp8_grouped_gemm(**contiguous),
        itfs.fp8_grouped_gemm(**masked, expected_m=masked["lhs"][0].shape[1]),
        itfs.fp8_grouped_gemm(**offsets),
        itfs.mm_fp8(**mm),
    )


def every_case(tokens, device):
    contiguous = cases.gemm_case("contiguous", m=128 * tokens, n=16, k=128, groups=2, device=device)
    return (
        cases.moe_case("bf16", tokens=tokens, bias=True, device=device),
        cases.moe_case("fp8_block_input", tokens=tokens, device=device),
        cases.gemm_case("normal", m=tokens, device=device),
        contiguous,
        cases.gemm_case("masked", m=tokens, device=device),
        cases.gemm_case("offsets", m=tokens, device=device),
        cases.mm_case(m=tokens, device=device),
    )


def test_one_graph_serves_every_token_count_with_eager_bits(device):
    backend = CompileCounterWithBackend("inductor")
    compiled = torch.compile(every_operation, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (7, 11, 33):  # torch ties together sizes that are equal in the first call
        arguments = every_case(tokens, device)
        for got, want in zip(compiled(*arguments), every_operation(*arguments), strict=True):
            assert got.dtype == want.dtype and torch.equal(got, want)
    assert backend.frame_count == 1


@pytest.mark.parametrize("mode", ["fp8_block64", "int8_static", "int4_a16"])
def test_options_reach_the_kernel(mode):
    case = cases.moe_case(mode, dtype=torch.float16) | {"activation": Activation.Gelu}
    assert torch.equal(traced(lambda: itfs.asm_moe(**case))(), itfs.asm_moe(**case))


def test_output_may_be_the_input_and_buffers_are_filled():
    case = cases.moe_case()
    want, sorted_ids = itfs.asm_moe(**case), itfs.moe_sorting(case["topk_ids"], case["topk_weight"], 8)
    counts, workspace = torch.zeros(2).int(), torch.empty(itfs.moe_workspace_size(**case), dtype=torch.uint8)
    options = {"output": case["hidden_states"], "num_valid_ids": counts, "workspace": workspace}
    assert traced(lambda: itfs.asm_moe(**case, **options))() is case["hidden_states"]
    assert torch.equal(case["hidden_states"], want) and torch.equal(counts, sorted_ids[3])


def test_moe_sorting_traces():
    routing = cases.routing(9, 8, 2)
    got, want = (f(**routing, num_experts=8) for f in (traced(itfs.moe_sorting), itfs.moe_sorting))
    assert torch.equal(got[3], want[3]) and torch.equal(got[0][: want[3][0]], want[0][: want[3][0]])


def test_masked_rows_of_out_are_left_untouched():
    case = cases.gemm_case("masked", m=6)
    case["masked_m"].fill_(2)
    out = torch.full((4, 6, 256), 7.0, dtype=torch.bfloat16)
    traced(itfs.fp8_grouped_gemm)(**case, out=out)
    assert torch.equal(out[:, :2], itfs.fp8_grouped_gemm(**case)[:, :2]) and (out[:, 2:] == 7).all()


def test_mm_fp8_takes_a_number_and_out_in_fourth_place():
    case, out = cases.mm_case(), torch.empty(16, 256, dtype=torch.float16)
    traced(itfs.mm_fp8, dynamic=True)(case["a"], case["b"], 0.001, out)
    assert torch.equal(out, itfs.mm_fp8(case["a"], case["b"], 0.001, torch.float16))


def test_a_bad_argument_keeps_its_error():
    with pytest.raises(ValueError, match="fc1_scale must be given"):
        traced(itfs.asm_moe)(**cases.moe_case("fp8") | {"fc1_scale": None})


@pytest.mark.parametrize("wrap", [lambda function: function, traced], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("name", "make_case", "pick"),
    [
        ("asm_moe", cases.moe_case, lambda case: case["hidden_states"]),
        ("asm_moe", cases.moe_case, lambda case: case["w2"]),
        ("fp8_gemm", cases.gemm_case, lambda case: case["lhs"][1]),
        ("fp8_grouped_gemm", lambda: cases.gemm_case("offsets"), lambda case: case["rhs"][0]),
        ("mm_fp8", cases.mm_case, lambda case: case["alpha"]),
    ],
)
def test_forward_works_and_backward_is_a_clear_error(wrap, name, make_case, pick):
    case, operation = make_case(), getattr(itfs, name)
    want = operation(**case)
    pick(case).requires_grad_()
    got = wrap(operation)(**case)
    assert torch.equal(got, want)
    with pytest.raises(NotImplementedError, match=f"itfs.{name} is for inference"):
        got.sum().backward()


def test_backward_is_an_error_with_an_output_in_place():
    def layer(x, case):
        doubled = x * 2
        return itfs.asm_moe(doubled, **case, output=doubled)

    case = cases.moe_case()
    x = case.pop("hidden_states").requires_grad_()
    got = traced(layer)(x, case)
    assert torch.equal(got, itfs.asm_moe(x.detach() * 2, **case))
    with pytest.raises(NotImplementedError, match="no backward"):
        got.sum().backward()


def test_eager_calls_register_nothing_and_a_first_traced_call_does():
    script = """
import sys, torch, itfs
from itfs.reference import cases
from itfs.ops.moe import call as moe
case = cases.moe_case()
want = moe.asm_moe(**case)
assert "itfs.ops.torch_ops" not in sys.modules and "torch._dynamo" not in sys.modules
assert torch.equal(torch.compile(lambda: itfs.asm_moe(**case), fullgraph=True, backend="eager")(), want)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
