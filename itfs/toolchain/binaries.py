"""Rebuilds the shipped binaries in cubins/ and hsa/: `python -m itfs.toolchain.binaries`."""

import argparse
import hashlib
import json
import lzma
import os
import random
import re
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

from itfs.catalogue import Config, shipped_configs
from itfs.errors import Error
from itfs.toolchain.cache import write_atomically
from itfs.toolchain.kernels import Kernels, read_manifest


def fault_of(config: Config) -> str | None:
    """Why a binary is unfit for a release, if it is."""
    kernels = Kernels(config)
    if fault := kernels.shipped_fault():
        return fault
    compiler = read_manifest(kernels.shipped_path.parent)[config.name]["compiler"]
    wanted = kernels.vendor.RELEASE_COMPILER
    return None if f"{compiler}.".startswith(f"{wanted}.") else f"built by {compiler}, not {wanted}"


def build(config: Config) -> tuple[dict[str, Any], str]:
    """Writes one binary. Returns its manifest entry and a report."""
    start = time.perf_counter()
    kernels = Kernels(config)
    compiler = kernels.vendor.release_compiler()
    output = kernels.compile(compiler)
    packed = lzma.compress(output.binary)
    kernels.shipped_path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(kernels.shipped_path, packed)
    entry = {
        "source_hash": kernels.source_hash,
        "compiler": compiler.version(),
        "flags": " ".join([*kernels.vendor.FLAGS, *kernels.flags]),
        "sha256": hashlib.sha256(packed).hexdigest(),
    }
    lines = [f"{len(output.binary)} bytes, {len(packed)} packed, {time.perf_counter() - start:.1f} s"]
    for name, used in sorted(kernels.vendor.resources(output.log).items()):
        lines.append(f"  {name:48} " + "  ".join(f"{key} {value:<3}" for key, value in used.items()))
    lines += [f"  {line}" for line in output.log.splitlines() if re.search(r"warning\b|\(C\d+\)", line)]
    return entry, "\n".join(lines)


def record(config: Config, entry: dict[str, Any]) -> None:
    folder = Kernels(config).shipped_path.parent
    manifest = {**read_manifest(folder), config.name: entry}
    write_atomically(folder / "manifest.json", f"{json.dumps(manifest, indent=2, sort_keys=True)}\n".encode())


def build_all(chosen: Sequence[Config], jobs: int) -> bool:
    succeeded = True
    with ProcessPoolExecutor(jobs) as pool:
        futures = {pool.submit(build, config): config for config in chosen}
        for future in as_completed(futures):
            config = futures[future]
            try:
                entry, report = future.result()
                record(config, entry)
            except Error as error:
                succeeded, report = False, f"FAILED\n{error}"
            print(f"{config.arch} {config.name}: {report}", flush=True)
    return succeeded


def sample_of(chosen: Sequence[Config]) -> list[Config]:
    """A few that hold every architecture and every config. A change to the kernels draws other ones."""
    left = list(chosen)
    random.Random("".join(Kernels(config).source_hash for config in chosen)).shuffle(left)
    unseen = {word for config in chosen for word in (config.arch, config.name)}
    sample = []
    while unseen:
        sample.append(max(left, key=lambda config: len(unseen & {config.arch, config.name})))
        unseen -= {sample[-1].arch, sample[-1].name}
    return sample


def reproduce(config: Config) -> tuple[bool, str]:
    """Compiles a shipped binary again, writing nothing. Returns whether it passes, and a report."""
    kernels = Kernels(config)
    compiler = kernels.vendor.release_compiler()
    binary = kernels.compile(compiler).binary
    shipped_by = read_manifest(kernels.shipped_path.parent)[config.name]["compiler"]
    if compiler.version() != shipped_by:
        return True, f"compiles with {compiler.version()}; not compared, since {shipped_by} built it"
    if binary != lzma.decompress(kernels.shipped_path.read_bytes()):
        return False, "differs from what its sources compile to; run `make binaries ARGS=--force`"
    return True, "the same bytes"


def reproduce_all(sample: Sequence[Config], jobs: int) -> bool:
    succeeded = True
    with ProcessPoolExecutor(jobs) as pool:
        for config, (passes, report) in zip(sample, pool.map(reproduce, sample), strict=True):
            print(f"{config.arch} {config.name}: {report}", flush=True)
            succeeded &= passes
    return succeeded


def main(arguments: Sequence[str] | None = None) -> int:
    known = shipped_configs()
    parser = argparse.ArgumentParser(prog="python -m itfs.toolchain.binaries", description=__doc__)
    parser.add_argument("--arch", nargs="+", action="extend", help="default: every GPU")
    parser.add_argument("--config", nargs="+", action="extend", help="such as moe_fp8, or moe; default: all")
    parser.add_argument("--check", action="store_true", help="build nothing; fail if a binary is stale")
    parser.add_argument("--sample", action="store_true", help="check, then compile a few and compare them")
    parser.add_argument("--force", action="store_true", help="rebuild fresh binaries too")
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args(arguments)

    def select(given: list[str] | None, choices: set[str]) -> set[str]:
        names = set(",".join(given).split(",")) if given else choices
        if unknown := names - choices:
            parser.error(f"unknown {', '.join(sorted(unknown))}; choose from {', '.join(sorted(choices))}")
        return names

    archs = select(options.arch, {config.arch for config in known})
    names = select(options.config, {name for config in known for name in (config.name, config.op)})
    chosen = [config for config in known if config.arch in archs and {config.name, config.op} & names]
    faults = {config: fault for config in chosen if (fault := fault_of(config))}
    print(f"{len(chosen) - len(faults)} of {len(chosen)} binaries are fresh", flush=True)
    if options.check or options.sample:
        for config, fault in faults.items():
            print(f"{config.arch} {config.name}: {fault}; run `make binaries`")
        if faults or (options.sample and not reproduce_all(sample_of(chosen), max(options.jobs, 1))):
            return 1
        return 0
    return 0 if build_all(chosen if options.force else list(faults), max(options.jobs, 1)) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(str(error))
