"""Pinned buffers through which GPU memory reaches the host, within a fixed budget."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import numpy as np
import torch

from ..core.errors import KVRailError, TransferTimeout
from ..core.memory import AddressMap, Int64s, Pieces
from ..core.settings import MIB
from ..device import cuda
from .copier import Copier, allocate_pinned

STAGE_BYTES = 4 * MIB
_STAGE_PIECES = 16_384


class Stage:
    """One buffer. The kernel reads and writes it directly, so there is no second copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with cuda.current(device), ExitStack() as resources:
            self.buffer = allocate_pinned(STAGE_BYTES, resources)
            self._copier = Copier(device, _STAGE_PIECES)
            resources.callback(self._copier.close)
            self._resources = resources.pop_all()
        self.pointer: int = self.buffer.ctypes.data
        self._map = AddressMap([(self.pointer, STAGE_BYTES)], "a staging buffer")

    def start_gather(self, chunk: Pieces, pool: AddressMap) -> None:
        self._copier.start(chunk, pool, self._map)

    def start_scatter(self, chunk: Pieces, pool: AddressMap) -> None:
        self._copier.start(Pieces(chunk.destination, chunk.source, chunk.length), self._map, pool)

    def wait(self) -> None:
        self._copier.wait()

    def close(self) -> None:
        with cuda.current(self._device):
            self._resources.close()


def chunks(addresses: Int64s, lengths: Int64s) -> Iterator[Pieces]:
    """Copies from `addresses` into successive stages, packed in order."""
    for batch in Pieces(addresses, addresses, lengths).batches(STAGE_BYTES, _STAGE_PIECES):
        yield Pieces(batch.source, np.cumsum(batch.length) - batch.length, batch.length)


class Staging:
    """Lends stages, and makes more only when all are lent."""

    def __init__(self, device: torch.device, budget_bytes: int) -> None:
        self._device = device
        self._limit = max(budget_bytes // STAGE_BYTES, 1)
        self._made = 0
        self._free: list[Stage] = []
        self._returned = threading.Condition()

    @property
    def pinned_bytes(self) -> int:
        return self._made * STAGE_BYTES

    def prepare(self, count: int) -> None:
        """Pinning takes milliseconds, which the first request should not pay."""
        for stage in [self.take_spare() for _ in range(count)]:
            if stage:
                self.give_back(stage)

    def take(self, deadline: float) -> Stage:
        while not (stage := self.take_spare()):
            with self._returned:
                if not self._returned.wait_for(lambda: self._free, deadline - time.monotonic()):
                    raise TransferTimeout(
                        "no staging buffer came free in time", remedy="Raise staging_bytes."
                    )
        return stage

    def take_spare(self) -> Stage | None:
        """Never waits, so the holder of one stage can ask for a second without deadlock."""
        with self._returned:
            if self._free:
                return self._free.pop()
            if self._made == self._limit:
                return None
            self._made += 1
        try:
            return Stage(self._device)
        except BaseException:
            with self._returned:
                self._made -= 1
            raise

    def give_back(self, stage: Stage) -> None:
        """Also waits for its kernel, which only a failed transfer leaves running."""
        with suppress(KVRailError):
            stage.wait()
        with self._returned:
            self._free.append(stage)
            self._returned.notify()

    def close(self) -> None:
        """All stages must be back."""
        while self._free:
            self._free.pop().close()
            self._made -= 1
