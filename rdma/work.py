"""One read, cut into batches that any rail can take. Pure."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ..core.memory import Pieces
from .keys import KeyMap, cut_at_seams
from .posting import CHAIN_LENGTH, Reads

# A batch costs one completion, and is what a dying rail loses. The upper bound is also far below
# any NIC's largest message.
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 256 << 10, 8 << 20
_BATCHES_PER_RAIL = 8


class Batch(NamedTuple):
    pieces: slice
    count: int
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


def _batches(pieces: Pieces, max_bytes: int, max_count: int) -> list[Batch]:
    """Cut at each multiple of either limit, in a fixed number of array operations."""
    ends = np.cumsum(pieces.length)
    by_bytes = ends.searchsorted(np.arange(max_bytes, ends[-1], max_bytes), "right").tolist()
    stops = sorted({*by_bytes, *range(0, pieces.size, max_count), pieces.size})[1:]
    batches, start, done = [], 0, 0
    for stop in stops:
        end = int(ends[stop - 1])
        batches.append(Batch(slice(start, stop), stop - start, end - done))
        start, done = stop, end
    return batches
