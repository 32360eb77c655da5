"""Copies pieces on a GPU: one launch for all of them, on a stream of its own."""

import ctypes
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.errors import CudaFailure, MissingDependency, OutOfBounds
from ..core.memory import OFFSET_MASK, AddressMap, Lattice, Pieces
from ..device import cuda

HEADER_WORDS = 6
TILE_BYTES = 16 << 10
MAX_STORAGES = 4096

_MAX_GRID_Y = 65_535
# No program should run much longer than the others.
_MAX_TILES_PER_PROGRAM = 8

ZEROS = AddressMap([(0, OFFSET_MASK)], "zeros")
"""As a source, makes the kernel write zeros."""


class Copier:
    """For one thread at a time. The kernel checks each piece against both maps by itself."""

    def __init__(self, device: torch.device, capacity: int = 1 << 17) -> None:
        """`capacity` is the most rows, columns and other pieces in a launch."""
        self._device, self._capacity = device, capacity
        self._kernel = _compiled(device)
        self._driver = driver = cuda.driver()
        self._running = False
        size = 8 * (1 + HEADER_WORDS + 4 * MAX_STORAGES + 3 * capacity)
        with cuda.current(device), ExitStack() as resources:
            _, highest = cuda.check(driver.cuCtxGetStreamPriorityRange(), "asking for priorities")
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            created = driver.cuStreamCreateWithPriority(flags, highest)
            self._stream = cuda.check(created, "creating a stream")
            resources.callback(driver.cuStreamDestroy, self._stream)
            self._on_device = int(cuda.check(driver.cuMemAlloc(size), "allocating a work list"))
            resources.callback(driver.cuMemFree, self._on_device)
            words = allocate_pinned(size, resources).view(np.int64)
            self._resources = resources.pop_all()
        self._faults, self._work = words[:1], words[1:]
        self._faults[0] = 0
        self._faults_pointer, self._work_pointer = words.ctypes.data, self._work.ctypes.data

    def copy(self, pieces: Pieces, source: AddressMap, destination: AddressMap) -> None:
        self.start(Lattice.of(pieces), source, destination)
        self.wait()

    def start(self, lattice: Lattice, source: AddressMap, destination: AddressMap) -> None:
        """Whatever happens, the bytes may be written until `wait` has been called."""
        mean = lattice.total_bytes // lattice.size
        programs = min(max(-(-mean // TILE_BYTES), 1), _MAX_GRID_Y)
        longest = programs * TILE_BYTES * _MAX_TILES_PER_PROGRAM
        rows, columns, rest = lattice
        columns, rest = (_evened(part, longest, destination) for part in (columns, rest))
        if rows.size + columns.size + rest.size <= self._capacity:
            self._launch(Lattice(rows, columns, rest), programs, source, destination)
            return
        pieces = Lattice(rows, columns, rest).pieces()
        for first in range(0, pieces.size, self._capacity):
            part = pieces.take(slice(first, first + self._capacity))
            self._launch(Lattice.of(part), programs, source, destination)

    def start_on_engines(self, sources: list[int], targets: list[int], sizes: list[int]) -> None:
        """Like `start`, but between checked pointers. Needs `has_batched_copies()`."""
        pointer = self._driver.CUdeviceptr
        sources, targets = list(map(pointer, sources)), list(map(pointer, targets))
        self._running = True
        with cuda.current(self._device):
            queued = self._driver.cuMemcpyBatchAsync(
                targets, sources, sizes, len(sizes), [_in_stream_order()], [0], 1, self._stream
            )
        cuda.check(queued, "queueing copies")

    def wait(self) -> None:
        if not self._running:
            return
        self._running = False
        # A stream knows its context, so none need be current.
        cuda.check(self._driver.cuStreamSynchronize(self._stream), "the copy kernel")
        if skipped := int(self._faults[0]):
            self._faults[0] = 0
            raise OutOfBounds(f"the copy kernel skipped {skipped} pieces that leave their pool")

    def close(self) -> None:
        with cuda.current(self._device):
            self._driver.cuStreamSynchronize(self._stream)
            self._resources.close()

    def _launch(
        self, lattice: Lattice, programs: int, source: AddressMap, destination: AddressMap
    ) -> None:
        # The last launch may not have fetched its work list yet.
        self.wait()
        rows, columns, rest = lattice
        counts = rows.size, columns.size, rest.size, len(source.bases), len(destination.bases)
        tables = (*counts, self._faults_pointer), source.table, destination.table
        parts = (*tables, rows.source, rows.destination, *columns, *rest)
        words = sum(map(len, parts))
        np.concatenate(parts, out=self._work[:words])
        self._running = True
        with cuda.current(self._device):
            upload = self._driver.cuMemcpyHtoDAsync(
                self._on_device, self._work_pointer, 8 * words, self._stream
            )
            cuda.check(upload, "uploading a work list")
            try:
                self._kernel[lattice.size, programs, 1](self._on_device, stream=int(self._stream))
            except RuntimeError as error:
                raise CudaFailure(f"the copy kernel did not start: {error}") from error


def _evened(pieces: Pieces, longest: int, destination: AddressMap) -> Pieces:
    # A corrupt length must reach the kernel's guard, not be cut into a billion parts.
    if pieces.size and longest < pieces.length.max() <= destination.longest:
        sound = pieces.length > 0
        return Pieces.join([pieces.take(sound).split(longest), pieces.take(~sound)])
    return pieces


@cache
def has_batched_copies() -> bool:
    """CUDA 12.8 has the call too, but with other arguments."""
    driver = cuda.driver()
    return (
        min(cuda.check(driver.cuDriverGetVersion(), "the version"), driver.CUDA_VERSION) >= 13_000
    )


@cache
def _in_stream_order() -> Any:
    driver = cuda.driver()
    attributes = driver.CUmemcpyAttributes()
    attributes.srcAccessOrder = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    return attributes


def allocate_pinned(size: int, resources: ExitStack) -> NDArray[np.uint8]:
    """Host memory that kernels reach at its own address. Unlike torch's, it is really freed."""
    driver = cuda.driver()
    flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
    pointer = int(cuda.check(driver.cuMemHostAlloc(size, flags), f"pinning {size} bytes"))
    resources.callback(driver.cuMemFreeHost, pointer)
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(pointer))


@cache
def _compiled(device: torch.device) -> Any:
    """The kernel, loaded on `device`. Launching this object skips Triton's dispatch."""
    try:
        from .kernel import copy_pieces
    except ImportError as error:
        raise MissingDependency(
            f"Triton cannot be imported: {error}",
            remedy="Install a CUDA build of torch, which brings Triton, and a C compiler.",
        ) from error
    with torch.cuda.device(device):
        # One piece of length 1 and no storage: the guard counts it, in the last word.
        work = torch.zeros(HEADER_WORDS + 4, dtype=torch.int64, device=device)
        work[2], work[5], work[-2] = 1, work[-1:].data_ptr(), 1
        kernel = copy_pieces[(1, 1)](work, num_warps=4)  # pyright: ignore[reportCallIssue, reportIndexIssue]
        if work[-1].item() != 1:
            raise CudaFailure("the copy kernel's bounds guard failed its self-test")
    return kernel
