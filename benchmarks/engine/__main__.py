"""Compares itfs with another MoE back end of vLLM: the time of a step, then the logprobs of four layers."""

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
from benchmarks.engine.configs import MODELS


class Engine:
    """Its `answers` are, in turn: its kernels once it has started, its times, and its logprobs."""

    def __init__(self, model: str, backend: str, folder: Path, cells: list[str], options: dict) -> None:
        self.model, self.folder = model, folder
        self.answers: list[Any] = []
        folder.mkdir(parents=True, exist_ok=True)
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        arguments = (theirs, folder, MODELS[model].config, cells, options | {"moe_backend": backend})
        self.process = context.Process(target=child.serve, args=arguments)
        self.process.start()

    def receive(self, seconds: float) -> None:
        """Stops the engine if it fails or takes too long."""
        if self.pipe in multiprocessing.connection.wait([self.pipe, self.process.sentinel], seconds):
            with contextlib.suppress(EOFError, OSError):
                self.answers.append(self.pipe.recv())
                (self.folder / "result.json").write_text(json.dumps(self.answers))
                return
        print(f"{self.folder.name} gave no answer: see {self.folder / 'engine.log'}", flush=True)
        self.stop()

    def stop(self) -> None:
        if self.pipe.closed:
            return
        self.pipe.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def advance(engines: list[Engine], seconds: float) -> None:
    """Has the engines take their next step side by side."""
    deadline = time.monotonic() + seconds
    alive = [engine for engine in engines if not engine.pipe.closed]
    for engine in alive:
        with contextlib.suppress(OSError):
            engine.pipe.send(None)
    for engine in alive:
        engine.receive(max(0, deadline - time.monotonic()))


def agreement(model: str, theirs: dict[str, Any], ours: dict[str, Any]) -> bool:
    given, zeroed = (
        fmean(abs(a - b) for a, b in zip(theirs["given"], ours[key], strict=True))
        for key in ("given", "zeroed")
    )
    same = [
        abs(a[1] - b[1])
        for pair in zip(theirs["decoded"], ours["decoded"], strict=True)
        for a, b in takewhile(lambda steps: steps[0][0] == steps[1][0], zip(*pair, strict=True))
    ]
    decoded, bound = fmean(same or [float("nan")]), MODELS[model].most_difference
    print(
        f"{model}, mean logprob difference (at most {bound}): {given:.4f} over {len(ours['given'])} given "
        f"tokens, {zeroed:.4f} with zeroed experts; {decoded:.4f} over the {len(same)} of "
        f"{sum(map(len, ours['decoded']))} greedy tokens before the two part",
        flush=True,
    )
    return given <= bound < zeroed and decoded <= bound


def speed(model: str, theirs: dict[str, list[float]], ours: dict[str, list[float]]) -> None:
    print(f"{model:<14}{'baseline ms (range)':>28}{'itfs ms (range)':>28}  speed-up")
    for cell in ours:
        both = (
            f"{median(ms):.3f} ({min(ms):.2f}-{max(ms):.2f})".rjust(28) for ms in (theirs[cell], ours[cell])
        )
        print(f"{cell:<14}{''.join(both)}{median(theirs[cell]) / median(ours[cell]):10.3f}", flush=True)


def run(engines: list[Engine], gib: float, seconds: float) -> bool:
    """Starts as many engines at once as the GPU holds. Each is timed while the others are idle."""
    waiting, began, passed = list(engines), time.monotonic(), 0
    running: list[Engine] = []
    while waiting or running:
        new: list[Engine] = []
        while waiting and sum(MODELS[each.model].gib for each in (*running, *new, waiting[0])) <= gib:
            new.append(waiting.pop(0))
        advance(new, seconds)
        for engine in new:
            print(
                f"{engine.folder.name}, after {time.monotonic() - began:.0f} s:", *engine.answers, flush=True
            )
        running += new
        # An engine waits for its partner if it can, so that the two are timed in the same minute.
        ready = [each for each in running if all(other.model != each.model for other in waiting)] or running
        running = [each for each in running if each not in ready]
        for model in dict.fromkeys(engine.model for engine in ready):
            pair = [engine for engine in engines if engine.model == model]
            turn = [engine for engine in pair if engine in ready]
            for engine in turn:
                advance([engine], seconds)
            if all(len(engine.answers) > 1 for engine in pair):
                speed(model, *(engine.answers[1] for engine in pair))
            advance(turn, seconds)
            if all(len(engine.answers) > 2 for engine in pair):
                passed += agreement(model, *(engine.answers[2] for engine in pair))
            for engine in turn:
                engine.stop()
    return 2 * passed == len(engines)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.engine", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cells", nargs="+", choices=child.CELLS, default=list(child.CELLS))
    parser.add_argument("--baseline", default="triton", help="vLLM's --moe-backend to compare with")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="for both engines' LLM(), as JSON")
    parser.add_argument("--gib", type=float, default=78, help="the GPU's free memory")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for an engine to start")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/engine"))
    args = parser.parse_args()
    if (needed := max(MODELS[model].gib for model in args.models)) > args.gib:
        parser.error(f"--gib must be at least {needed} for these models")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")

    engines = [
        Engine(model, backend, args.output / f"{model}-{role}", args.cells, args.engine_args)
        for model in dict.fromkeys(args.models)
        for role, backend in (("baseline", args.baseline), ("itfs", "itfs"))
    ]
    try:
        return 0 if run(engines, args.gib, args.timeout) else 1
    finally:
        for engine in engines:
            engine.stop()


if __name__ == "__main__":
    sys.exit(main())
