"""A wrong argument gets an error that names it, before anything is written, even after a right call."""

import inspect
import random
import re

import pytest
import torch

import itfs
from itfs.modes import MODES
from itfs.ops.sorting.checks import BUFFERS
from itfs.reference.cases import FP8, GEMM_LAYOUTS, gemm_case, mm_case, moe_case
from tests.ops import layouts
from tests.targets import put

SCRATCH = {"workspace", "a8", *BUFFERS}  # these may have any shape
WEIGHTS = {"w1", "w2", "rhs[0]", "b"}
ALIGNED = {"hidden_states", "fc1_smooth_scale", "output", "workspace", "lhs[0]", "a", "out"}
ANY_STRIDES = {"a8", "a8_scale", "lhs[1]", "rhs[1]"}


def every_other(tensor):
    return tensor.new_empty(*tensor.shape[:-1], 2 * tensor.shape[-1])[..., ::2]


def shuffled(tensor):
    marked = tensor.clone()
    marked.is_shuffled = True
    return marked


def spoilers(name, tensor):
    """The ways to make the argument `name` wrong."""
    other_device = "meta" if tensor.is_cpu else "cpu"
    ways = {"a list": lambda t: [1, 2], "an array": lambda t: torch.ones(2).numpy()}
    ways["elsewhere"] = lambda t: t.to(other_device)
    ways["sparse"] = lambda t: torch.ones(t.shape).to_sparse()
    if name != "workspace":
        ways["float64"] = lambda t: torch.zeros_like(t, dtype=torch.float64)
    if name in SCRATCH:
        ways["empty"] = lambda t: t[:0]
    else:
        ways["more axes"] = lambda t: t[..., None, None, None]
        if name != "expert_mask":
            ways["wider"] = lambda t: t.new_empty(*t.shape[:-1], t.shape[-1] + 3)
    if name in ALIGNED or (name in WEIGHTS and not tensor.is_cpu):
        ways["misaligned"] = layouts.misaligned
    if name not in ANY_STRIDES and tensor.numel() > 1:
        ways["strided"] = every_other
    if name in ("hidden_states", "output", "a", "lhs[0]", "out"):
        ways["odd row stride"] = lambda t: t.new_empty(*t.shape[:-1], t.shape[-1] + 1)[..., :-1]
    if name in ("output", "out"):
        ways["expanded"] = lambda t: t[..., :1, :].expand_as(t)
    if name in WEIGHTS:
        ways["shuffled"] = shuffled
    return ways


def assert_refused(function, case, name, written, why=""):
    for tensor in written:
        tensor.fill_(3)
    with pytest.raises((ValueError, TypeError)) as caught:
        function(**case)
        pytest.fail(f"{name} was accepted: {why}")
    assert re.search(rf"(?<!\w){re.escape(name)}(?!\w)", str(caught.value)), why
    assert all((tensor == 3).all() for tensor in written), why


@pytest.mark.parametrize("mode", MODES)
def test_random_wrong_tensors_for_asm_moe(device, mode):
    rng = random.Random(mode)
    sizes = {"tokens": rng.randint(2, 9), "experts": 4, "hidden": 192, "inter": 160}
    case = moe_case(mode, **sizes, gated=rng.random() < 0.5, bias=True)
    case["expert_mask"] = torch.arange(6) < 4
    case |= {name: torch.empty(300, dtype=dtype) for name, dtype in BUFFERS.items()}
    case["output"] = torch.empty(sizes["tokens"], 192, dtype=torch.half if mode == "fp16" else torch.bfloat16)
    case = put(case, device)
    case["workspace"] = torch.empty(itfs.moe_workspace_size(**case), dtype=torch.uint8, device=device)
    itfs.asm_moe(**case)
    wrong = [
        (name, why, spoil)
        for name, tensor in case.items()
        if isinstance(tensor, torch.Tensor)
        for why, spoil in spoilers(name, tensor).items()
    ]
    for name, why, spoil in rng.sample(wrong, 40):
        written = [case["output"], case["sorted_token_ids"]]
        assert_refused(itfs.asm_moe, case | {name: spoil(case[name])}, name, written, why)


@pytest.mark.parametrize("layout", GEMM_LAYOUTS)
def test_every_wrong_tensor_for_a_gemm(device, layout):
    function = itfs.fp8_gemm if layout in ("normal", "batched") else itfs.fp8_grouped_gemm
    case = put(gemm_case(layout, m=3), device)
    case["out"] = function(**case)
    function(**case)
    for key, value in case.items():
        pair = isinstance(value, tuple)
        for index, tensor in enumerate(value if pair else [value]):
            name = f"{key}[{index}]" if pair else key
            for why, spoil in spoilers(name, tensor).items():
                bad = (*value[:index], spoil(tensor), *value[index + 1 :]) if pair else spoil(tensor)
                assert_refused(function, case | {key: bad}, name, [case["out"]], why)
        if pair:
            assert_refused(function, case | {key: value[0]}, key, [case["out"]], "not a pair")


