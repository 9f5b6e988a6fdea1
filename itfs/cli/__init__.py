"""The `itfs` command. Only a subcommand that runs a kernel imports torch, and only once it starts."""

from typing import Any

import click

import itfs
from itfs import settings
from itfs.cli import building, inspecting, running
from itfs.cli.input.json_input import InputError
from itfs.errors import Error


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except Error as error:
            raise click.ClickException(str(error)) from None
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise click.ClickException(
                "running kernels needs torch, which is not installed. "
                "`build`, `precompile` and `verify --hashes-only` work without it."
            ) from None
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":  # torch's, as on a GPU that is also serving
                raise
            raise click.ClickException(str(error)) from None


@click.pass_context
def _check_settings(context: click.Context) -> None:
    if context.invoked_subcommand == "info":  # which is how a user finds out what is set
        return
    try:
        settings.check()
    except Error as error:
        raise InputError(str(error)) from None


main = _Commands(
    "itfs",
    callback=_check_settings,
    commands=[*building.COMMANDS, *inspecting.COMMANDS, *running.COMMANDS],
    help="Builds, checks and times fused MoE and FP8 GEMM kernels.",
    epilog="Exit status: 0 when all went well, 1 when any item failed, 2 for bad usage or input.",
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
click.version_option(itfs.__version__, prog_name="itfs")(main)
