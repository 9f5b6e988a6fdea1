"""What deployment costs: building a bundle, reading large or bad input, and a process's first call."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.cells import MoeCell
from benchmarks.worker import Worker, WorkerError

DEEPSEEK_V3 = {
    **{"n_routed_experts": 256, "num_experts_per_tok": 8, "hidden_size": 7168, "moe_intermediate_size": 2048},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
_PEERS = ("torch-loop", "vllm", "deepgemm", "aiter")
_CACHE_VARIABLES = ("ITFS_CACHE_DIR", "TRITON_CACHE_DIR", "DG_JIT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def show(what: str, figure: str, target: str = "") -> None:
    print(f"| {what} | {figure} | {target} |", flush=True)


def command(scratch: Path, *arguments: object, status: int = 0) -> tuple[float, float]:
    """Runs `itfs` with an empty cache. Returns its seconds, and the peak MB of its largest process."""
    with tempfile.TemporaryDirectory(dir=scratch) as cache, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "itfs", *map(str, arguments)],
            env={**os.environ, "ITFS_CACHE_DIR": cache},
            stdout=log,
            stderr=log,
        )
        _, ended, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(ended)
        if process.returncode != status:
            log.seek(0)
            sys.exit(log.read())
    return seconds, usage.ru_maxrss * 1024 / 1e6


def bundle_build(scratch: Path) -> None:
    model, folder = scratch / "config.json", scratch / "deepseek"
    model.write_text(json.dumps(DEEPSEEK_V3))
    seconds, _ = command(
        scratch, "build", "--model", model, "--tp", 8, "--arch", "sm_90a,gfx942", "-o", folder
    )
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    show("DeepSeek-V3's bundle for sm_90a and gfx942: build", f"{seconds:.1f} s", "10 s")
    show("The same bundle: size", f"{size / 1e6:.1f} MB", "10 MB")


def precompile(scratch: Path, lines: int) -> tuple[float, float]:
    path = scratch / "gemms.jsonl"
    with path.open("w") as file:
        for i in range(lines):
            tiles = {"BLOCK_M": 64 << i % 3, "BLOCK_N": 16 + 8 * (i % 19), "SWIZZLE_D_MODE": 128}
            tiles |= {"BLOCK_N_PADDING": 0, "NUM_STAGES": 3 + i % 5, "NUM_TMA_MULTICAST": 1 + i % 2}
            flags = {"IS_TMA_MULTICAST_ON_A": True, "IS_GROUPED_CONTIGUOUS": i % 3 == 1}
            flags |= {"IS_GROUPED_MASKED": i % 3 == 2}
            shape = {"N": 128 * (1 + i // 1000), "K": 7168, "MOE_NUM_EXPERTS": 256}
            print(json.dumps(shape | tiles | flags), file=file)
    return command(scratch, "precompile", "--config_file", path, "--arch", "sm_90a,gfx942")


def refusals(scratch: Path) -> None:
    path, seconds = scratch / "bad.json", []
    for text in (
        '{"a": "' + "x" * (5 << 20) + '"}',
        '{"a": ' + "[" * 100_000,
        '{"a": [' + "{}," * 99_000 + "[" * 40 + "]" * 40 + "]}",
        json.dumps(DEEPSEEK_V3).replace("7168", "9" * 4_000_000),
    ):
        path.write_text(text)
        seconds.append(command(scratch, "build", "--model", path, "-o", scratch / "refused", status=2)[0])
    show("Refusing a config past a limit, the slowest of 4", f"{max(seconds):.2f} s", "1 s")


def first_call(
    machine: Any, cell: MoeCell, name: str, cache: Path, bundle: Path | None
) -> tuple[float, float]:
    """In a new process: the seconds that imports take, and those of the call."""
    import itfs
    from benchmarks import contenders, timing
    from benchmarks.data import cases

    os.environ.update({variable: str(cache / variable) for variable in _CACHE_VARIABLES})
    os.environ.update(ITFS_BUNDLE="", ITFS_NO_JIT="1" if bundle else "0")
    if machine.vllm:
        contenders.vllm_parts.use_folder(machine.vllm)
    case = cases.Cases(machine.device, False).of(cell)
    timing.synchronize(case.device)
    start = time.perf_counter()
    run = next(each for each in contenders.serving(cell, machine) if each.name == name).prepare(case)
    imported = time.perf_counter()
    if bundle:
        itfs.load_bundle(bundle)
    result = run(0)
    timing.synchronize(case.device)
    finished = time.perf_counter()
    if not cases.worst_row_error(result, case.expected) < 2 * cell.error_bound:
        raise ValueError("the result is wrong")
    return imported - start, finished - imported


def first_calls(scratch: Path, vllm: Path | None) -> None:
    # Imported only now: a child's peak memory starts at its parent's, and these bring torch.
    import torch

    from benchmarks import contenders
    from benchmarks.contenders.base import inspect_machine
    from itfs.runtime.devices import arch_of

    machine, bundle = inspect_machine(None, vllm), scratch / "bundle"
    cell = MoeCell("granite", "bf16", 1) if machine.device == "cpu" else MoeCell("qwen3-30b", "fp8-block", 8)
    arch = arch_of(torch.device(machine.device))
    command(scratch, "build", "--config", "moe_bf16,moe_fp8,moe_fp8fnuz", "--arch", arch, "-o", bundle)
    peers = [c.name for c in contenders.serving(cell, machine) if c.name in _PEERS]
    runs = [(name, state, None) for name in ("itfs", *peers) for state in ("cold cache", "warm cache")]
    for name, state, folder in [("itfs", "loading a bundle", bundle), *runs]:
        try:
            with contextlib.closing(Worker(120)) as worker:
                imports, call = worker.call(first_call, machine, cell, name, scratch / name, folder)
            figure = f"{1e3 * call:,.1f} ms, after {1e3 * imports:,.0f} ms of imports"
        except WorkerError as error:
            figure = f"failed: {error}"
        what = f"First call, {cell.shape} {cell.mode} on {machine.name}: {name}, {state}"
        show(what, figure, "50 ms" if folder else "")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.deploy", description=__doc__)
    parser.add_argument("--only", choices=("builds", "first-call"))
    parser.add_argument(
        "--vllm", type=Path, help="an unpacked vLLM 0.35 wheel; default: the installed package"
    )
    options = parser.parse_args()
    print(f"Cores: {len(os.sched_getaffinity(0))}\n\n| What | Measured | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.only != "first-call":
            bundle_build(scratch)
            show(
                "`precompile`, 10,000 lines",
                "{:.1f} s, {:.0f} MB".format(*precompile(scratch, 10_000)),
                "20 s",
            )
            show(
                "`precompile`, 100,000 lines",
                "{:.1f} s, {:.0f} MB".format(*precompile(scratch, 100_000)),
                "200 MB",
            )
            refusals(scratch)
        if options.only != "builds":
            first_calls(scratch, options.vllm)


if __name__ == "__main__":
    main()
