"""The batched form in FP8 by blocks, against two masked GEMMs with vLLM's fused gate between them."""

import sys

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import (
    persistent_masked_m_silu_mul_quant as masked_gate,
)

import itfs
from benchmarks.timing import graph_us
from itfs.ops.moe.batched import batched_moe

# A rank's experts, the hidden size and the intermediate size. The weights are several times the L2 cache.
SHAPES = {
    "DeepSeek-V3, EP 32": (8, 7168, 2048),
    "DeepSeek-V3, EP 8": (32, 7168, 2048),
    "Qwen3-235B, EP 8": (16, 4096, 1536),
}
CAPACITY = 1024  # rows for each expert
MEAN_ROWS = (2, 8, 32, 128, 256)
LARGEST_DIFFERENCE = 0.08  # of a row: the two round h to FP8 in different places

Scaled = tuple[Tensor, Tensor]


def random_fp8(shape: tuple[int, int, int], block_rows: int, deviation: float) -> Scaled:
    experts, rows, columns = shape
    values = torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(50).to(torch.float8_e4m3fn)
    scale = torch.empty(experts, rows // block_rows, columns // 128, device="cuda")
    return values, scale.uniform_(0.01, 0.03) * deviation


def measure(x: Scaled, w1: Scaled, w2: Scaled, rows: int) -> tuple[float, float, float]:
    """Both times in microseconds, and the largest relative difference of a row."""
    counts = torch.poisson(torch.full((len(x[0]),), float(rows))).int().cuda()
    layer = itfs.MoE(*(itfs.Weights(*w, block_shape=(128, 128)) for w in (w1, w2)))
    ours, theirs = (torch.zeros_like(x[0], dtype=torch.bfloat16) for _ in range(2))
    gate_up = ours.new_zeros((*ours.shape[:2], w1[0].shape[1]))

    def fused(_: int) -> None:
        batched_moe(layer, x[0], counts, x_scale=x[1], expected_rows=rows, output=ours)

    def in_steps(_: int) -> None:
        itfs.fp8_grouped_gemm(x, w1, gate_up, masked_m=counts, expected_m=rows)
        itfs.fp8_grouped_gemm(masked_gate(gate_up, counts), w2, theirs, masked_m=counts, expected_m=rows)

    times = graph_us(in_steps, 1), graph_us(fused, 1)
    live = torch.arange(CAPACITY, device="cuda") < counts[:, None]
    got, want = ours[live].float(), theirs[live].float()
    return *times, ((got - want).norm(dim=1) / want.norm(dim=1)).max().item()


def main() -> int:
    torch.manual_seed(0)
    print(f"{'':20}rows  steps us  fused us  speed-up  difference")
    agree = True
    for name, (experts, hidden, inter) in SHAPES.items():
        values, scale = random_fp8((experts, CAPACITY, hidden), 1, 1)
        x = values, scale.mT.contiguous().mT  # as DeepEP lays out the scales
        w1 = random_fp8((experts, 2 * inter, hidden), 128, hidden**-0.5)
        w2 = random_fp8((experts, hidden, inter), 128, inter**-0.5)
        for rows in MEAN_ROWS:
            steps, fused, difference = measure(x, w1, w2, rows)
            print(
                f"{name:20}{rows:4}{steps:10.1f}{fused:10.1f}{steps / fused:10.2f}{difference:12.1%}",
                flush=True,
            )
            agree &= difference < LARGEST_DIFFERENCE
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
