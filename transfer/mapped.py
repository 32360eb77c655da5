"""A peer whose memory is mapped here, so that a read is only a kernel launch."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from ..core.errors import KVRailError
from ..core.memory import AddressMap
from .copier import ZEROS, Copier, as_zero_fill
from .node import Node
from .planner import Plan, Planner

_CAPACITY = 1 << 15


class Copy(NamedTuple):
    mark: int
    bytes: int
    pieces: int


class MappedPeer:
    """For one thread at a time. Close it before any of `mappings`, by rank, is undone."""

    transport = "cuda_ipc"

    def __init__(self, node: Node, planner: Planner, mappings: Mapping[int, AddressMap]) -> None:
        self.plan = planner.plan
        self._storages, self._mappings = node.storages, mappings
        self._copier = Copier(node.context.device, _CAPACITY)

    def start(self, plan: Plan) -> Copy:
        """If this or `has_finished` raises, call `fence`."""
        pool, mark, reads = self._storages.map, 0, plan.reads.values()
        for rank, lattice in plan.reads.items():
            mark = self._copier.start(lattice, self._mappings[rank], pool)
        if plan.zeros.size:
            mark = self._copier.start(as_zero_fill(plan.zeros), ZEROS, pool)
        return Copy(mark, sum(read.total_bytes for read in reads), sum(read.size for read in reads))

    def has_finished(self, copy: Copy, seconds: float) -> bool:
        return self._copier.reached(copy.mark, seconds)

    def fence(self) -> None:
        """Return once nothing is being written, however the copies ended."""
        with suppress(KVRailError):
            self._copier.wait()

    def close(self) -> None:
        self._copier.close()
