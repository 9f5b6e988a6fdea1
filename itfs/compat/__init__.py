"""The operations under other libraries' names and argument orders, with a module for each library."""

from itfs.compat import aiter, deep_gemm, flashinfer, vllm
from itfs.compat.deep_gemm import *  # noqa: F403
from itfs.compat.flashinfer import *  # noqa: F403
from itfs.compat.vllm import fused_experts

# AITER's names stay in their module, since itfs has two of them with other arguments.
__all__ = ["aiter", "deep_gemm", "flashinfer", "fused_experts", "vllm"]
__all__ += deep_gemm.__all__ + flashinfer.__all__
