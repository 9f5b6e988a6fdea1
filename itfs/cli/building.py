"""`itfs build` and `itfs precompile`: which libraries a request needs."""

import ctypes
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from itfs import catalogue, settings
from itfs.catalogue import TARGETS, Config
from itfs.cli import batch, options
from itfs.cli.input import gemm_list, model_config
from itfs.cli.input.json_input import InputError
from itfs.errors import Error
from itfs.log import logger

_CONFIG_NAMES = [config.name for config in catalogue.configs("cpu")]
_FOLDER = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_THREADS = click.IntRange(1, 1024)

_arch_option = options.list_option(
    "--arch",
    "archs",
    item=options.one_of(TARGETS),
    metavar="ARCH,..",
    help=f"Any of {', '.join(TARGETS)}. By default, those of the GPU driver installed here, or else cpu.",
)


@click.command()
@options.model_options(required=False)
@options.list_option(
    "--config",
    "names",
    item=options.one_of(_CONFIG_NAMES),
    metavar="NAME,..",
    help=f"Adds libraries by name: {', '.join(_CONFIG_NAMES)}.",
)
@click.argument("more_names", nargs=-1, type=options.one_of(_CONFIG_NAMES), metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="Adds every library.")
@_arch_option
@click.option("--tuning", type=_FILE, help="A file from `itfs tune`, for the bundle to carry.")
@click.option("-j", "--jobs", type=_THREADS, metavar="N", help="Compiles at once. By default, one a core.")
@click.option("-o", "--output", type=_FOLDER, required=True, help="The bundle to make, or to add to.")
def build(
    model: str | None,
    tp: int,
    ep: int,
    quant: list[str],
    names: list[str],
    more_names: tuple[str, ...],
    everything: bool,
    archs: list[str],
    tuning: Path | None,
    jobs: int | None,
    output: Path,
) -> None:
    """Build a bundle that serves a model at every token count, with no compiler."""
    wanted = {*(_CONFIG_NAMES if everything else names), *more_names}
    options.require_model_for(model, tp, ep, quant)
    if model is None and not wanted and not tuning:
        raise click.UsageError("Say what to build: --model, --config, --all or --tuning.")
    archs = archs or local_archs()
    configs = [config for arch in archs for config in catalogue.configs(arch) if config.name in wanted]
    if model is not None:
        layer = model_config.read(model, tp, ep, quant)
        click.echo(f"Model: {layer}")
        configs += _serving(catalogue.WEIGHTS, ["", *(each.weights for each in layer.quantizations)], archs)
    batch.build(configs, output, jobs or len(os.sched_getaffinity(0)), tuning)


@click.command()
@click.option(
    "--config_file",
    "--config-file",
    "path",
    type=_FILE,
    default="./deep_gemm_pre_compile_config.jsonl",
    help="FastDeploy's list of GEMMs.",
)
@click.option(
    *("--expert_parallel", "--expert-parallel-size", "--ep", "ep"),
    type=options.RANKS,
    default=8,
    metavar="N",
    help="Expert-parallel ranks.",
)
@click.option(
    "--num_threads", "--num-threads", "jobs", type=_THREADS, default=16, metavar="N", help="Compiles at once."
)
@_arch_option
@click.option(
    "-o", "--output", type=_FOLDER, help="A bundle to make or add to. Without it, the cache is filled."
)
def precompile(path: Path, ep: int, jobs: int, archs: list[str], output: Path | None) -> None:
    """Build the libraries that serve FastDeploy's JSONL of GEMMs."""
    try:
        if settings.log_level() is None and settings.log_level("PRE_COMPILE_LOG_LEVEL") is not None:
            os.environ["ITFS_LOG_LEVEL"] = os.environ["PRE_COMPILE_LOG_LEVEL"]
    except Error as error:
        raise InputError(str(error)) from None
    gemms = gemm_list.read(path, ep)
    configs = _serving(["gemm"], ["fp8"], archs or local_archs())
    click.echo(
        f"Lines: {gemms.lines:,}. Shapes: {len(gemms.shapes):,}. Libraries that serve them: {len(configs)}."
    )
    for experts in sorted(gemms.expert_counts):
        click.echo(f"Groups: {model_config.describe_split(experts, ep)}")
    for shape in sorted(gemms.shapes):
        logger().debug("%s GEMM, N %d, K %d", *shape)
    batch.build(configs, output, jobs)


def local_archs() -> list[str]:
    """Every architecture of the vendor whose driver is here. Asking for the GPU itself would need torch."""
    try:
        ctypes.CDLL("libcuda.so.1")
        driver = "cuda"
    except OSError:
        driver = "hip" if os.path.exists("/dev/kfd") else ""
    return [arch for arch, each in TARGETS.items() if each.driver == driver and each.shipped] or ["cpu"]


def _serving(ops: Iterable[str], weights: Sequence[str], archs: Sequence[str]) -> list[Config]:
    configs = []
    for arch in archs:
        # FNUZ is gfx942's native FP8, and servers convert a checkpoint to it as they load it.
        types = [*weights, "fp8fnuz"] if arch == "gfx942" and "fp8" in weights else weights
        configs += [
            config for config in catalogue.configs(arch) if config.op in ops and config.weights in types
        ]
    return configs


COMMANDS = (build, precompile)
