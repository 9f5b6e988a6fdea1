"""`itfs demo`, `itfs bench`, `itfs tune` and `itfs matrix`: the commands that run kernels."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import click
from tqdm import tqdm

import itfs
from itfs.cli import options
from itfs.cli.input import model_config
from itfs.cli.input.gates import StatedGate
from itfs.cli.input.json_input import InputError
from itfs.cli.input.model_config import Layer
from itfs.cli.input.quantization import Quantization
from itfs.errors import Error
from itfs.tuning import file as tuning_file

_TOKENS = click.IntRange(1, 1 << 20)
_FILE = click.Path(dir_okay=False, path_type=Path)

_device_option = click.option(
    "--device", metavar="NAME", help="cpu, cuda or cuda:N. By default, the best here."
)


@click.command()
@_device_option
def demo(device: str | None) -> None:
    """Run a MoE layer on the best device, check it, time it and show its kernels."""
    modes = (Quantization("bf16"), Quantization("fp8_block"))
    layer = Layer(32, ranks=1, topk=8, hidden=1024, inter=512, gate=StatedGate(), quantizations=modes)
    _time_layer(layer, [], device)


@click.command()
@options.model_options(required=True)
@options.list_option(
    "--tokens", item=_TOKENS, metavar="N,..", help="By default 1,8,64, and on a GPU also 512,4096."
)
@_device_option
@click.option(
    "--report",
    type=click.File("a", encoding="utf-8", lazy=False),
    metavar="FILE",
    help="Adds the versions, the device, the checks and the times to this text file.",
)
def bench(
    model: str,
    tp: int,
    ep: int,
    quant: list[str],
    tokens: list[int],
    device: str | None,
    report: TextIO | None,
) -> None:
    """Check and time one rank's share of a model's MoE layer."""
    layer = model_config.read(model, tp, ep, quant)
    if report is None:
        return _time_layer(layer, tokens, device)
    from itfs.cli import trials

    def show_and_record(line: str) -> None:
        click.echo(line)
        click.echo(line, report)

    show_and_record(f"Versions: {trials.versions()}")
    try:
        _time_layer(layer, tokens, device, show_and_record)
    except Exception as error:
        click.echo(f"Error: {error}", report)
        raise


@click.command()
@options.model_options(required=False)
@options.list_option(
    "--gemm",
    "shapes",
    item=options.GemmShape(),
    metavar="NxK,..",
    help="Tunes fp8_gemm and mm_fp8 for weights of these shapes.",
)
@click.option("--max-tokens", type=_TOKENS, default=8192, metavar="N", help="The largest batch to tune for.")
@_device_option
@click.option("-o", "--output", type=_FILE, required=True, help="The tuning file to make, or to add to.")
def tune(
    model: str | None,
    tp: int,
    ep: int,
    quant: list[str],
    shapes: list[tuple[int, int]],
    max_tokens: int,
    device: str | None,
    output: Path,
) -> None:
    """Find the fastest tactics for a model's MoE layer or for GEMMs, and write a tuning file."""
    options.require_model_for(model, tp, ep, quant)
    if model is None and not shapes:
        raise click.UsageError("Say what to tune: --model, --gemm or both.")
    layer = None if model is None else model_config.read(model, tp, ep, quant)
    if not os.access(output.parent, os.W_OK):
        raise InputError(f"cannot write {output}: {output.parent} is not a writable folder")
    if output.exists():
        try:
            tuning_file.read(output)
        except (ValueError, OSError) as error:
            raise InputError(f"{error}. Remove it, or name another file.") from None
    from itfs.cli import trials
    from itfs.tuning import choices

    chosen = trials.pick_device(device)
    click.echo(f"Device: {trials.describe(chosen)}")
    buckets = [1 << power for power in range((max_tokens - 1).bit_length() + 1)]
    # A choice that is known from elsewhere would not be tuned, and so be missing from this file.
    with choices.without_files(), itfs.autotune(cache=output):
        if layer is not None:
            click.echo(f"Layer: {layer}")
            for kind in layer.quantizations:
                cases = trials.layer_cases(layer, kind, buckets, chosen)
                for case in tqdm(cases, str(kind), len(buckets), disable=None):
                    itfs.asm_moe(**case)
                    itfs.asm_moe(**case | {"expert_mask": None})  # as ExpertParallel calls it, with local ids
        for n, k in shapes:
            for call in tqdm(trials.gemm_calls(n, k, buckets, chosen), f"{n}x{k}", disable=None):
                call()
    click.echo(f"Tuned choices in {output}: {len(tuning_file.read(output))}")
    click.echo("Set ITFS_TUNING_FILE to it, or put it in a bundle with `itfs build --tuning`.")


@click.command()
@click.option(
    "-f", "--feature-matrix-csv-file-path", "path", type=_FILE, required=True, help="The CSV to write."
)
@click.option("--quick", is_flag=True, help="Runs a small subset.")
@click.option("--show", is_flag=True, help="Runs nothing: prints the table of an existing CSV.")
def matrix(path: Path, quick: bool, show: bool) -> None:
    """Try every dispatch with every expert kernel and quantisation."""
    from itfs.cli.matrix import sweep as feature_matrix

    try:
        passed = show or feature_matrix.run(path, quick=quick)
        click.echo(feature_matrix.table(path))
    except (ValueError, OSError) as error:
        raise InputError(str(error)) from None
    if not passed:
        raise Error(f"some combinations failed; the reasons are in {path}")


def _time_layer(
    layer: Layer, tokens: list[int], device_name: str | None, show: Callable[[str], None] = click.echo
) -> None:
    from itfs.cli import trials

    device = trials.pick_device(device_name)
    tokens = tokens or ([1, 8, 64] if device.type == "cpu" else [1, 8, 64, 512, 4096])
    show(f"Device: {trials.describe(device)}\nLayer: {layer}")
    wrong = 0
    for kind in layer.quantizations:
        cases = trials.layer_cases(layer, kind, tokens, device)
        show(f"\n{kind}\n{'tokens':>8}{'time, us':>12}{'row error':>11}{'allowed':>9}  check  kernels")
        for count, case in zip(tokens, cases, strict=True):
            error, bound, kernels = trials.run_moe(case)
            wrong += error > bound
            figures = f"{count:8}{trials.microseconds(case):12,.1f}{error:11.2%}{bound:9.2%}"
            show(f"{figures}  {'FAIL' if error > bound else 'ok':5}  {kernels}")
    if wrong:
        raise Error(f"{wrong} results differ from the float64 reference by more than is allowed")
    show("\nEvery result matches the float64 reference.")


COMMANDS = (demo, bench, tune, matrix)
