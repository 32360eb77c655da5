"""Registered memory as peers see it, and the addresses that plans use.

A *pool address* is `storage index << STORAGE_BITS | offset`. It is one integer, so plans stay flat
arrays, yet it is no pointer, and pieces of two storages are never adjacent.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from . import wire
from .errors import OutOfBounds

Int64s = NDArray[np.int64]

STORAGE_BITS = 44
OFFSET_MASK = (1 << STORAGE_BITS) - 1


class MemoryDesc(msgspec.Struct, frozen=True, kw_only=True):
    """One registered storage. `reach` holds, by transport, what that transport needs to read it."""

    device: str
    pci_address: str | None = None
    base: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
    length: Annotated[int, msgspec.Meta(ge=0, le=OFFSET_MASK)]
    reach: dict[str, bytes] = {}

    def pack(self) -> bytes:
        return wire.pack(self)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return wire.unpack(data, cls)

    def __repr__(self) -> str:
        # Keys and handles stay out of logs.
        return f"MemoryDesc({self.device}, {self.length} bytes, via {sorted(self.reach)})"


class Pieces(NamedTuple):
    """Copies of `length[i]` bytes from `source[i]` to `destination[i]`, in pool addresses."""

    source: Int64s
    destination: Int64s
    length: Int64s

    @property
    def size(self) -> int:
        return len(self.length)

    @property
    def total_bytes(self) -> int:
        return int(self.length.sum())

    def take(self, which: slice | NDArray[np.bool_] | Int64s) -> "Pieces":
        return Pieces(self.source[which], self.destination[which], self.length[which])

    def split(self, limit: int) -> "Pieces":
        """The same bytes, in pieces of at most `limit`."""
        if not self.size or self.length.max() <= limit:
            return self
        parts = -(-self.length // limit)
        whole = self.take(np.repeat(np.arange(self.size), parts))
        skip = (np.arange(whole.size) - np.repeat(np.cumsum(parts) - parts, parts)) * limit
        length = np.minimum(whole.length - skip, limit)
        return Pieces(whole.source + skip, whole.destination + skip, length)

    @staticmethod
    def join(parts: Sequence["Pieces"]) -> "Pieces":
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return Pieces(*np.empty((3, 0), np.int64))
        return Pieces(*map(np.concatenate, zip(*parts, strict=True)))


class AddressMap:
    """Turns pool addresses into pointers, refusing any range that leaves its storage."""

    def __init__(self, extents: Sequence[tuple[int, int]], owner: str) -> None:
        """`extents` has each storage's (base, length), by index; `owner` is for errors."""
        self.bases, self.lengths = np.array(extents, np.int64).reshape(-1, 2).T.copy()
        self._owner = owner

    def resolve(self, address: Int64s, length: Int64s) -> Int64s:
        storage, offset = address >> STORAGE_BITS, address & OFFSET_MASK
        known = (storage >= 0) & (storage < len(self.bases))
        if known.all():
            # Subtracting cannot overflow, whatever length a peer sent.
            inside = (length > 0) & (length <= self.lengths[storage] - offset)
            if inside.all():
                return self.bases[storage] + offset
            known = inside
        bad = int(known.argmin())
        raise OutOfBounds(
            f"{length[bad]} bytes at offset {offset[bad]} of storage {storage[bad]} "
            f"lie outside {self._owner}"
        )
