"""The gate that SGLang's options for a layer stand for."""

from typing import Any

import itfs

_SITU_GATE_CAP = 4.0


def gate_of(config: Any) -> Any:
    """`config` is a MoeRunnerConfig, in which `gemm1_alpha` and the limits mean what the activation says."""
    # "silu_rounded" only asks for a rounding of silu's result, which itfs keeps in float32.
    name = config.activation.removesuffix("_rounded")
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if alpha is None and limit is None and config.swiglu_limit is None and name != "situ":
        return itfs.Gate(name)
    if config.is_gated and name == "situ":
        return itfs.Gate(soft_caps=(_SITU_GATE_CAP if alpha is None else alpha, limit))
    if not config.is_gated or name != "silu":
        raise ValueError(
            f"it has no {'gated' if config.is_gated else 'ungated'} {name} with a limit or an alpha"
        )
    if alpha is not None:
        offset = 1.0 if config.gemm1_beta is None else config.gemm1_beta
        return itfs.Gate(limit=limit, alpha=alpha, up_offset=offset)
    if limit is not None:
        return itfs.Gate(limit=limit, limit_after=True)
    return itfs.Gate(limit=config.swiglu_limit)


def is_interleaved(config: Any) -> bool:
    """SGLang's flag is true by default, and its kernels heed it only in gpt-oss's gate."""
    return config.gate_up_interleaved and config.activation == "silu" and config.gemm1_alpha is not None
