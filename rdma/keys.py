"""From pool addresses to the addresses and keys that each NIC wants."""

from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from ..core.errors import BadMessage
from ..core.memory import OFFSET_MASK, STORAGE_BITS, AddressMap, Int64s, Pieces

_Offset = Annotated[int, msgspec.Meta(ge=0, le=OFFSET_MASK)]
_Address = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
_Key = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class Keys(msgspec.Struct, frozen=True):
    """How NICs reach one storage. It is cut into regions alike for all of them."""

    offsets: list[_Offset]
    """Where in the storage each region begins."""
    nics: dict[str, list[tuple[_Address, _Key]]]
    """By device: what it calls each of those offsets, and the region's key."""

    def __repr__(self) -> str:
        return f"Keys({len(self.offsets)} regions on {', '.join(self.nics)})"


class KeyMap:
    """The keys of all storages, by index. It checks no bounds: `AddressMap` does."""

    def __init__(self, storages: Mapping[int, Keys], nics: Iterable[str]) -> None:
        starts: list[int] = []
        rows: dict[str, list[tuple[int, int]]] = {nic: [] for nic in nics}
        for index, keys in sorted(storages.items()):
            if keys.offsets[:1] != [0] or keys.offsets != sorted(set(keys.offsets)):
                raise BadMessage(f"the regions of storage {index} do not cover it in order")
            starts += [index << STORAGE_BITS | offset for offset in keys.offsets]
            for nic, entries in rows.items():
                if len(keys.nics.get(nic, ())) != len(keys.offsets):
                    raise BadMessage(f"storage {index} lacks keys for {nic!r}")
                entries += keys.nics[nic]
        self.starts = np.array(starts, np.int64)
        """The pool address at which each region begins, in order."""
        self._nics: dict[str, tuple[Int64s, Int64s]] = {}
        for nic, entries in rows.items():
            addresses, region_keys = np.array(entries, np.int64).reshape(-1, 2).T
            self._nics[nic] = addresses - self.starts, region_keys.copy()
        self.seams: Int64s = self.starts[self.starts & OFFSET_MASK != 0]
        """Where one region ends and the next begins within a storage."""

    def locate(self, pool_addresses: Int64s) -> Int64s:
        """The region of each address."""
        return self.starts.searchsorted(pool_addresses, "right") - 1

    def of(self, nic: str) -> tuple[Int64s, Int64s]:
        """By region: what to add to a pool address to get the NIC's, and the key."""
        return self._nics[nic]

    def translate(self, nic: str, pool_addresses: Int64s, regions: Int64s) -> tuple[Int64s, Int64s]:
        """The NIC's addresses, and their keys."""
        shifts, keys = self.of(nic)
        return pool_addresses + shifts[regions], keys[regions]


class Pool(NamedTuple):
    """One side's registered memory."""

    bounds: AddressMap
    keys: KeyMap


def cut_at_seams(pieces: Pieces, source_seams: Int64s, destination_seams: Int64s) -> Pieces:
    """The same bytes, in pieces that each lie in one region on either side. Seams are sorted."""
    if not (source_seams.size or destination_seams.size):
        return pieces
    parts = []
    while pieces.size:
        room = np.minimum(
            _room(pieces.source, source_seams), _room(pieces.destination, destination_seams)
        )
        head = np.minimum(pieces.length, room)
        parts.append(pieces._replace(length=head))
        rest = Pieces(pieces.source + head, pieces.destination + head, pieces.length - head)
        pieces = rest.take(rest.length > 0)
    return Pieces.join(parts)


def _room(addresses: Int64s, seams: Int64s) -> Int64s:
    ends = np.append(seams, np.iinfo(np.int64).max)
    return ends[seams.searchsorted(addresses, "right")] - addresses
