"""The tuner's graphs, against a stand-in for torch.cuda whose clock runs only while a graph does."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

import itfs
from itfs.reference.cases import gemm_case, mm_case, moe_case
from itfs.runtime import calls
from itfs.runtime.problem import DEFAULT
from itfs.tuning import timing
from itfs.tuning.trial import Trial
from tests.targets import put

GPU = torch.device("cuda", 1)


class StandInCuda:
    """Has the rules of capture: a side stream, no wait inside it, and no replay before its end."""

    def __init__(self):
        self.device_index, self.on_side_stream, self.capturing = 0, False, None
        self.clock, self.ran = 0.0, []

    def launch(self, name, microseconds):
        if self.capturing is not None:
            self.capturing.append((name, microseconds))
        else:
            self.ran.append(name)
            self.clock += microseconds

    @contextlib.contextmanager
    def _setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def device(self, device):
        return self._setting("device_index", device.index)

    def stream(self, stream):
        assert stream.device_index == GPU.index
        return self._setting("on_side_stream", True)

    def Stream(self):
        return SimpleNamespace(device_index=self.device_index, synchronize=self._synchronize)

    current_stream = Stream

    def _synchronize(self):
        assert self.capturing is None

    def CUDAGraph(self):
        launches = []

        def capture_begin(capture_error_mode):
            assert self.on_side_stream and self.capturing is None and capture_error_mode == "thread_local"
            self.capturing = launches

        def capture_end():
            assert self.on_side_stream
            self.capturing = None

        def replay():
            assert self.capturing is None and self.device_index == GPU.index
            for launch in launches:
                self.launch(*launch)

        return SimpleNamespace(capture_begin=capture_begin, capture_end=capture_end, replay=replay)

    def Event(self, enable_timing):
        assert enable_timing
        event = SimpleNamespace(synchronize=self._synchronize)
        event.record = lambda: setattr(event, "at", self.clock)
        event.elapsed_time = lambda end: (end.at - event.at) / 1e3
        return event


@pytest.fixture
def cuda(monkeypatch):
    stand_in = StandInCuda()
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=stand_in, inference_mode=torch.inference_mode))
    return stand_in


def test_graphs_take_turns_and_each_gets_its_own_time(cuda):
    quick = timing.record([lambda: cuda.launch("q", 5)] * 2, GPU)
    slow = timing.record([lambda: cuda.launch("s", 70)], GPU)
    cuda.ran.clear()
    assert timing.microseconds([quick, slow], GPU, repeats=3) == pytest.approx([10, 70])
    assert "".join(cuda.ran) == "qqs" * 4
    assert (cuda.device_index, cuda.on_side_stream) == (0, False)


def test_an_error_ends_the_capture(cuda):
    with pytest.raises(ZeroDivisionError):
        timing.record([lambda: None, lambda: 1 / 0], GPU)
    assert (cuda.capturing, cuda.device_index, cuda.on_side_stream) == (None, 0, False)


def trial_of(function, case):
    with calls.recorded() as seen:
        function(**case)
    return Trial(seen[0][0])


def graph_of(trial, cuda, monkeypatch, cold_bytes, seed=0):
    """The arguments of each call in a graph. The calls run on the CPU too, which checks them."""
    monkeypatch.setattr("itfs.tuning.trial._COLD_BYTES", cold_bytes)
    run, trial._device = trial._run, GPU
    trial._run = lambda **case: (run(**case), cuda.launch(case, 200))
    assert trial.microseconds([DEFAULT], 3, seed) == pytest.approx([200])
    trial._run = run
    return cuda.ran[-trial._length_and_estimate[0] :]


@pytest.mark.parametrize(
    ("function", "case", "weights"),
    [
        (itfs.fp8_gemm, gemm_case, lambda case: case["rhs"][0]),
        (itfs.fp8_grouped_gemm, lambda: gemm_case("masked"), lambda case: case["rhs"][0]),
        (itfs.mm_fp8, mm_case, lambda case: case["b"]),
    ],
)
def test_a_gemm_takes_enough_copies_of_its_weights_in_turn(cuda, monkeypatch, function, case, weights):
    given = weights(case := case())
    graph = list(map(weights, graph_of(trial_of(function, case), cuda, monkeypatch, 4.5 * given.nbytes)))
    assert len({tensor.data_ptr() for tensor in graph}) == len(graph) == 5
    assert all(torch.equal(tensor.view(torch.uint8), given.view(torch.uint8)) for tensor in graph)


def test_a_large_layer_is_not_copied_but_each_call_has_other_experts(cuda, monkeypatch):
    case = moe_case(tokens=1, experts=16, hidden=32, inter=32) | {"expert_mask": torch.arange(32) % 2}
    trial, half = trial_of(itfs.asm_moe, case), (case["w1"].nbytes + case["w2"].nbytes) / 2
    graphs = [graph_of(trial, cuda, monkeypatch, half, seed) for seed in (0, 1)]
    assert all(call["w1"] is case["w1"] and "workspace" in call for call in graphs[0])
    first, second = ([call["topk_ids"][0].tolist() for call in graph] for graph in graphs)
    assert [ids[0] for ids in first] == [1, 3, 5, 7, 9, 11, 13, 15]
    assert first != second


@pytest.mark.gpu
@pytest.mark.parametrize("inference", [False, True])
def test_timing_leaves_no_memory_behind_and_a_later_capture_works(inference):
    case = put(moe_case("fp8_block", tokens=40), "cuda")
    want = itfs.asm_moe(**case)
    before = torch.cuda.memory_allocated()
    with torch.inference_mode(inference):
        assert trial_of(itfs.asm_moe, case).microseconds([DEFAULT], 3)[0] > 0
    assert torch.cuda.memory_allocated() - before < 1 << 20
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = itfs.asm_moe(**case)
    graph.replay()
    assert torch.equal(got, want)
