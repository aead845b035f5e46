"""The vote by which ranks learn whether they are all at the same step.

MPI cannot withdraw from a collective, so votes are plain messages. If any rank has a deadline,
a second round follows, in which each says whether it waited for all the votes. One that gives up
says so at once and leaves. The others, however late, then find that the vote has failed, and the
next vote is in step again. The second round is short: whoever has voted is waiting or has left.
"""

import struct
from typing import Any

from graphkiln.distributed import waiting
from graphkiln.errors import ResourceError

# The step's checksum, whether the rank has failed, and its timeout or else zero.
_VOTE = struct.Struct("<I?d")
_STAYED, _GAVE_UP = b"\0", b"\1"


class RollCall:
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD.Dup()
        self._others = [rank for rank in range(self._comm.size) if rank != self._comm.rank]
        self._abandoned: list[Any] = []
        self.shortest_timeout: float | None = None  # of any rank, at the last vote

    def is_unanimous(self, key: int, failed: bool) -> bool:
        """Whether all ranks have this key and none has failed. `ResourceError` if one gives up."""
        requests, limit = self._mpi.Request, waiting.deadline.get()
        own = _VOTE.pack(key, failed, limit.seconds if limit else 0)
        messages, votes = self._exchange(own)
        if limit is None:
            requests.Waitall(messages)
        else:
            try:
                waiting.until(lambda: requests.Testall(messages))
            except ResourceError:
                self._abandoned = [request for request in self._abandoned if not request.Test()]
                self._abandoned += messages + self._exchange(_GAVE_UP)[0]
                raise
        answers = [_VOTE.unpack(own), *map(_VOTE.unpack, votes)]
        keys, failures, timeouts = zip(*answers, strict=True)
        self.shortest_timeout = min(filter(None, timeouts), default=None)
        if self.shortest_timeout:
            messages, outcomes = self._exchange(_STAYED)
            requests.Waitall(messages)
            for rank, outcome in zip(self._others, outcomes, strict=True):
                if outcome == _GAVE_UP:
                    raise ResourceError(f"rank {rank}: the run passed its timeout")
        return len(set(keys)) == 1 and not any(failures)

    def close(self) -> None:
        """Once every rank has answered every vote."""
        self._mpi.Request.Waitall(self._abandoned)

    def _exchange(self, message: bytes) -> tuple[list[Any], list[bytearray]]:
        replies = [bytearray(len(message)) for _ in self._others]
        requests = [self._comm.Isend(message, rank) for rank in self._others]
        return [*requests, *map(self._comm.Irecv, replies, self._others)], replies
