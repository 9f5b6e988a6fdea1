"""One MoE layer with its experts spread over ranks, checked against a single process.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import os

import torch
import torch.distributed as dist

import itfs

EXPERTS, TOPK, HIDDEN, INTER = 15, 4, 512, 256

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")
rank = dist.get_rank()

torch.manual_seed(0)  # the same layer on every rank; a server would load only its own experts
w1 = (torch.randn(EXPERTS, 2 * INTER, HIDDEN) / HIDDEN**0.5).to(device, torch.bfloat16)
w2 = (torch.randn(EXPERTS, HIDDEN, INTER) / INTER**0.5).to(device, torch.bfloat16)

torch.manual_seed(1 + rank)
x = torch.randn(10 + 5 * rank, HIDDEN).to(device, torch.bfloat16)
weight, ids = torch.randn(len(x), EXPERTS).to(device).softmax(1).topk(TOPK)

moe = itfs.ExpertParallel(EXPERTS)
mine = slice(moe.local_experts.start, moe.local_experts.stop)
y = moe(x, w1[mine], w2[mine], weight, ids).float()

alone = itfs.asm_moe(x, w1, w2, weight, ids).float()
difference = ((y - alone).norm(dim=1) / alone.norm(dim=1)).max()
print(f"rank {rank}: experts {moe.local_experts}, {len(x)} tokens, worst difference {difference:.2%}")
dist.destroy_process_group()