@pytest.mark.parametrize("prepared", [True, False])
def test_every_wrong_tensor_for_mm(device, prepared):
    case = put(mm_case(prepared=prepared), device)
    case["out"] = itfs.mm_fp8(**case)
    itfs.mm_fp8(**case)
    for name, tensor in case.items():
        for why, spoil in spoilers(name, tensor).items():
            assert_refused(itfs.mm_fp8, case | {name: spoil(tensor)}, name, [case["out"]], why)


@pytest.mark.parametrize(
    ("mode", "name", "change"),
    [
        ("bf16", "w1", lambda case: case["w1"].mT),
        ("bf16", "w1", lambda case: case["w1"].mT.contiguous()),
        ("bf16", "w2", lambda case: case["w2"].mT.contiguous()),
        ("bf16", "w2", lambda case: case["w2"].half()),
        ("bf16", "w1", lambda case: None),
        ("bf16", "hidden_states", lambda case: case["hidden_states"].half()),
        ("bf16", "hidden_states", lambda case: case["hidden_states"].to(FP8)),
        ("bf16", "topk_ids", lambda case: case["topk_ids"].repeat(1, 17)),
        ("bf16", "fc1_scale", lambda case: torch.ones(8)),
        ("bf16", "block_shape", lambda case: (128, 128)),
        ("bf16", "activation", lambda case: "swiglu"),
        ("bf16", "activation", lambda case: 0),
        ("bf16", "activation", lambda case: ["silu"]),
        ("bf16", "a16", lambda case: "no"),
        ("bf16", "batch_invariant", lambda case: 2),
        ("bf16", "w1_bias", lambda case: torch.ones(8, 192).half()),
        ("bf16", "expert_mask", lambda case: torch.ones(7, dtype=torch.bool)),
        ("bf16", "expert_mask", lambda case: torch.arange(5000) < 8),
        ("bf16", "per_tensor_quant_scale", lambda case: torch.ones(1)),
        ("fp8_a16", "per_tensor_quant_scale", lambda case: torch.ones(1)),
        ("fp8_input", "per_tensor_quant_scale", lambda case: torch.ones(1)),
        ("fp8_input", "a8_scale", lambda case: None),
        ("fp8_input", "a8", lambda case: case["hidden_states"]),
        ("fp8", "a8", lambda case: torch.empty(3, dtype=torch.int8)),
        ("fp8", "fc2_scale", lambda case: None),
        ("fp8", "block_shape", lambda case: (128, 128)),
        ("fp8_block64", "block_shape", lambda case: None),
        ("fp8_block", "block_shape", lambda case: (128, 100)),
        ("fp8_block", "block_shape", lambda case: 128),
        ("fp8_block", "block_shape", lambda case: (torch.ones(2), 128)),
    ],
)
def test_right_shape_wrong_meaning(device, mode, name, change):
    case = moe_case(mode, inter=96) | {"output": torch.empty(16, 256, dtype=torch.bfloat16)}
    itfs.asm_moe(**put(case, device))
    case = put(case | {name: change(case)}, device)
    assert_refused(itfs.asm_moe, case, name, [case["output"]])


@pytest.mark.parametrize("name", inspect.signature(itfs.asm_moe).parameters)
def test_a_remembered_call_overlooks_no_argument(name):
    case = moe_case()
    itfs.asm_moe(**case)
    assert_refused(itfs.asm_moe, case | {name: "wrong"}, name, [])


def test_the_workspace_size_shows_the_arguments_of_asm_moe():
    assert inspect.signature(itfs.moe_workspace_size).parameters == inspect.signature(itfs.asm_moe).parameters


def test_a_transposed_rhs_is_told_the_way_out():
    case = gemm_case(n=64, k=256)
    b, scale = case["rhs"]
    with pytest.raises(ValueError, match=r"k = 256 columns.*rhs\[0\]\.mT"):
        itfs.fp8_gemm(case["lhs"], (b.mT.contiguous(), scale.mT))


def test_weights_that_are_marked_as_shuffled_later_are_refused():
    case = moe_case()
    itfs.asm_moe(**case)
    case["w2"].is_shuffled = True
    with pytest.raises(ValueError, match=r"itfs\.from_aiter\(w2\)"):
        itfs.asm_moe(**case)


