"""A peer engine, of one rank or many, as one local process reads from it."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..core.address import Address
from ..core.errors import IncompatiblePeer, KVRailError, TransferTimeout
from ..core.geometry import BlockList, Geometry
from ..core.settings import FASTEST_FIRST
from ..handshake.client import ControlClient
from .channel import Channel
from .mapped import MappedPeer
from .node import Node
from .planner import Planner


@dataclass(frozen=True)
class Receipt:
    """What a read moved."""

    transport: str
    """The slowest, if the peer's ranks were reached in several ways."""
    bytes: int
    pieces: int
    rails: dict[str, int]
    """The bytes on each RDMA rail."""


class Peer:
    """For one thread at a time. Once `fault()` says so it is over: close it and make another."""

    def __init__(
        self, node: Node, local: Geometry, ranks: Sequence[tuple[Address, bytes | None]]
    ) -> None:
        """`ranks` has each process's address, and its incarnation where that is known."""
        self._node = node
        self.address = ranks[0][0]
        opened: dict[int, Channel] = {}

        def open_rank(rank: int) -> None:
            opened[rank] = Channel(node, *ranks[rank])

        with ExitStack() as unneeded:
            unneeded.callback(lambda: [channel.close() for channel in opened.values()])
            node.crew.run_all([partial(open_rank, rank) for rank in range(len(ranks))])
            self.incarnation = opened[0].incarnation
            try:
                self._planner = Planner([opened[r].geometry for r in range(len(ranks))], local)
            except IncompatiblePeer as error:
                error.context["peer"] = str(self.address)
                raise
            node.crew.run_all([opened[rank].link for rank in self._planner.ranks])
            self._channels = {rank: opened.pop(rank) for rank in self._planner.ranks}

    @property
    def clients(self) -> list[ControlClient]:
        """To wait on for a `fault`."""
        return [channel.client for channel in self._channels.values()]

    def fault(self) -> KVRailError | None:
        return next(filter(None, (channel.fault() for channel in self._channels.values())), None)

    def read(
        self,
        source: Sequence[BlockList],
        destination: Sequence[BlockList],
        tokens: range,
        deadline: float,
        *,
        closing: range | None = None,
        zero_rest: bool = False,
    ) -> Receipt:
        """See `Planner.plan`. Once it has returned or raised, nothing writes the blocks."""
        node = self._node
        plan = self._planner.plan(source, destination, tokens, closing=closing, zero_rest=zero_rest)
        if time.monotonic() >= deadline:
            raise TransferTimeout("the read's time ran out before it began", peer=self.address)
        delivered = node.crew.run_all(
            [partial(self._channels[r].read, pieces, deadline) for r, pieces in plan.reads.items()]
        )
        if plan.zeros.size:
            node.tools.zero(plan.zeros, node.storages.map)

        rails: Counter[str] = Counter()
        total = 0
        for pieces, (transport, on_rails) in zip(plan.reads.values(), delivered, strict=True):
            total += (size := pieces.total_bytes)
            node.tally.add("bytes", transport, amount=size)
            node.tally.add("pieces", transport, amount=pieces.size)
            for rail, size in on_rails.items():
                rails[rail] += size
                node.tally.add("rail_bytes", rail, amount=size)
        used = [name for name, _ in delivered] or [c.transport for c in self._channels.values()]
        slowest = next((name for name in reversed(FASTEST_FIRST) if name in used), "none")
        return Receipt(slowest, total, sum(p.size for p in plan.reads.values()), dict(rails))

    def is_mapped(self) -> bool:
        """Whether a read is nothing but a copy on the GPU."""
        unverified = self._node.context.settings.verify == "off"
        return unverified and all(channel.mapping for channel in self._channels.values())

    def mapped(self) -> MappedPeer:
        """Only if `is_mapped`. Have `before_unmapping` close it."""
        mappings = {rank: c.mapping for rank, c in self._channels.items() if c.mapping}
        return MappedPeer(self._node, self._planner, mappings)

    def before_unmapping(self, action: Callable[[], None]) -> None:
        """It may be called often, and from any thread."""
        for channel in self._channels.values():
            channel.before_drop = action

    def status(self) -> list[dict[str, Any]]:
        return [channel.status() for channel in self._channels.values()]

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()
