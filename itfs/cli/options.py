"""Options that several commands share."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import click

from itfs.cli.input.gemm_list import MAX_SIZE
from itfs.modes import MODES

RANKS = click.IntRange(1, 4096)


class Listed(click.ParamType):
    """Values with commas between them."""

    name = "list"

    def __init__(self, item: click.ParamType) -> None:
        self._item = item

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        return [self._item.convert(word, param, ctx) for word in re.split(r"[\s,]+", value.strip(" ,"))]


class GemmShape(click.ParamType):
    """The rows and columns of a GEMM's weights, as in 7168x2048."""

    name = "shape"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        found = re.fullmatch(r"([0-9]{1,18})[xX]([0-9]{1,18})", value)
        if found is None:
            self.fail(f"{value!r} is not NxK, such as 7168x2048.", param, ctx)
        n, k = int(found[1]), int(found[2])
        for name, size, multiple in (("N", n, 8), ("K", k, 16)):
            if size % multiple or not 0 < size <= MAX_SIZE:
                allowed = f"a multiple of {multiple} from {multiple} to {MAX_SIZE:,}"
                self.fail(f"{name} must be {allowed}, got {value}.", param, ctx)
        return n, k


def list_option(*names: str, item: click.ParamType, **settings: Any) -> Callable[..., Any]:
    """`--arch a,b` and `--arch a --arch b` both give the list [a, b]."""

    def joined(context: click.Context, parameter: click.Parameter, lists: Iterable[list[Any]]) -> list[Any]:
        return list(dict.fromkeys(value for values in lists for value in values))

    return click.option(*names, type=Listed(item), multiple=True, callback=joined, **settings)


def one_of(names: Iterable[str]) -> click.ParamType:
    return click.Choice(list(names), case_sensitive=False)


def model_options(required: bool) -> Callable[..., Any]:
    options = (
        click.option(
            "--model", required=required, metavar="PATH_OR_ID", help="A config.json, its folder or a hub id."
        ),
        click.option("--tp", type=RANKS, default=1, metavar="N", help="Tensor-parallel ranks."),
        click.option("--ep", type=RANKS, default=1, metavar="N", help="Expert-parallel ranks."),
        list_option(
            "--quant",
            item=one_of(MODES),
            metavar="MODE,..",
            help=f"Adds modes that config.json doesn't state: {', '.join(MODES)}.",
        ),
    )

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def require_model_for(model: str | None, tp: int, ep: int, quant: list[str]) -> None:
    if model is None and (quant or tp > 1 or ep > 1):
        raise click.UsageError("--tp, --ep and --quant describe a model; give --model too.")