@pytest.mark.parametrize("values", [[-1, -1, 0, 1], [1, 1, 1, 0], [0, 0, 0, 1]], ids=["map", "more", "fewer"])
def test_the_cpu_reads_the_mask_on_every_call(values):
    case = moe_case(experts=2) | {"expert_mask": torch.tensor([0, 0, 1, 1])}
    case["output"] = itfs.asm_moe(**case)
    itfs.asm_moe(**case)
    case["expert_mask"].copy_(torch.tensor(values))
    assert_refused(itfs.asm_moe, case, "expert_mask", [case["output"]])


@pytest.mark.parametrize("name", ["hidden_states", "output"])
def test_a_workspace_that_overlaps_is_refused(device, name):
    case = put(moe_case(), device)
    workspace = torch.empty(itfs.moe_workspace_size(**case) + 8192, dtype=torch.uint8, device=device)
    case |= {"output": itfs.asm_moe(**case), "workspace": workspace}
    itfs.asm_moe(**case)
    case[name] = workspace[16 : 16 + 8192].view(torch.bfloat16).view(16, 256)
    assert_refused(itfs.asm_moe, case, "workspace", [case["output"]])


@pytest.mark.parametrize(
    ("rows", "columns"),
    [(slice(1, 17), slice(256)), (slice(16), slice(8, 264)), (slice(0, 32, 2), slice(256))],
    ids=["later rows", "later columns", "other stride"],
)
@pytest.mark.parametrize("names", [("hidden_states", "output"), ("output", "hidden_states")])
def test_an_output_on_other_rows_of_the_input_is_refused(device, names, rows, columns):
    case, buffer = put(moe_case(), device), torch.ones(32, 512, dtype=torch.bfloat16, device=device)
    case |= zip(names, (buffer[:16, :256], buffer[rows, columns]), strict=True)
    assert_refused(itfs.asm_moe, case, "output", [buffer])


def test_tensors_without_memory_are_refused():
    with pytest.raises(ValueError, match="hidden_states must have memory"):
        itfs.asm_moe(**put(moe_case(), "meta"))


IDS, WEIGHT = torch.zeros(4, 2, dtype=torch.int32), torch.ones(4, 2)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("num_experts", lambda: itfs.moe_sorting(IDS, WEIGHT, 0)),
        ("num_experts", lambda: itfs.moe_sorting(IDS, WEIGHT, 4.0)),
        ("block_size", lambda: itfs.moe_sorting(IDS, WEIGHT, 4, 0)),
        ("topk_ids", lambda: itfs.moe_sorting(WEIGHT, IDS, 4)),
        ("topk_weight", lambda: itfs.moe_sorting(IDS, WEIGHT[:2], 4)),
        ("expert_mask", lambda: itfs.moe_sorting(IDS, WEIGHT, 4, expert_mask=torch.arange(3) > 0)),
        ("expert_mask", lambda: itfs.moe_sorting(IDS, WEIGHT, 4, expert_mask=torch.arange(4))),
        ("offsets", lambda: itfs.fp8_grouped_gemm(**gemm_case("batched"))),
        ("masked_m", lambda: itfs.fp8_grouped_gemm(**gemm_case("offsets"), masked_m=IDS)),
        ("expected_m", lambda: itfs.fp8_grouped_gemm(**gemm_case("masked"), expected_m=-1)),
        ("rhs[0]", lambda: itfs.fp8_gemm(**gemm_case(n=12))),
        ("out_dtype", lambda: itfs.mm_fp8(**mm_case(), out_dtype=torch.float32)),
        ("out", lambda: itfs.mm_fp8(**mm_case(), out_dtype=WEIGHT, out=WEIGHT)),
        ("alpha must be a Python number", lambda: itfs.mm_fp8(**mm_case() | {"alpha": "2"})),
        ("path", lambda: itfs.load_bundle(None)),
        ("dtype", lambda: itfs.quantize(WEIGHT, torch.float16)),
        ("block_shape", lambda: itfs.quantize(WEIGHT, FP8, (3, 3))),
        ("w", lambda: itfs.quantize(WEIGHT, "int4")),
        ("w", lambda: itfs.quantize(IDS, FP8)),
        ("w", lambda: itfs.from_aiter(IDS)),
        ("w", lambda: itfs.prepare_low_latency_gemm_weights(WEIGHT.to(FP8))),
    ],
)
def test_the_other_functions(name, call):
    assert_refused(call, {}, name, [])
