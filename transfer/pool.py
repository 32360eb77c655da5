"""The storages that an engine has registered, and what it does to them without a peer."""

import ctypes
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing

import numpy as np
import torch

from ..core.errors import Unsupported
from ..core.memory import OFFSET_MASK, STORAGE_BITS, AddressMap, Int64s, Lattice, Pieces
from ..core.settings import MIB
from ..device import cuda
from ..device.storage import Storage
from .copier import MAX_STORAGES, ZEROS, Copier, allocate_pinned, as_zero_fill

_CHECKSUM_BYTES = 4 * MIB
_CAPACITY = 1 << 14


class Storages:
    """Storages by index. Any thread may read `map`, which is replaced, never changed."""

    def __init__(self) -> None:
        self.by_index: list[Storage | None] = []
        self.map = self._map()

    def __iter__(self) -> Iterator[Storage]:
        return filter(None, self.by_index)

    def add(self, storage: Storage) -> None:
        if storage.index >= MAX_STORAGES:
            raise Unsupported(
                f"an engine registers at most {MAX_STORAGES} storages in its life",
                remedy="Make the tensors views of fewer allocations.",
            )
        self.by_index += [None] * (storage.index + 1 - len(self.by_index))
        self.by_index[storage.index] = storage
        self.map = self._map()

    def remove(self, storage: Storage) -> None:
        # Its index is not reused, so an old address can never name other memory.
        self.by_index[storage.index] = None
        self.map = self._map()

    def holding(self, tensor: torch.Tensor) -> Storage | None:
        memory = tensor.untyped_storage()
        extent = memory.data_ptr(), memory.nbytes()
        return next((held for held in self if (held.base, held.length) == extent), None)

    def moved(self) -> list[Storage]:
        """Those whose memory was resized or replaced since it was registered."""
        now = ((held, held.tensor.untyped_storage()) for held in self)
        return [held for held, m in now if (held.base, held.length) != (m.data_ptr(), m.nbytes())]

    def _map(self) -> AddressMap:
        extents = [(held.base, held.length) if held else (0, 0) for held in self.by_index]
        return AddressMap(extents, "this engine's registered memory")


def pool_address(storage: Storage, tensor: torch.Tensor) -> int:
    return storage.index << STORAGE_BITS | (tensor.data_ptr() - storage.base) & OFFSET_MASK


class HostTools:
    def zero(self, pieces: Pieces, pool: AddressMap) -> None:
        pointers = pool.resolve(pieces.destination, pieces.length)
        for pointer, length in zip(pointers.tolist(), pieces.length.tolist(), strict=True):
            ctypes.memset(pointer, 0, length)

    def checksum(self, addresses: Int64s, lengths: Int64s, pool: AddressMap) -> int:
        crc = 0
        pointers = pool.resolve(addresses, lengths)
        for pointer, length in zip(pointers.tolist(), lengths.tolist(), strict=True):
            crc = zlib.crc32((ctypes.c_char * length).from_address(pointer), crc)
        return crc

    def close(self) -> None:
        """Holds nothing."""


class CudaTools:
    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        with cuda.current(device), ExitStack() as resources:
            self._buffer = allocate_pinned(_CHECKSUM_BYTES, resources)
            self._copier = resources.enter_context(closing(Copier(device, _CAPACITY)))
            self._resources = resources.pop_all()
        self._buffer_map = AddressMap([(self._buffer.ctypes.data, _CHECKSUM_BYTES)], "a buffer")

    def zero(self, pieces: Pieces, pool: AddressMap) -> None:
        with self._lock:
            self._copier.copy(as_zero_fill(pieces), ZEROS, pool)

    def checksum(self, addresses: Int64s, lengths: Int64s, pool: AddressMap) -> int:
        crc = 0
        pool.resolve(addresses, lengths)
        for batch in Pieces(addresses, addresses, lengths).batches(_CHECKSUM_BYTES, _CAPACITY):
            packed = batch._replace(destination=np.cumsum(batch.length) - batch.length)
            with self._lock:
                self._copier.copy(Lattice.of(packed), pool, self._buffer_map)
                crc = zlib.crc32(self._buffer.data[: batch.total_bytes], crc)
        return crc

    def close(self) -> None:
        with cuda.current(self._device):
            self._resources.close()
