"""Reading many tiny pieces as the few ranges that cover them. Pure.

A work request costs the host about as much time as 12 KiB cost a 400 Gb/s port. So where tiny
pieces lie close together at the source, as one rank's heads do in a token-major cache, it is
faster to read the gaps too, into a buffer, and to scatter from there.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.memory import Pieces

TINY_BYTES = 4096
_MAX_GAP_BYTES = 4096
# Below either, the extra copy costs more than the work requests that it saves.
_MIN_PIECES, _MIN_PIECES_PER_RANGE = 256, 4


class Round(NamedTuple):
    """One filling of the buffer, whose addresses are those of storage 0."""

    reads: Pieces
    """From the peer into the buffer."""
    scatter: Pieces
    """From the buffer to the destination."""


class Covering:
    def __init__(self, tiny: Pieces, rest: Pieces) -> None:
        self.rest = rest
        """The pieces that are better read as they are."""
        # The stable sort profits from the runs that plans have.
        self._pieces = pieces = tiny.take(np.argsort(tiny.source, kind="stable"))
        # Sources may overlap, so the last piece need not be the one that reaches furthest.
        self._reach = np.maximum.accumulate(pieces.source + pieces.length)
        gaps = np.append(0, pieces.source[1:] - self._reach[:-1])
        self._after_gap = gaps > _MAX_GAP_BYTES
        self._positions = pieces.source - np.cumsum(gaps * self._after_gap)

    @classmethod
    def of(cls, pieces: Pieces) -> "Covering | None":
        """None where it would not pay."""
        if pieces.size < _MIN_PIECES:
            return None
        is_tiny = pieces.length < TINY_BYTES
        count = np.count_nonzero(is_tiny)
        if count < _MIN_PIECES:
            return None
        tiny = pieces if count == pieces.size else pieces.take(is_tiny)
        covering = cls(tiny, pieces.take(~is_tiny))
        ranges = 1 + np.count_nonzero(covering._after_gap)
        return covering if ranges * _MIN_PIECES_PER_RANGE <= count else None

    def rounds(self, buffer_bytes: int) -> Iterator[Round]:
        start = 0
        while start < self._pieces.size:
            first = self._positions[start]
            stop = int(self._positions.searchsorted(first + buffer_bytes - TINY_BYTES, "right"))
            source, destination, length = self._pieces.take(slice(start, stop))
            positions = self._positions[start:stop] - first
            heads = np.append(0, 1 + np.flatnonzero(self._after_gap[start + 1 : stop]))
            ends = self._reach[start:stop][np.append(heads[1:], stop - start) - 1]
            yield Round(
                Pieces(source[heads], positions[heads], ends - source[heads]),
                Pieces(positions, destination, length),
            )
            start = stop
