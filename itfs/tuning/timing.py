"""Times a call as a model meets it: on a GPU, with its weights out of the cache."""

import statistics
import time
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor


class ColdTimer:
    """Reads `flushed_bytes` of other data before each call, which also keeps the host ahead of the GPU."""

    def __init__(self, device: torch.device, flushed_bytes: int) -> None:
        self._device, self._flushed_bytes = device, flushed_bytes

    def microseconds(self, call: Callable[[], object], repeats: int) -> float:
        """The median of `repeats` calls."""
        measure = self._cpu_times if self._device.type == "cpu" else self._gpu_times
        return statistics.median(measure(call, repeats))

    @cached_property
    def _other_data(self) -> Tensor:
        return torch.zeros(self._flushed_bytes // 4, dtype=torch.float32, device=self._device)

    def _gpu_times(self, call: Callable[[], object], repeats: int) -> list[float]:
        stream = torch.cuda.current_stream(self._device)
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in pairs:
            self._other_data.sum()  # a read: the dirty lines of a write would slow the call that follows
            start.record(stream)
            call()
            end.record(stream)
        stream.synchronize()
        return [1e3 * start.elapsed_time(end) for start, end in pairs]

    def _cpu_times(self, call: Callable[[], object], repeats: int) -> list[float]:
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - start))
        return times
