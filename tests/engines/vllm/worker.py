"""Runs vLLM's GPU wheel on the CPU: torch stands in for attention and for two collectives."""

from itertools import pairwise

import torch
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.v1.worker import cpu_worker


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    page_size = key_cache.shape[2]  # a cache is [pages, heads, page size, head size]
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            where = slot // page_size, slice(None), slot % page_size
            key_cache[where], value_cache[where] = key[token], value[token]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    page_size, group = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, (first, last) in enumerate(pairwise(query_start_loc.tolist())):
        positions = torch.arange(seq_lens[request])
        where = block_table[request, positions // page_size], slice(None), positions % page_size
        keys, values = (
            cache[where].float().repeat_interleave(group, 1) for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->qhk", query[first:last].float(), keys) * options["scale"]
        age = positions[first - last :, None, None] - positions
        window = options["sliding_window"] if options["sliding_window"] > 0 else len(positions)
        scores = scores.masked_fill((age < 0) | (age >= window), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if options["s_aux"] is not None:  # each head's sink takes a share of the attention
            total = total.logaddexp(options["s_aux"].float()[:, None])
        output[first:last] = torch.einsum("qhk,khd->qhd", (scores - total).exp(), values)


def gather_rows(group, tensors, dim, sizes):
    ranks = [None] * group.world_size
    torch.distributed.all_gather_object(ranks, [tensor.clone() for tensor in tensors], group.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*ranks, strict=True)]


def sum_and_keep_own_rows(group, tensor, dim, sizes):
    return group.all_reduce(tensor.clone()).split(sizes, dim)[group.rank_in_group]


CpuCommunicator.all_gatherv = gather_rows
CpuCommunicator.reduce_scatterv = sum_and_keep_own_rows
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = attention
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.zeros(1)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
cpu_worker.get_worker_memory_nodes = lambda _: [0]  # it would want a NUMA node for each data-parallel rank


class Worker(cpu_worker.CPUWorker):
    """The tests call the methods below through `collective_rpc`."""

    def _layers(self):
        return [module for module in self.get_model().modules() if isinstance(module, RoutedExperts)]

    def what_ran(self):
        """For each layer, the itfs.MoE that its last call used. There is none until it has been called."""
        found, parameters = [], {parameter.data_ptr() for parameter in self.get_model().parameters()}
        for layer in self._layers():
            moe = layer.quant_method.moe_kernel.fused_experts.layer.built
            found.append(
                {
                    "format": moe.extra_repr().partition(",")[0],
                    "shape": list(layer.w13_weight.shape[:2]),
                    "routes": moe.router is not None,
                    "shared": "a shared expert" in repr(moe),
                    "a16": moe._options["a16"],
                    "in_place": all(
                        t.data_ptr() in parameters for n, t in moe.named_buffers() if n != "expert_map"
                    ),
                }
            )
        return found

    def linear_kernels(self):
        methods = (getattr(module, "quant_method", None) for module in self.get_model().modules())
        return [type(method.fp8_linear).__name__ for method in methods if hasattr(method, "fp8_linear")]

    def zero_experts(self):
        """In place, through vLLM's own parameters."""
        for layer in self._layers():
            for name, parameter in layer.named_parameters():
                if name.startswith("w2_"):
                    parameter.data.view(torch.uint8).zero_()
