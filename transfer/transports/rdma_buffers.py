"""The RDMA transport's own memory: scratch for probes, and buffers for tiny pieces."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.errors import TransferTimeout
from ...core.memory import AddressMap, Int64s, Lattice, Pieces
from ...core.settings import MIB
from ...device import cuda
from ...device.storage import Storage
from ...rdma import native
from ...rdma.keys import KeyMap, Pool
from ...rdma.nic import Nic
from ...rdma.registry import Registry
from ..copier import Copier, allocate_pinned

_BOUNCE_BYTES = 16 * MIB
# A smaller allocation need not begin at a page.
_GPU_PAGE_BYTES = 2 * MIB


def own_storage(index: int, tensor: torch.Tensor, label: str) -> Storage:
    """Memory that the transport registers for itself."""
    return Storage(index, tensor.data_ptr(), tensor.nbytes, tensor, label, call_site="kvrail")


@contextmanager
def scratch_memory(device: torch.device, size: int) -> Iterator[Storage]:
    label = f"scratch memory on {device}"
    if device.type == "cpu":
        yield own_storage(0, torch.zeros(size, dtype=torch.uint8), label)
        return
    # Not from torch, whose allocator may be one that remaps while the cache's is not.
    with cuda.current(device):
        pointer = int(cuda.check(cuda.driver().cuMemAlloc(_GPU_PAGE_BYTES), f"allocating {label}"))
    try:
        yield Storage(0, pointer, size, torch.empty(0, device=device), label, call_site="kvrail")
    finally:
        with cuda.current(device):
            cuda.driver().cuMemFree(pointer)


class Bounce:
    """A GPU's kernel reads the buffer where it is, so the engine's GPU memory is left alone."""

    def __init__(self, nics: Sequence[Nic], device: torch.device, size: int) -> None:
        self.size = size
        self._copier: Copier | None = None
        with ExitStack() as resources:
            if device.type == "cuda":
                pinned = ExitStack()
                resources.callback(_free_pinned, pinned, device)
                with cuda.current(device):
                    buffer = allocate_pinned(size, pinned)
                self._copier = Copier(device)
                resources.callback(self._copier.close)
            else:
                buffer = np.empty(size, np.uint8)
            storage = own_storage(0, torch.from_numpy(buffer), "a buffer for tiny pieces")
            self.registry = Registry(nics, remote_read=False, local_write=True)
            resources.callback(self.registry.close)
            self.registry.add(storage)
            resources.callback(self.registry.remove, storage)
            keys = self.registry.keys(storage, remote=False)
            bounds = AddressMap([(storage.base, size)], storage.label)
            self.pool = Pool(bounds, KeyMap({0: keys}, keys.nics))
            self._resources = resources.pop_all()

    def scatter(self, lattice: Lattice, cache: AddressMap) -> None:
        copy = self._copier.copy if self._copier else copy_on_host
        copy(lattice, self.pool.bounds, cache)

    def close(self) -> None:
        self._resources.close()


class Bounces:
    """Lends buffers, and makes another only when all are lent and the budget allows."""

    def __init__(self, nics: Sequence[Nic], device: torch.device, budget_bytes: int) -> None:
        self._nics, self._device = nics, device
        self._size = min(_BOUNCE_BYTES, budget_bytes)
        self._permits = threading.Semaphore(budget_bytes // self._size)
        self._free: list[Bounce] = []
        self.made: list[Bounce] = []

    @contextmanager
    def lend(self, deadline: float) -> Iterator[Bounce]:
        if not self._permits.acquire(timeout=max(deadline - time.monotonic(), 0)):
            raise TransferTimeout(
                "no buffer for tiny pieces came free in time", remedy="Raise staging_bytes."
            )
        with ExitStack() as afterwards:
            afterwards.callback(self._permits.release)
            try:
                bounce = self._free.pop()
            except IndexError:
                bounce = Bounce(self._nics, self._device, self._size)
                self.made.append(bounce)
            afterwards.callback(self._free.append, bounce)
            yield bounce

    def close(self) -> None:
        """All buffers must be back."""
        self._free.clear()
        while self.made:
            self.made.pop().close()


def copy_on_host(lattice: Lattice, source: AddressMap, destination: AddressMap) -> None:
    if native.load():
        native.copy(lattice, source, destination)
    else:
        copy_with_numpy(lattice.pieces(), source, destination)


def copy_with_numpy(pieces: Pieces, source: AddressMap, destination: AddressMap) -> None:
    """One gather and one scatter for each length, of which a plan has few."""
    sources = source.resolve(pieces.source, pieces.length)
    destinations = destination.resolve(pieces.destination, pieces.length)
    for length in np.flatnonzero(np.bincount(pieces.length)).tolist():
        chosen = pieces.length == length
        from_cells, from_indices = _cells_at(sources[chosen], length)
        to_cells, to_indices = _cells_at(destinations[chosen], length)
        to_cells[to_indices] = from_cells[from_indices]


def _cells_at(pointers: Int64s, length: int) -> tuple[NDArray[np.void], Int64s]:
    """Memory as cells of `length` bytes, one beginning at each byte, and the pointers' indices."""
    lowest = int(pointers.min())
    interface = {
        "version": 3,
        "data": (lowest, False),
        "typestr": f"|V{length}",
        "shape": (int(pointers.max()) - lowest + 1,),
        "strides": (1,),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)), pointers - lowest


def _free_pinned(pinned: ExitStack, device: torch.device) -> None:
    with cuda.current(device):
        pinned.close()
