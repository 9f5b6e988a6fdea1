"""Keeps one rank's bad argument from hanging the others, or from pairing calls that don't belong."""

import zlib
from weakref import WeakKeyDictionary

import torch.distributed as dist

from itfs.errors import Error
from itfs.parallel.collectives import Collectives

_REFUSED = -1

# For each group, the store keys that show that every rank refused the same call as this one.
_awaited: WeakKeyDictionary[dist.ProcessGroup, list[str]] = WeakKeyDictionary()


class Handshake:
    """Ranks compare their calls on the host first, so all fail at once and stay in step."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    def refuse(self) -> None:
        _catch_up(self._collectives)
        self._collectives.share([_REFUSED, 0])

    def capacity(self, tokens: int, call: str) -> int:
        """The most tokens on any rank. `call` describes all that the ranks must have in common."""
        _catch_up(self._collectives)
        counts, digests = zip(*self._collectives.share([tokens, zlib.crc32(call.encode())]), strict=True)
        if _REFUSED in counts:
            raise Error(f"rank {counts.index(_REFUSED)} could not make this call; its own error says why")
        if len(set(digests)) > 1:
            rank = self._collectives.rank
            other = next(index for index, digest in enumerate(digests) if digest != digests[rank])
            raise ValueError(f"every rank must make the same call: rank {rank} has {call}; not rank {other}")
        return max(counts)


class FixedCapacity:
    """Nothing is read on the host, so a rank that refuses a call leaves the others to time out."""

    def __init__(self, collectives: Collectives, max_tokens: int) -> None:
        self._collectives, self._max_tokens = collectives, max_tokens

    def refuse(self) -> None:
        group, rank = self._collectives.group, self._collectives.rank
        store = group.get_group_store()
        refusal = store.add(f"itfs/refusals/{rank}", 1)
        store.set(f"itfs/refusal/{refusal}/{rank}", "")
        _awaited[group] = [f"itfs/refusal/{refusal}/{other}" for other in range(self._collectives.ranks)]

    def capacity(self, tokens: int, call: str) -> int:
        _catch_up(self._collectives)
        return self._max_tokens


def _catch_up(collectives: Collectives) -> None:
    """After a refusal, sends nothing that could be taken for the call that the others are still in."""
    group = collectives.group
    if group not in _awaited:
        return
    try:
        group.get_group_store().wait(_awaited[group])
    except RuntimeError as error:
        raise Error(
            f"rank {collectives.rank} refused an earlier call that other ranks made, so the ranks are out "
            "of step; make a new process group"
        ) from error
    del _awaited[group]
