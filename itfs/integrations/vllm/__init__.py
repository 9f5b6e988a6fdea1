"""`--moe-backend itfs` for vLLM.

vLLM calls `register` in each of its processes. The rest of this package is imported only once itfs is chosen.
"""

import functools
import logging
from importlib.metadata import version
from typing import Any

from itfs.errors import Error
from itfs.integrations.serving import NAME, hooks_of

TESTED = "0.36.0"

# vLLM prints only the loggers under its own name.
logger = logging.getLogger("vllm.itfs")


def register() -> None:
    try:
        with hooks_of("vLLM", version("vllm"), TESTED):
            _offer_the_name()
            _install_in_workers()
    except Error as error:  # an engine that does not use itfs must still start
        logger.warning("--moe-backend %s is not available: %s", NAME, error)


def _offer_the_name() -> None:
    from vllm.config import get_current_vllm_config_or_none
    from vllm.platforms import current_platform

    platform_backends = current_platform.get_moe_backends

    def get_moe_backends() -> dict[str, type]:
        config = get_current_vllm_config_or_none()
        if config is not None and config.kernel_config.moe_backend == "auto":
            return platform_backends()  # "auto" would prefer whatever is listed
        from itfs.integrations.vllm.experts import ItfsExperts

        return {**platform_backends(), NAME: ItfsExperts}

    current_platform.get_moe_backends = get_moe_backends


def _install_in_workers() -> None:
    from vllm.v1.worker.worker_base import WorkerBase

    start = WorkerBase.__init__

    @functools.wraps(start)
    def __init__(worker: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        configs = (vllm_config.kernel_config, vllm_config.speculative_config)
        if any(getattr(config, "moe_backend", None) == NAME for config in configs):
            from itfs.integrations.vllm import hooks

            hooks.install()
        start(worker, vllm_config, *args, **kwargs)

    WorkerBase.__init__ = __init__
