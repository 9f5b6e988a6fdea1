"""The clocks. `call(copy)` runs the work once, on that copy of the weights."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch

Call = Callable[[int], object]

# The power limiter takes 15% off sustained arithmetic, so every figure starts from the same rest.
REST_SECONDS = 0.1
_LIGHT_REST_SHARE = 0.2  # of that rest, between two figures that draw little power
_SHORTEST_GRAPH_US = 600  # hides the gap between two replays
_REPLAYS_US = 20_000
_last_was_light = False


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(call: Call, copies: int, rounds: int) -> torch.cuda.CUDAGraph:
    # torch.cuda.graph() would empty the allocator's cache each time, which takes longer than the timing.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for index in range(rounds * copies):
            call(index % copies)
    finally:
        graph.capture_end()
    return graph


def _replay_us(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))


def _rest(is_light: bool) -> None:
    global _last_was_light
    time.sleep(REST_SECONDS * (_LIGHT_REST_SHARE if is_light and _last_was_light else 1))
    _last_was_light = is_light


def graph_us(call: Call, copies: int, quick: bool = False, is_light: bool = False) -> float:
    """A call's median time in a graph of back-to-back calls. `quick` skips the rest: for sweeps."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        call(0)
        torch.cuda.synchronize()
        graph = _capture(call, copies, 1)
        round_us = _replay_us(graph, 1)
        rounds = math.ceil(_SHORTEST_GRAPH_US / round_us)
        if rounds > 1:
            graph = _capture(call, copies, rounds)
        if not quick:
            _rest(is_light)
        replays = 3 if quick else max(5, min(21, int(_REPLAYS_US / (rounds * round_us))))
        return _replay_us(graph, replays) / (rounds * copies)


def wall_us(call: Call, copies: int, calls: int) -> float:
    """The median time until a call returns: on a GPU, what it costs the host."""
    marks = [time.perf_counter()]
    for index in range(calls):
        call(index % copies)
        marks.append(time.perf_counter())
    return 1e6 * statistics.median(end - start for start, end in pairwise(marks))
