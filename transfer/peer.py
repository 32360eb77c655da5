"""A remote engine, of one rank or many, as one agent reads from it."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from mmap import mmap
from typing import TYPE_CHECKING, Any, TypeVar

from ..core.address import Address
from ..core.errors import (
    BadMessage,
    IncompatiblePeer,
    KVRailError,
    PeerRestarted,
    WrongState,
    as_kvrail_error,
)
from ..core.log import logger, printable
from ..core.settings import FASTEST_FIRST
from ..handshake.client import ControlClient, HungUp
from ..handshake.messages import AskRanks, Endpoint, Ranks, SharedPlace
from ..handshake.shared_memory import open_shared
from .copier import as_zero_fill
from .load import Completed, LoadSpec, PutOff, Receipt, Submit
from .planner import Planner
from .rank import Rank
from .transports.base import Completion, Link, LocalLink, Read
from .verify import verify

if TYPE_CHECKING:
    from .agent import Agent

_T = TypeVar("_T")
_R = TypeVar("_R")

_DRAIN_POLL_SECONDS = 0.005
# Its leases ended before that, and its scheduler will say why.
_OTHER_MEMORY = "the peer has given up its cache since the prefill, as for a sleep"


class Peer:
    """`prepare`, `verify` and `close` wait. They take turns, and have the ranks' clients."""

    def __init__(self, agent: "Agent", issuer: Endpoint, *, leases: bool) -> None:
        """Without `leases`, the issuer is the one rank itself."""
        self._agent, self.issuer, self._leases = agent, issuer, leases
        self._clients: list[ControlClient] = []
        self._aborted = False
        self.client = self._dial(issuer.address)
        """For grants. It is `prepare`'s until the peer is first ready."""
        self.ranks: dict[int, Rank] = {}
        self.connected = self.is_mapped = False
        """If mapped, a read is a copy on the GPU, which the peer can neither delay nor refuse."""
        self._board_place: SharedPlace | None = None
        self._board: mmap | None = None

    @property
    def ready(self) -> bool:
        return self.connected and all(rank.ready for rank in self.ranks.values())

    @property
    def board(self) -> mmap | None:
        """The peer's lease board, while a read needs nothing else of the peer."""
        return (
            self._board if self._agent.context.settings.verify == "off" and self.is_mapped else None
        )

    def is_due(self, now: float) -> bool:
        """Whether `prepare` has anything to do."""
        return not self.connected or any(rank.is_due(now) for rank in self.ranks.values())

    def prepare(self) -> None:
        """Connects, or mends and replaces links. Raises if the peer is then of no use."""
        if not self.connected:
            self._meet()
        _side_by_side(Rank.prepare, self.ranks.values())
        self.is_mapped = all(rank.link.name == "cuda_ipc" for rank in self.ranks.values())
        if self._board_place and self.is_mapped:
            self._open_board(self._board_place)
        self.connected = True

    def close_old_links(self) -> None:
        for rank in self.ranks.values():
            while len(rank.links) > 1:
                self._close_when_idle(rank, rank.links[0])
                del rank.links[0]

    def read(self, spec: LoadSpec, step: Submit, done: Callable[["PeerRead"], None]) -> "PeerRead":
        """Never waits. If it raises, nothing was begun."""
        final, polled = step.grant.final, self.is_mapped
        plan = self._planner.plan(
            step.grant.blocks,
            spec.blocks,
            step.tokens,
            closing=step.closing,
            by_layer=step.by_layer,
            zero_rest=spec.zero_rest and final,
        )
        reads = {
            self.ranks[rank]: Read(copies, step.deadline, final, spec.rail, polled)
            for rank, copies in plan.reads.items()
        }
        zeros = (
            Read(as_zero_fill(plan.zeros), step.deadline, polled=polled)
            if plan.zeros.size
            else None
        )
        read = PeerRead(self._agent, reads or dict.fromkeys(self.ranks.values()), zeros, done)
        read.part_filled = plan.part_filled
        return read

    def status(self) -> list[dict[str, Any]]:
        if not self.connected:
            return []
        about = {"engine": str(self.issuer.address), "express": bool(self.board)}
        return [about | rank.status() for rank in self.ranks.values()]

    def abort(self) -> None:
        """From any thread: makes its reads, and whatever waits for the peer, end soon."""
        self._aborted = True
        for client in list(self._clients):
            client.interrupt(WrongState("the engine is shutting down"))
        for rank in list(self.ranks.values()):
            for link in list(rank.links):
                link.abort()

    def close(self) -> None:
        """Lets its reads finish first. Its board goes with the last load that has a notice."""
        for rank in self.ranks.values():
            for link in rank.links:
                self._close_when_idle(rank, link)
        for client in self._clients:
            client.close()

    def _dial(self, address: Address) -> ControlClient:
        context = self._agent.context
        client = ControlClient(address, context.secret, context.settings.connect_timeout_seconds)
        self._clients.append(client)
        if self._aborted:
            raise WrongState("the engine is shutting down")
        return client

    def _meet(self) -> None:
        places = [self.issuer]
        # A rank of the first release does not know the question.
        with nullcontext() if self._leases else suppress(BadMessage):
            answer = self.client.ask(AskRanks(), Ranks)
            if answer.incarnation != self.issuer.incarnation:
                if self._leases and self.issuer.is_same_process(answer.incarnation):
                    raise PutOff(_OTHER_MEMORY)
                what = "after the prefill" if self._leases else "or registered other memory"
                raise PeerRestarted(f"the peer restarted {what}", peer=self.issuer.address)
            places, self._board_place = answer.ranks, answer.board
        agent = self._agent
        try:
            ranks = _side_by_side(
                lambda at: Rank(agent, self._dial(at.address), at.incarnation), places
            )
        except (PeerRestarted, WrongState) as error:
            if self._leases and not self._aborted:
                raise PutOff(_OTHER_MEMORY) from error
            raise
        try:
            ignored = agent.context.settings.ignore_differences
            self._planner = Planner([rank.geometry for rank in ranks], agent.geometry, ignored)
        except IncompatiblePeer as error:
            error.context["peer"] = str(places[0].address)
            raise
        self.ranks = {number: ranks[number] for number in self._planner.ranks}
        for rank in set(ranks) - set(self.ranks.values()):
            rank.client.close()

    def _open_board(self, place: SharedPlace) -> None:
        self._board_place = None
        try:
            self._board = open_shared(place)
        except KVRailError as error:
            text = f"kvrail asks {self.issuer.address} for each grant, and not its lease board"
            logger.warning("%s", printable(f"{text}: {error.message}"))

    def _close_when_idle(self, rank: Rank, link: Link) -> None:
        while link.reads and not self._aborted:
            # A NIC would go on trying for seconds, and then blame the fabric.
            if link.needs_session and isinstance(rank.client.fault(), HungUp | PeerRestarted):
                link.abort()
            time.sleep(_DRAIN_POLL_SECONDS)
        link.close()


