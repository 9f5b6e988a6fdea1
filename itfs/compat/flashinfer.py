"""FlashInfer's low-latency FP8 GEMM."""

from torch import Tensor

from itfs.ops.gemm.call import mm_fp8
from itfs.ops.weights import prepare_low_latency_gemm_weights

__all__ = ["mm_fp8", "prepare_low_latency_gemm_weights", "trtllm_low_latency_gemm"]


def trtllm_low_latency_gemm(A: Tensor, B: Tensor, global_scale: Tensor, out: Tensor) -> Tensor:
    return mm_fp8(A, B, global_scale, out=out)
