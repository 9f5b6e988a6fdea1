"""Compares itfs with another MoE back end of vLLM, on a GPU of 80 GB: logprobs at 4 layers, times at 48."""

import argparse
import contextlib
import json
import multiprocessing.connection
import os
import signal
import sys
import time
from itertools import takewhile
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.engine import child

# With more layers a random model is chaotic, and differs as much from itself in another batch.
LAYERS = {"agree": 4, "time": 48}
MEAN_DIFFERENCE = {"bf16": 0.05, "fp8": 0.15}


class Engine:
    def __init__(self, task: str, weights: str, backend: str, folder: Path, options: dict[str, Any]) -> None:
        self.folder = folder
        self.result: dict[str, Any] | None = None
        self.kernels: list[str] | None = None
        folder.mkdir(parents=True, exist_ok=True)
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        arguments = (theirs, folder, weights, LAYERS[task], task, options | {"moe_backend": backend})
        self.process = context.Process(target=child.serve, args=arguments)
        self.process.start()

    def proceed(self) -> None:
        self.pipe.send(None)

    def answer(self, seconds: float) -> Any:
        """None if the engine fails or takes too long."""
        if self.pipe in multiprocessing.connection.wait([self.pipe, self.process.sentinel], seconds):
            with contextlib.suppress(EOFError, OSError):
                return self.pipe.recv()
        print(f"{self.folder.name} gave no answer: see {self.folder / 'engine.log'}", flush=True)
        return None

    def stop(self) -> None:
        if self.pipe.closed:
            return
        self.pipe.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def run_together(engines: list[Engine], timed: bool, seconds: float) -> None:
    """The engines start side by side. Each is timed while the others are idle."""
    began = time.monotonic()
    for engine in engines:
        with contextlib.suppress(OSError):
            engine.proceed()
    for engine in engines:
        engine.kernels = engine.answer(max(0, began + seconds - time.monotonic()))
        print(f"{engine.folder.name}, after {time.monotonic() - began:.0f} s: {engine.kernels}", flush=True)
        if engine.kernels is None:
            engine.stop()
    started = [engine for engine in engines if engine.kernels is not None]
    for turn in [[engine] for engine in started] if timed else [started]:
        for engine in turn:
            engine.proceed()
        for engine in turn:
            engine.result = engine.answer(seconds)
            (engine.folder / "result.json").write_text(json.dumps(engine.result))
    for engine in engines:
        engine.stop()


def agreement(weights: str, theirs: dict[str, Any], ours: dict[str, Any]) -> tuple[str, bool]:
    given, zeroed = (
        fmean(abs(a - b) for a, b in zip(theirs["given"], ours[key], strict=True))
        for key in ("given", "zeroed")
    )
    same = [
        abs(a[1] - b[1])
        for pair in zip(theirs["decoded"], ours["decoded"], strict=True)
        for a, b in takewhile(lambda steps: steps[0][0] == steps[1][0], zip(*pair, strict=True))
    ]
    decoded, bound = fmean(same or [float("nan")]), MEAN_DIFFERENCE[weights]
    text = (
        f"{weights}, mean logprob difference (at most {bound}): {given:.4f} over {len(ours['given'])} given "
        f"tokens, {zeroed:.4f} with zeroed experts; {decoded:.4f} over the {len(same)} of "
        f"{sum(map(len, ours['decoded']))} greedy tokens before the two part"
    )
    return text, given <= bound < zeroed and decoded <= bound


def speed(weights: str, theirs: dict[str, list[float]], ours: dict[str, list[float]]) -> tuple[str, bool]:
    lines = [f"{weights:<14}{'baseline ms (range)':>28}{'itfs ms (range)':>28}  speed-up"]
    for cell in ours:
        both = (
            f"{median(ms):.3f} ({min(ms):.2f}-{max(ms):.2f})".rjust(28) for ms in (theirs[cell], ours[cell])
        )
        lines.append(f"{cell:<14}{''.join(both)}{median(theirs[cell]) / median(ours[cell]):10.3f}")
    return "\n".join(lines), True


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.engine", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--weights", nargs="+", choices=MEAN_DIFFERENCE, default=["fp8", "bf16"])
    parser.add_argument("--baseline", default="triton", help="vLLM's --moe-backend to compare with")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="for both engines' LLM(), as JSON")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for an engine to start")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/engine"))
    args = parser.parse_args()
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")

    pairs = {
        (task, weights): [
            Engine(task, weights, backend, args.output / f"{task}-{weights}-{role}", args.engine_args)
            for role, backend in (("baseline", args.baseline), ("itfs", "itfs"))
        ]
        for task in args.tasks
        for weights in args.weights
    }
    small = [engine for (task, _), pair in pairs.items() if task == "agree" for engine in pair]
    passed = True
    try:
        run_together(small, False, args.timeout)
        for (task, weights), pair in pairs.items():
            if task == "time":  # in bf16 the model takes 61 GB
                for engines in [pair] if weights == "fp8" else [pair[:1], pair[1:]]:
                    run_together(engines, True, args.timeout)
            theirs, ours = (engine.result for engine in pair)
            report = agreement if task == "agree" else speed
            text, good = (
                report(weights, theirs, ours) if theirs and ours else (f"{task} {weights} failed", False)
            )
            print(text, flush=True)
            passed &= good
    finally:
        for pair in pairs.values():
            for engine in pair:
                engine.stop()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
