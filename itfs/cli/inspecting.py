"""`itfs info`, `itfs cache` and `itfs verify`."""

import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import itfs
from itfs import catalogue, settings
from itfs.bundle import manifest
from itfs.cli.input.json_input import InputError
from itfs.errors import Error
from itfs.runtime import probe
from itfs.toolchain import amd, cache, link, nvidia
from itfs.toolchain.kernels import Kernels

_COMPILERS: dict[str, Callable[[], Any]] = {
    "C++": link.Linker,
    "NVRTC": nvidia.Nvrtc,
    "nvcc": nvidia.Nvcc,
    "hiprtc": amd.Hiprtc,
    "clang": amd.Clang,
}


@click.command()
def info() -> None:
    """Show the devices, compilers, cache and bundles, and what is missing."""
    click.echo(f"itfs {itfs.__version__}, Python {platform.python_version()}, {platform.machine()}")
    _section("Devices that torch can use", _devices)
    vendors = {"NVIDIA": probe.nvidia_gpus, "AMD": probe.amd_gpus}
    _section(
        "GPUs that the drivers report", lambda: [f"{v:12}{_or_why_not(_gpus, vendors[v])}" for v in vendors]
    )
    click.echo("\nCompilers (a bundle needs none; shipped binaries need only C++)")
    for name, compiler in _COMPILERS.items():
        click.echo(f"  {name:12}{_or_why_not(lambda make: make().version(), compiler)}")
    _section("Shipped binaries", _shipped)
    _section("Cache", lambda: [_cache_summary()])
    _section("Bundles", lambda: [_or_why_not(_bundle_summary, folder) for folder in settings.bundles()])
    _section("Settings", lambda: [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("ITFS_")])


@click.group("cache")
def cache_group() -> None:
    """Show or empty the disk cache."""


@cache_group.command("list")
def list_cache() -> None:
    """List the cached libraries and binaries."""
    for path in cache.entries():
        click.echo(f"{path.stat().st_size / 1e3:7,.0f} kB  {path.name}")
    click.echo(_cache_summary())


@cache_group.command("clear")
def clear_cache() -> None:
    """Remove them. Other files in the folder stay."""
    click.echo(f"Entries removed: {cache.clear()}")


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--hashes-only", is_flag=True, help="Runs none of the bundle's code, and needs no torch.")
@click.option("--require-run", is_flag=True, help="Fails if this machine could run none of the libraries.")
def verify(folder: Path, hashes_only: bool, require_run: bool) -> None:
    """Check a bundle's hashes, and run what this machine can run against the reference."""
    if hashes_only and require_run:
        raise click.UsageError("--hashes-only runs nothing, so it can't go with --require-run.")
    try:
        bundle = manifest.read(folder)
    except Error as error:
        raise InputError(str(error)) from None
    failed, runs = [], 0
    for role, entry in bundle.entries.items():
        try:
            bundle.checked_path(role)
            ran, result = _run(bundle, role) if role in bundle.libraries and not hashes_only else (False, "")
            runs += ran
            click.echo(f"ok    {entry.path:32} hash matches{result and '; '}{result}")
        except (Error, ValueError) as error:
            click.echo(f"FAIL  {entry.path:32} {error}")
            failed.append(entry.path)
    if failed:
        raise Error(f"{len(failed)} of {len(bundle.entries)} files failed: {', '.join(failed)}")
    if require_run and not runs:
        raise Error("every hash matches, but no library ran here; the lines above say why")
    click.echo(
        f"All {len(bundle.entries)} files passed. Libraries run here: {runs} of {len(bundle.libraries)}."
    )


def _run(bundle: manifest.Manifest, role: str) -> tuple[bool, str]:
    if bundle.host != platform.machine():
        return False, f"not run: it is for {bundle.host} hosts"
    from itfs.cli import trials

    itfs.load_bundle(bundle.folder)
    return trials.try_library(*role.split("/"))


def _section(title: str, lines: Callable[[], list[str]]) -> None:
    click.echo(f"\n{title}")
    for line in lines() or ["none"]:
        click.echo(f"  {line}")


def _or_why_not(describe: Callable[..., str], *arguments: object) -> str:
    try:
        return describe(*arguments)
    except Error as error:
        return f"unavailable: {error}"


def _devices() -> list[str]:
    try:
        import torch
    except (ImportError, OSError) as error:
        return [f"torch can't be imported ({error}). Building a bundle does not need it."]
    from itfs.cli import trials

    lines = [f"{device!s:12}{_or_why_not(trials.describe, device)}" for device in trials.all_devices()]
    if not torch.cuda.is_available():
        advice = (
            "check the driver" if torch.version.cuda or torch.version.hip else "install a CUDA or ROCm build"
        )
        lines.append(f"torch {torch.__version__} sees no GPU. If there is one, {advice}.")
    return lines


def _gpus(ask: Callable[[], list[probe.Gpu]]) -> str:
    return "; ".join(f"{gpu.name} ({gpu.arch}, {gpu.processors} processors)" for gpu in ask()) or "none"


def _shipped() -> list[str]:
    def summary(arch: str) -> str:
        configs = catalogue.configs(arch)
        faults = [f"{each.name} ({fault})" for each in configs if (fault := Kernels(each).shipped_fault())]
        unusable = f"; a kernel compiler is needed for {', '.join(faults)}" if faults else ""
        return f"{len(configs) - len(faults)} of {len(configs)}{unusable}"

    return [
        f"{arch:12}{_or_why_not(summary, arch)}"
        for arch, target in catalogue.TARGETS.items()
        if target.shipped
    ]


def _cache_summary() -> str:
    if settings.cache_dir() is None:
        return "There is no home folder; set ITFS_CACHE_DIR to keep what is built."
    sizes = [path.stat().st_size for path in cache.entries()]
    return f"{settings.cache_dir()}: {sum(sizes) / 1e6:.1f} MB, entries: {len(sizes)}"


def _bundle_summary(folder: str) -> str:
    bundle = manifest.read_for_this_host(folder)
    return f"{folder}: {', '.join(role for role in bundle.entries if role != manifest.HEADER)}"


COMMANDS = (info, cache_group, verify)
