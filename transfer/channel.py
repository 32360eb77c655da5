"""Reads from one process of a peer, over the fastest transport that works."""

import logging
import math
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..core.address import Address
from ..core.errors import (
    FabricError,
    KVRailError,
    PeerRestarted,
    TransferBroken,
    TransferTimeout,
    TransportUnavailable,
)
from ..core.log import logger, printable
from ..core.memory import AddressMap, Lattice, MemoryDesc
from ..core.settings import TransportName
from ..handshake.client import ControlClient
from ..handshake.messages import AskMemory, AskTransport, Memory, TransportAnswer
from .node import Node, no_common_transport
from .transports.base import Link, Remote
from .verify import verify

# A transport that failed is tried again after this long, then twice as long, up to the maximum.
_FIRST_REST_SECONDS = 10.0
_MAX_REST_SECONDS = 600.0


class _Benched(NamedTuple):
    error: KVRailError
    until: float
    rest: float


class Channel:
    """For one thread at a time. Once `fault()` says so it is over: close it and make another."""

    def __init__(self, node: Node, address: Address, incarnation: bytes | None = None) -> None:
        self._node, self.address = node, address
        settings = node.context.settings
        self.client = ControlClient(address, node.context.secret, settings.connect_timeout_seconds)
        self._link: Link | None = None
        self._benched: dict[TransportName, _Benched] = {}
        self._announced: TransportName | None = None
        self.transport: TransportName | None = None
        self.losers: dict[TransportName, KVRailError] = {}
        self.before_drop: Callable[[], None] = lambda: None
        try:
            self._memory = self.client.ask(AskMemory(), Memory)
            self.incarnation = self._memory.incarnation
            if incarnation not in (None, self.incarnation):
                raise PeerRestarted("the peer restarted, or registered other memory", peer=address)
            self._descs = [MemoryDesc.unpack(desc) for desc in self._memory.descs]
            self.geometry = self._memory.geometry
            self.geometry.check_within(AddressMap.of(self._descs, "the peer"), f"peer {address}")
        except BaseException:
            self.close()
            raise

    @property
    def mapping(self) -> AddressMap | None:
        return self._link.mapping if self._link else None

    def fault(self) -> KVRailError | None:
        return self.client.fault()

    def link(self) -> Link:
        """The link to use now, which is a faster one again once its rest is over."""
        now = time.monotonic()
        if self._link and not any(self._rested(name, now) for name in self.losers):
            return self._link
        losers: dict[TransportName, KVRailError] = {}
        for name in self._node.wanted:
            if name == self.transport:
                break
            try:
                link = self._connect(name, now)
            except KVRailError as error:
                losers[name] = error
                continue
            self._drop_link()
            self._link, self.transport = link, name
            break
        self.losers = losers
        if not self._link:
            raise self.fault() or no_common_transport(losers, self.address)
        self._announce()
        return self._link

    def read(self, lattice: Lattice, deadline: float) -> tuple[TransportName, Mapping[str, int]]:
        """The transport that delivered, and the bytes on each of its rails."""
        while True:
            link, name = self.link(), self.transport
            assert name
            try:
                rails = link.read_lattice(lattice, deadline)
            except BaseException as error:
                self._drop_link()
                if not self._worth_another_transport(name, error, deadline):
                    raise
            else:
                self._benched.pop(name, None)
                for rail, (pieces, seconds) in link.take_effort().items():
                    self._node.tally.add("rail_pieces", rail, amount=pieces)
                    self._node.tally.add("rail_busy_seconds", rail, amount=seconds)
                if self._node.context.settings.verify != "off":
                    verify(self._node, self.client, lattice.pieces())
                return name, rails

    def status(self) -> dict[str, Any]:
        link = self._link
        return {
            "address": str(self.address),
            "transport": self.transport,
            "rails": link.rails() if link else [],
            "passed_over": {name: error.summary for name, error in self.losers.items()},
        }

    def close(self) -> None:
        self._drop_link()
        self.client.close()

    def _connect(self, name: TransportName, now: float) -> Link:
        if error := self._node.unusable.get(name):
            raise error.with_traceback(None)
        if name not in self._memory.cards:
            why = self._memory.withheld.get(name, "its transport setting names another")
            raise TransportUnavailable(f"the peer does not offer {name}: {why}", peer=self.address)
        if (benched := self._benched.get(name)) and now < benched.until:
            raise benched.error.with_traceback(None)

        def call(question: bytes) -> bytes:
            return self.client.ask(AskTransport(name, question), TransportAnswer).answer

        remote = Remote(self.address, self._memory.cards[name], self._descs, call)
        try:
            return self._node.transports[name].connect(remote)
        except KVRailError as error:
            self._bench(name, error)
            raise

    def _worth_another_transport(
        self, name: TransportName, error: BaseException, deadline: float
    ) -> bool:
        of_the_path = isinstance(error, FabricError | TransferBroken | TransferTimeout)
        if not (isinstance(error, KVRailError) and of_the_path) or self.fault():
            return False
        return self._bench(name, error) and time.monotonic() < deadline

    def _bench(self, name: TransportName, error: KVRailError) -> bool:
        """Rest a transport, unless nothing slower could stand in."""
        if name == self._node.wanted[-1]:
            return False
        before = self._benched.get(name)
        rest = min(2 * before.rest, _MAX_REST_SECONDS) if before else _FIRST_REST_SECONDS
        # Another host or a missing GPU will not change while the peer lives.
        lasting = isinstance(error, TransportUnavailable)
        self._benched[name] = _Benched(
            error, time.monotonic() + (math.inf if lasting else rest), rest
        )
        return True

    def _rested(self, name: TransportName, now: float) -> bool:
        return name in self._benched and now >= self._benched[name].until

    def _announce(self) -> None:
        if self.transport == self._announced:
            return
        self._announced = self.transport
        # A transport that both sides have, and that should have worked.
        failed = any(self._rested(name, sys.float_info.max) for name in self.losers)
        reasons = "".join(
            f". Not {name}: {error if failed else error.summary}"
            for name, error in self.losers.items()
        )
        text = printable(f"kvrail reads from {self.address} over {self.transport}{reasons}")
        logger.log(logging.WARNING if failed else logging.INFO, "%s", text)
        for name, error in self.losers.items():
            self._node.tally.add("fallbacks", name, error.code)

    def _drop_link(self) -> None:
        link, self._link, self.transport = self._link, None, None
        if link:
            self.before_drop()
            link.close()
