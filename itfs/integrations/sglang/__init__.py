"""The plugin behind SGLang's `--moe-runner-backend itfs`."""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.metadata import version
from typing import Any

from itfs.integrations import serving

TESTED_VERSION = "1.0.1"


def register() -> None:
    """SGLang's entry point. It runs in every process, so it only makes the name valid."""
    with _private_names():
        from sglang.srt.arg_groups import choices

        wrap("sglang.srt.runtime_context.publish", _install_if_chosen)
        choices.add_moe_runner_backend_choices([serving.NAME])
        choices.add_mxfp8_moe_runner_backend_choices([serving.NAME])


def wrap(target: str, hook: Callable[..., Any]) -> None:
    """Has SGLang call `hook(original, *args, **options)` in place of the function named `target`."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    pkgutil.resolve_name(target)  # SGLang would only log a missing name, and carry on without the hook
    HookRegistry.register(target, hook, HookType.AROUND)
    HookRegistry.apply_hooks()


def _install_if_chosen(publish: Callable[..., Any], server_args: Any, *args: Any, **options: Any) -> Any:
    context = publish(server_args, *args, **options)
    # With a default, so that a release that renames these can't break a server that never chose itfs.
    flags = ("moe_runner_backend", "speculative_moe_runner_backend")
    if any(getattr(server_args, flag, None) == serving.NAME for flag in flags):
        with _private_names():
            from itfs.integrations.sglang import hooks

            hooks.install()
    return context


def _private_names() -> AbstractContextManager[None]:
    return serving.hooks_of("SGLang", version("sglang"), TESTED_VERSION)