class PeerRead:
    """One read on the link to each rank, and one that writes zeros, as one."""

    def __init__(
        self,
        agent: "Agent",
        reads: dict[Rank, Read | None],
        zeros: Read | None,
        done: Callable[["PeerRead"], None],
    ) -> None:
        """`done` is called by way of the queue, unless `outstanding` is empty from the start."""
        self._agent, self._done = agent, done
        self._reads = {rank: read for rank, read in reads.items() if read}
        self._transport = max((rank.link.name for rank in reads), key=FASTEST_FIRST.index)
        self._bytes = self._pieces = 0
        self._rails: dict[str, int] = {}
        self.part_filled: Sequence[int] = ()
        self.outstanding: dict[Link, int] = {}
        self.error: KVRailError | None = None
        try:
            for rank, read in self._reads.items():
                self._submit(rank.link, read, rank)
            if zeros:
                self._submit(agent.zeros(), zeros, None)
        except Exception as error:
            # Earlier ranks' reads may be in flight.
            self._fail(as_kvrail_error(error))

    @property
    def completed(self) -> Completed:
        receipt = Receipt(self._transport, self._bytes, self._pieces, self._rails)
        return Completed(receipt, self.error)

    def cancel(self, *, abort: bool = False) -> None:
        """Never waits. With `abort`, the links' other reads are made again on new ones."""
        for link, read in self.outstanding.items():
            link.cancel(read)
            if abort and not isinstance(link, LocalLink):
                threading.Thread(target=link.abort, name="kvrail-abort", daemon=True).start()

    def verify(self) -> None:
        """Waits for the ranks."""
        for rank, read in self._reads.items():
            verify(self._agent, rank.client, read.copies.pieces())

    def _submit(self, link: Link, read: Read, rank: Rank | None) -> None:
        self.outstanding[link] = link.submit(read, partial(self._end, link, read, rank))

    def _fail(self, error: KVRailError) -> None:
        self.error = self.error or error
        self.cancel()

    def _end(self, link: Link, read: Read, rank: Rank | None, completion: Completion) -> None:
        del self.outstanding[link]
        if rank:
            rank.note(link, completion.error)
        if completion.error:
            if rank and not self.error:
                self._transport = link.name
            self._fail(completion.error)
        elif rank:
            self._count(link, read, completion)
        if not self.outstanding:
            self._done(self)

    def _count(self, link: Link, read: Read, completion: Completion) -> None:
        counters, size, pieces = self._agent.counters, read.copies.total_bytes, read.copies.size
        self._bytes += size
        self._pieces += pieces
        counters.add("bytes", link.name, amount=size)
        counters.add("pieces", link.name, amount=pieces)
        for rail, (size, pieces, seconds) in completion.rails.items():
            self._rails[rail] = self._rails.get(rail, 0) + size
            counters.add("rail_bytes", rail, amount=size)
            counters.add("rail_pieces", rail, amount=pieces)
            counters.add("rail_busy_seconds", rail, amount=seconds)


def _side_by_side(function: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
    """Returns, or raises, only when all calls have ended."""
    items = list(items)
    with ThreadPoolExecutor(len(items) or 1, "kvrail-connect") as pool:
        return list(pool.map(function, items))
