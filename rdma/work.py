"""One read, cut into batches that any rail can take. Pure."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.memory import Pieces
from .keys import KeyMap, cut_at_seams
from .posting import CHAIN_LENGTH, Reads

# A batch costs some tens of microseconds of Python, whatever its size. The upper bound is the
# largest message of older Soft-RoCE; NICs take a gigabyte.
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 256 << 10, 8 << 20
_BATCHES_PER_RAIL = 2


class Batch(NamedTuple):
    pieces: slice
    requests: int
    size: int
    """In bytes."""


class Work:
    """The pieces must lie within the storages that the two key maps cover."""

    def __init__(
        self,
        pieces: Pieces,
        remote: KeyMap,
        local: KeyMap,
        *,
        rails: int = 1,
        max_count: int = CHAIN_LENGTH,
    ) -> None:
        self._remote, self._local = remote, local
        self.unfinished = pieces.total_bytes
        share = self.unfinished // (rails * _BATCHES_PER_RAIL) if rails > 1 else _MAX_BATCH_BYTES
        # A power of two, so that it splits no page of the cache.
        limit = 1 << min(max(share, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES).bit_length() - 1
        self._pieces = pieces = cut_at_seams(pieces.split(limit), remote.seams, local.seams)
        self._remote_regions = remote.locate(pieces.source)
        self._local_regions = local.locate(pieces.destination)
        self.waiting = deque(_batches(pieces, limit, min(max_count, CHAIN_LENGTH)))

    def reads(self, batch: Batch, remote_nic: str, local_nic: str) -> Reads:
        source, destination, length = self._pieces.take(batch.pieces)
        return Reads(
            *self._remote.translate(remote_nic, source, self._remote_regions[batch.pieces]),
            *self._local.translate(local_nic, destination, self._local_regions[batch.pieces]),
            length,
        )


def _batches(pieces: Pieces, max_bytes: int, max_count: int) -> Iterator[Batch]:
    # Not numpy's search, which would give up the GIL for each batch.
    ends = np.cumsum(pieces.length).data
    start = done = 0
    while start < len(ends):
        stop = bisect_right(ends, done + max_bytes, start, min(start + max_count, len(ends)))
        yield Batch(slice(start, stop), stop - start, ends[stop - 1] - done)
        start, done = stop, ends[stop - 1]
