"""The ways to bring one chunk of tokens to the ranks' experts, and the sums back.

Each returns the results of this rank's tokens. No rank holds more than `capacity` tokens, and all
pass the same `capacity`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from itfs.parallel.collectives import Collectives
from itfs.parallel.tokens import Tokens


@dataclass(frozen=True)
class Exchange:
    collectives: Collectives
    experts: list[range]  # of each rank
    compute: Callable[[Tokens], Tensor]  # this rank's experts' share of each token's sum
    in_rank_order: bool

    def all_to_all(self, tokens: Tokens, capacity: int) -> Tensor:
        """Sends a token once to each rank that holds one of its experts."""
        ids, rank = tokens.ids, self.collectives.rank
        needed = torch.stack([((ids >= held.start) & (ids < held.stop)).any(1) for held in self.experts])
        counts = self.collectives.share(needed.sum(1).tolist())
        sent_counts, received_counts = counts[rank], [row[rank] for row in counts]
        sent_tokens = needed.nonzero()[:, 1]

        rows = self.collectives.all_to_all(tokens.pack(len(ids))[sent_tokens], sent_counts, received_counts)
        parts = self.collectives.all_to_all(self.compute(tokens.unpack(rows)), received_counts, sent_counts)

        # One rank's rows at a time: they name no token twice, so no atomic's order can change a bit.
        total = parts.new_zeros(tokens.states.shape, dtype=torch.float32)
        for index, part in zip(sent_tokens.split(sent_counts), parts.split(sent_counts), strict=True):
            total.index_add_(0, index, part.float())
        return total

    def fixed_all_to_all(self, tokens: Tokens, capacity: int) -> Tensor:
        # The worst routing sends every token to every rank, so all the outgoing buffers are the same.
        return self._gather_and_scatter(tokens, capacity, in_rank_order=True)

    def all_gather(self, tokens: Tokens, capacity: int) -> Tensor:
        return self._gather_and_scatter(tokens, capacity, self.in_rank_order)

    def all_reduce(self, tokens: Tokens, capacity: int) -> Tensor:
        return self.collectives.all_reduce(self.compute(tokens), self.in_rank_order)

    def _gather_and_scatter(self, tokens: Tokens, capacity: int, in_rank_order: bool) -> Tensor:
        rows = self.collectives.all_gather(tokens.pack(capacity))
        total = self.collectives.reduce_scatter(self.compute(tokens.unpack(rows)), in_rank_order)
        return total[: len(tokens.ids)]
