"""The operations under other libraries' names and argument orders, with a module for each library."""

from itfs.compat import aiter, deep_gemm, flashinfer, vllm  # noqa: F401
from itfs.compat.deep_gemm import *  # noqa: F403
from itfs.compat.flashinfer import *  # noqa: F403
from itfs.compat.vllm import fused_experts

# AITER's names stay in their module, since itfs has two of them with other arguments.
# The modules are left out too: `import *` would put them in the place of the libraries themselves.
__all__ = ["fused_experts"]
__all__ += deep_gemm.__all__ + flashinfer.__all__
