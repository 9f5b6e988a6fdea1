"""Graphs, streams, threads, processes and memory."""

import contextlib
import contextvars
import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import itfs
from itfs.modes import MODES
from itfs.ops.moe import launch
from itfs.ops.moe.checks import moe_problem
from itfs.reference import cases
from itfs.reference.cases import moe_case
from itfs.runtime import call_cache as cache
from itfs.runtime import calls
from itfs.toolchain.launcher import Launcher
from tests.ops import exact
from tests.ops.judge import assert_exact, assert_moe, assert_same_bits
from tests.ops.layouts import padded
from tests.targets import planner, put

MODEL_SHAPES = [(256, 8, 7168, 2048), (256, 8, 7168, 256), (512, 10, 2048, 512), (8, 2, 4096, 14336)]
PADDED_SHAPES = [
    (128, 8, 2880, 160),
    (8, 1, 992, 32),
]  # their rows in scratch memory are padded to whole lines


@pytest.fixture
def gpu_target(target):
    if target.device == "cpu":
        pytest.skip("the CPU has no graphs or streams")
    return target


def run_python(source):
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", source], cwd=root, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("mode", ["bf16", "fp8_block", "int8_smooth"])
def test_a_graph_replays_with_new_routing_after_a_larger_eager_call(gpu_target, mode):
    case = gpu_target.put(moe_case(mode, tokens=40))
    itfs.asm_moe(**case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = itfs.asm_moe(**case)
    itfs.asm_moe(**gpu_target.put(moe_case(mode, tokens=900)))
    for seed in (1, 2):
        new = moe_case(mode, tokens=40, seed=seed)
        new["topk_ids"][: 10 * seed] = seed
        for name in ("hidden_states", "topk_weight", "topk_ids"):
            case[name].copy_(new[name])
        graph.replay()
        assert_moe(got, put(case, "cpu"))


@pytest.mark.parametrize(
    ("layout", "name", "values"),
    [
        ("masked", "masked_m", [[0, 70, 3], [1, 0, 69]]),
        ("offsets", "offsets", [[0, 0, 200, 210], [5, 6, 6, 141]]),
    ],
)
def test_a_graph_replays_with_a_new_selector(gpu_target, layout, name, values):
    case = exact.gemm_case(layout, m=70, n=136, k=272, groups=3)
    on_gpu = gpu_target.put(case)
    out, graph = itfs.fp8_grouped_gemm(**on_gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        itfs.fp8_grouped_gemm(**on_gpu, out=out)
    for selector in values:
        on_gpu[name].copy_(case[name].copy_(torch.tensor(selector)))
        out.zero_()
        graph.replay()
        assert_exact(out, exact.gemm_result(case), selector)


@pytest.mark.gpu
def test_the_first_call_of_a_process_may_be_captured():
    run_python("""
import itfs, torch
from itfs.reference import cases
from itfs import reference
few, many = (cases.moe_case("fp8_block", tokens=tokens, device="cuda") for tokens in (2, 2000))
gemm, graph = cases.gemm_case(device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    got = itfs.asm_moe(**few), itfs.asm_moe(**many), itfs.fp8_gemm(**gemm)
graph.replay()
for result, case in zip(got, (few, many)):
    want = reference.moe(**case)
    assert reference.worst_row_error(result, want) <= reference.moe_bound(case, want)
assert reference.worst_row_error(got[2], reference.gemm(**gemm)) < reference.BOUND_GEMM
""")


def test_a_call_waits_its_turn_on_the_current_stream(gpu_target):
    case = gpu_target.put(moe_case("fp8"))
    want, x = itfs.asm_moe(**case), case["hidden_states"]
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a launch on another stream would read the zeros
        got = itfs.asm_moe(**case | {"hidden_states": late.copy_(x)})
    torch.cuda.synchronize()
    assert_same_bits(got, want)


def test_two_streams_at_once_give_the_same_bits(gpu_target):
    pair = [gpu_target.put(moe_case("fp8_block", tokens=200, hidden=1024, seed=seed)) for seed in (0, 1)]
    wants, streams, results = [itfs.asm_moe(**case) for case in pair], [torch.cuda.Stream() for _ in pair], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # both queues fill meanwhile, and then run side by side
    for _ in range(50):
        for case, stream in zip(pair, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(itfs.asm_moe(**case))
    torch.cuda.synchronize()
    assert_same_bits(torch.stack(results), torch.stack(wants * 50))


@pytest.mark.gpu
def test_a_call_never_synchronises():
    case = put(moe_case("fp8", experts=4) | {"expert_mask": torch.arange(8) < 4}, "cuda")
    itfs.asm_moe(**case)
    torch.cuda._sleep(500_000_000)
    itfs.asm_moe(**case)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_tensors_on_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case = moe_case("fp8")
    with torch.cuda.device(0):
        got = itfs.asm_moe(**put(case, "cuda:1"))
        assert (got.device.index, torch.cuda.current_device()) == (1, 0)
    assert_moe(got, case)


def test_new_threads_may_call_at_once(target):
    case = target.put(moe_case("fp8", tokens=50))
    want = itfs.asm_moe(**case)
    # With its buffers given, a thread makes no torch call that would give it a GPU context.
    size = itfs.moe_workspace_size(**case)
    buffers = [
        {"output": torch.zeros_like(want), "workspace": want.new_empty(size, dtype=torch.uint8)}
        for _ in range(12)
    ]
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(contextvars.copy_context().run, itfs.asm_moe, **case, **own) for own in buffers]
    assert_same_bits(torch.stack([job.result() for job in jobs]), want.expand(12, -1, -1))


def test_a_forked_process_can_call(device):
    """CUDA itself can't be used across a fork, so only on the CPU does the parent call first."""
    run_python(f"""
import itfs, os, signal, torch
from itfs.reference import cases
from itfs import reference
torch.set_num_threads(1)  # torch's own threads don't survive a fork
case = cases.moe_case(tokens=64)
want, asm_moe = reference.moe(**case), itfs.asm_moe
def call():
    given = {{k: v.to("{device}") if torch.is_tensor(v) else v for k, v in case.items()}}
    torch.set_num_threads(2)
    got = asm_moe(**given)
    torch.set_num_threads(1)
    return reference.worst_row_error(got.cpu(), want) < reference.moe_bound(case)
assert "{device}" != "cpu" or call()
if os.fork() == 0:
    signal.alarm(200)
    os._exit(0 if call() else 1)
assert os.wait()[1] == 0
""")


def test_nothing_is_built_when_only_the_sizes_change(device, monkeypatch):
    itfs.asm_moe(**put(moe_case("fp8"), device))
    monkeypatch.setattr(Launcher, "of", lambda config: pytest.fail(f"{config} was looked for again"))
    for tokens, experts, hidden in ((1, 8, 256), (77, 3, 64), (65536, 2, 16)):
        case = moe_case("fp8_block", tokens=tokens, experts=experts, hidden=hidden, inter=16)
        assert itfs.asm_moe(**put(case, device)).shape == (tokens, hidden)


def test_the_cache_of_prepared_calls_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_KEYS", 4)
    for tokens in range(1, 12):
        case = moe_case(tokens=tokens, hidden=64, inter=64)
        assert_moe(itfs.asm_moe(**case), case)
        assert 0 < len(launch._cache.entries) <= 4
    for padding in range(16, 400, 16):
        assert_moe(itfs.asm_moe(**case | {"hidden_states": padded(case["hidden_states"], padding)}), case)
    assert max(map(len, launch._cache.entries.values())) == cache.MAX_VARIANTS


def test_a_call_that_gives_one_tensor_twice_is_remembered_too(device):
    case = put(moe_case(), device)
    x, a = case["hidden_states"], torch.ones(32, 32).to(device, torch.float8_e4m3fn)
    with calls.recorded() as prepared:
        for _ in range(3):
            itfs.asm_moe(**case, output=x)
            assert (itfs.mm_fp8(a, a) == 32).all()
        assert len(prepared) == 2
        with pytest.raises(TypeError, match="output"):
            itfs.asm_moe(**case, output=x.float())


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_new_tensors_like_the_last_are_not_checked_again(device, mode, monkeypatch):
    with mode():
        want = itfs.asm_moe(**put(moe_case("fp8"), device))
        monkeypatch.setattr(launch, "block_of", lambda arguments: pytest.fail("checked again"))
        assert_same_bits(itfs.asm_moe(**put(moe_case("fp8"), device)), want)


@pytest.mark.parametrize("name", ["fc1_scale", "fc2_smooth_scale", "w2_bias"])
def test_the_gradient_of_an_optional_input_is_not_dropped_silently(name):
    case = moe_case("int8_smooth", bias=True)
    case[name].requires_grad_()
    with torch.no_grad():
        want = itfs.asm_moe(**case)
    got = itfs.asm_moe(**case)
    assert_same_bits(got.detach(), want)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        got.sum().backward()


def test_a_workspace_serves_fewer_tokens(device):
    case = put(moe_case("int8_smooth", tokens=1500, hidden=64), device)
    workspace = torch.empty(itfs.moe_workspace_size(**case), dtype=torch.uint8, device=device)
    for tokens in (1, 17, 1024, 1025, 1500):
        fewer = case | {name: case[name][:tokens] for name in ("hidden_states", "topk_weight", "topk_ids")}
        assert_same_bits(itfs.asm_moe(**fewer, workspace=workspace), itfs.asm_moe(**fewer), tokens)


@pytest.mark.parametrize(("arch", "processors"), [("cpu", 16), ("sm_90a", 132), ("gfx942", 304)])
@pytest.mark.parametrize("mode", ["bf16", "fp8_block", "fp8_block_input", "int8_smooth", "int8_a16", "int4"])
def test_scratch_grows_with_the_tokens_and_stays_within_its_bound(arch, processors, mode):
    library = planner(MODES[mode].weights, arch)
    small = moe_problem(moe_case(mode, experts=1, hidden=256, inter=256))
    for experts, topk, hidden, inter in MODEL_SHAPES + PADDED_SHAPES:
        last = 0
        for tokens in (1, 2, 64, 256, 257, 1024, 1025, 4096, 65536):
            sizes = {"experts": experts, "topk": topk, "hidden": hidden, "inter": inter, "tokens": tokens}
            sizes |= dict.fromkeys(["hidden_states_stride", "output_stride"], hidden)
            sizes |= dict.fromkeys(["topk_ids_stride", "topk_weight_stride"], topk)
            problem = dataclasses.replace(small, sizes={**small.sizes, **sizes})
            needed = library.plan(problem.outline(), processors).workspace_bytes
            bound = 1.1 * (tokens * topk * (inter + hidden) * 2 + tokens * hidden) + 16 * 2**20
            assert last <= needed <= bound, sizes
            last = needed


@pytest.mark.gpu
def test_a_call_allocates_only_its_output_and_workspace():
    case = moe_case("fp8", experts=16, hidden=2048, inter=512, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = itfs.asm_moe(**case)
    rounding = 2**21  # of torch's allocator; the weights are 48 MiB
    extra = torch.cuda.max_memory_allocated() - before
    assert extra <= output.nbytes + itfs.moe_workspace_size(**case) + rounding


def test_torchs_default_device_and_dtype_do_not_matter():
    case, gemm = moe_case("fp8_input"), cases.mm_case() | {"alpha": 0.5}
    wants = itfs.asm_moe(**case), itfs.mm_fp8(**gemm)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), calls.forced(0):
            gots = itfs.asm_moe(**case), itfs.mm_fp8(**gemm)
    finally:
        torch.set_default_dtype(torch.float32)
    for got, want in zip(gots, wants, strict=True):
        assert_same_bits(got, want)
