"""Pinned buffers through which GPU memory reaches the host, within a fixed budget."""

import threading
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from ..core.errors import KVRailError, TransferTimeout
from ..core.memory import AddressMap, Int64s, Lattice, Pieces
from ..core.settings import MIB
from ..device import cuda
from .copier import Copier, allocate_pinned, has_batched_copies

# Measured with 8 streams: 2 MiB is a third slower, as each chunk costs GIL hand-overs, and 8 MiB
# gains 5% on long reads but delays short ones.
STAGE_BYTES = 4 * MIB
_STAGE_PIECES = 16_384
# Up to here the copy engines are as quick as the kernel, and leave the SMs to the model.
_ENGINE_PIECES = 64


class Chunk(NamedTuple):
    """A stage's worth of a pool. `pieces` lead from the pool into the stage."""

    pool: AddressMap
    pieces: Pieces
    pointers: Int64s
    size: int


def chunks(addresses: Int64s, lengths: Int64s, pool: AddressMap) -> list[Chunk]:
    """The ranges' bytes in order, cut after every `STAGE_BYTES`.

    All arithmetic is done here at once: between chunks it would run with cold caches.
    """
    pointers = pool.resolve(addresses, lengths)
    starts = np.cumsum(lengths) - lengths
    total = int(starts[-1] + lengths[-1])
    marks = np.arange(0, total, STAGE_BYTES)
    owners = starts.searchsorted(marks, "right") - 1
    skips = marks - starts[owners]
    if np.count_nonzero(skips):
        owners, skips = owners[skips > 0], skips[skips > 0]
        addresses, pointers, starts = (
            np.insert(values, owners + 1, values[owners] + skips)
            for values in (addresses, pointers, starts)
        )
        lengths = np.diff(starts, append=total)
    pieces = Pieces(addresses, starts % STAGE_BYTES, lengths)
    bounds = pairwise([*starts.searchsorted(marks).tolist(), len(starts)])
    return [
        Chunk(pool, pieces.take(slice(*run)), pointers[slice(*run)], min(total - at, STAGE_BYTES))
        for run, at in zip(bounds, marks.tolist(), strict=True)
    ]


class Stage:
    """One buffer. The GPU reads and writes it directly, so there is no second copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with cuda.current(device), ExitStack() as resources:
            buffer = allocate_pinned(STAGE_BYTES, resources)
            self._copier = Copier(device, _STAGE_PIECES)
            resources.callback(self._copier.close)
            self._resources = resources.pop_all()
        self.buffer = buffer.data
        self._base: int = buffer.ctypes.data
        self._map = AddressMap([(self._base, STAGE_BYTES)], "a staging buffer")

    def start_gather(self, chunk: Chunk) -> None:
        if ranges := self._for_engines(chunk):
            in_pool, in_stage, sizes = ranges
            self._copier.start_on_engines(in_pool, in_stage, sizes)
        else:
            self._copier.start(Lattice.of(chunk.pieces), chunk.pool, self._map)

    def start_scatter(self, chunk: Chunk) -> None:
        if ranges := self._for_engines(chunk):
            in_pool, in_stage, sizes = ranges
            self._copier.start_on_engines(in_stage, in_pool, sizes)
        else:
            addresses, offsets, lengths = chunk.pieces
            back = Lattice.of(Pieces(offsets, addresses, lengths))
            self._copier.start(back, self._map, chunk.pool)

    def wait(self) -> None:
        self._copier.wait()

    def close(self) -> None:
        with cuda.current(self._device):
            self._resources.close()

    def _for_engines(self, chunk: Chunk) -> tuple[list[int], list[int], list[int]] | None:
        if chunk.pieces.size > _ENGINE_PIECES or not has_batched_copies():
            return None
        _, offsets, lengths = chunk.pieces
        in_stage = [self._base + offset for offset in offsets.tolist()]
        return chunk.pointers.tolist(), in_stage, lengths.tolist()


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
