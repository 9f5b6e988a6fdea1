"""The collectives that a dispatch uses, as functions of the rows of a matrix."""

import torch
import torch.distributed as dist
from torch import Tensor


class Collectives:
    """Every method returns its result on its argument's device, and may overwrite the argument."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise ValueError("group needs torch.distributed: call init_process_group() first.")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this rank is a member of, got {group!r}.")
        self.group = group
        self.rank = dist.get_rank(group)
        self.ranks = dist.get_world_size(group)
        # gloo sends from host memory, and which of its collectives take a GPU tensor varies by release.
        config = dist.get_backend_config(group)
        self._gpu_direct = "cuda:" in config and "cuda:gloo" not in config
        self._carries_cpu = "cpu:" in config

    def share(self, values: list[int]) -> list[list[int]]:
        """Every rank's list, read on the host."""
        mine = torch.tensor([values], device="cpu" if self._carries_cpu else "cuda")
        return self.all_gather(mine).tolist()

    def all_gather(self, rows: Tensor) -> Tensor:
        sent = self._staged(rows)
        received = sent.new_empty(self.ranks * len(rows), rows.shape[1])
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13
        gather(received, sent, group=self.group)
        return received.to(rows.device)

    def all_to_all(self, rows: Tensor, sent_counts: list[int], received_counts: list[int]) -> Tensor:
        sent = self._staged(rows)
        received = sent.new_empty(sum(received_counts), rows.shape[1])
        dist.all_to_all_single(received, sent, received_counts, sent_counts, group=self.group)
        return received.to(rows.device)

    def reduce_scatter(self, rows: Tensor, in_rank_order: bool) -> Tensor:
        """Sums `rows` over the ranks and returns this rank's share.

        A back end adds in 16 bits, in an order that depends on a row's place. `in_rank_order` sends the
        same bytes and adds them here, in float32.
        """
        share = len(rows) // self.ranks
        if in_rank_order:
            return self._sum(self.all_to_all(rows, [share] * self.ranks, [share] * self.ranks))
        sent = self._staged(rows)
        received = sent.new_empty(share, rows.shape[1])
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # likewise
        scatter(received, sent, group=self.group)
        return received.to(rows.device)

    def all_reduce(self, rows: Tensor, in_rank_order: bool) -> Tensor:
        if in_rank_order:
            return self._sum(self.all_gather(rows))
        total = self._staged(rows)
        dist.all_reduce(total, group=self.group)
        return total.to(rows.device)

    def _staged(self, rows: Tensor) -> Tensor:
        return (rows if self._gpu_direct else rows.cpu()).contiguous()

    def _sum(self, rows: Tensor) -> Tensor:
        first, *others = rows.chunk(self.ranks)
        total = first.float()
        for part in others:
            total += part
        return total
