"""The storages that an engine has registered, and what it does to them without a peer."""

import ctypes
import threading
import time
import zlib
from collections.abc import Iterator

import torch

from ..core.errors import Unsupported
from ..core.memory import OFFSET_MASK, STORAGE_BITS, AddressMap, Int64s, Pieces
from ..device.storage import Storage
from .copier import MAX_STORAGES, ZEROS, Copier
from .staging import STAGE_BYTES, Staging, chunks

_CHECKSUM_PATIENCE_SECONDS = 30.0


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
        self._copier = Copier(device, capacity=1 << 14)
        self._copier_lock = threading.Lock()
        self._staging = Staging(device, STAGE_BYTES)

    def zero(self, pieces: Pieces, pool: AddressMap) -> None:
        with self._copier_lock:
            self._copier.copy(pieces._replace(source=pieces.source * 0), ZEROS, pool)

    def checksum(self, addresses: Int64s, lengths: Int64s, pool: AddressMap) -> int:
        crc = 0
        stage = self._staging.take(time.monotonic() + _CHECKSUM_PATIENCE_SECONDS)
        try:
            for chunk in chunks(addresses, lengths, pool):
                stage.start_gather(chunk)
                stage.wait()
                crc = zlib.crc32(stage.buffer[: chunk.size], crc)
        finally:
            self._staging.give_back(stage)
        return crc

    def close(self) -> None:
        self._copier.close()
        self._staging.close()
