"""One read, cut into batches that any rail can take. Pure."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.memory import AddressMap, Lattice, Pieces
from .keys import Pool, cut_at_seams
from .posting import Reads

# A batch costs some tens of microseconds of Python, whatever its size. The upper bound is the
# largest message of older Soft-RoCE; NICs take a gigabyte.
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 256 << 10, 8 << 20
_BATCHES_PER_RAIL = 2


class Batch(NamedTuple):
    place: Any
    """Where its requests are, in the terms of the `Work` that made it."""
    requests: int
    size: int
    """In bytes."""


class Work(ABC):
    """A constructor raises `OutOfBounds` unless every piece lies within both pools."""

    unfinished: int
    """The bytes that have not arrived."""
    waiting: deque[Batch]
    """The batches that no rail has."""

    @abstractmethod
    def reads(self, batch: Batch, remote_nic: str, local_nic: str) -> Any:
        """What the same poster's `QueuePair.post` takes."""


class ArrayWork(Work):
    """For the chain of pyverbs objects."""

    def __init__(
        self, lattice: Lattice, remote: Pool, local: Pool, *, rails: int, max_count: int
    ) -> None:
        pieces = lattice.pieces()
        check_bounds(pieces, remote.bounds, local.bounds)
        self._remote, self._local = remote.keys, local.keys
        self.unfinished = pieces.total_bytes
        limit = batch_bytes(self.unfinished, rails)
        pieces = cut_at_seams(pieces.split(limit), remote.keys.seams, local.keys.seams)
        self._pieces = pieces
        self._remote_regions = remote.keys.locate(pieces.source)
        self._local_regions = local.keys.locate(pieces.destination)
        self.waiting = deque(_batches(pieces, limit, max_count))

    def reads(self, batch: Batch, remote_nic: str, local_nic: str) -> Reads:
        source, destination, length = self._pieces.take(batch.place)
        return Reads(
            *self._remote.translate(remote_nic, source, self._remote_regions[batch.place]),
            *self._local.translate(local_nic, destination, self._local_regions[batch.place]),
            length,
        )


def check_bounds(pieces: Pieces, source: AddressMap, destination: AddressMap) -> None:
    source.resolve(pieces.source, pieces.length)
    destination.resolve(pieces.destination, pieces.length)


def batch_bytes(total_bytes: int, rails: int) -> int:
    """The most that one batch of a read may have."""
    share = total_bytes // (rails * _BATCHES_PER_RAIL) if rails > 1 else _MAX_BATCH_BYTES
    # A power of two, so that it splits no page of the cache.
    return 1 << min(max(share, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES).bit_length() - 1


def _batches(pieces: Pieces, max_bytes: int, max_count: int) -> Iterator[Batch]:
    # Not numpy's search, which would give up the GIL for each batch.
    ends = np.cumsum(pieces.length).data
    start = done = 0
    while start < len(ends):
        stop = bisect_right(ends, done + max_bytes, start, min(start + max_count, len(ends)))
        yield Batch(slice(start, stop), stop - start, ends[stop - 1] - done)
        start, done = stop, ends[stop - 1]
