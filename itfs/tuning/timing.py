"""Times calls as a model makes them: on a GPU, back to back in a graph.

A call that is timed alone ranks tactics differently, because its start can't overlap the end of the one
before it.
"""

import contextvars
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch

Call = Callable[[], object]

_REST_SECONDS = 0.1


def record(calls: Sequence[Call], device: torch.device) -> Call:
    """A function that makes the calls again, with the tactics that they take now.

    They must not allocate: a graph's own memory is slow to get, and torch keeps it afterwards.
    """
    calls[0]()  # loads the kernels
    if device.type == "cpu":
        return partial(contextvars.copy_context().run, lambda: [call() for call in calls])
    # A capture writes to tensors of torch's generator, which an earlier one may have made in inference mode.
    with torch.cuda.device(device), torch.inference_mode():
        torch.cuda.current_stream().synchronize()
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph() would also empty the allocator's cache, which takes longer than the timing.
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")  # other threads may go on using the GPU
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
    return graph.replay


def rest(device: torch.device) -> None:
    """An H100's power limiter takes 15% off sustained arithmetic. This waits for it to let go."""
    if device.type != "cpu":
        time.sleep(_REST_SECONDS)


def microseconds(recordings: Sequence[Call], device: torch.device, repeats: int) -> list[float]:
    """The median time of each. They take turns, so that a drifting clock slows all alike."""
    turns, count = [*recordings] * repeats, len(recordings)
    times = _cpu_times(turns) if device.type == "cpu" else _gpu_times(recordings, turns, device)
    return [statistics.median(times[index::count]) for index in range(count)]


def _gpu_times(recordings: Sequence[Call], turns: Sequence[Call], device: torch.device) -> list[float]:
    with torch.cuda.device(device), torch.inference_mode():
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
        for replay in recordings:  # uploads each graph, and puts the host ahead of the GPU
            replay()
        marks[0].record()
        for replay, mark in zip(turns, marks[1:], strict=True):
            replay()
            mark.record()
        marks[-1].synchronize()
        return [1e3 * start.elapsed_time(end) for start, end in pairwise(marks)]


def _cpu_times(turns: Sequence[Call]) -> list[float]:
    marks = [time.perf_counter()]
    for replay in turns:
        replay()
        marks.append(time.perf_counter())
    return [1e6 * (end - start) for start, end in pairwise(marks)]
