"""The thread that carries out one rank's loads from one prefill engine."""

import logging
import threading
import time
from collections.abc import Callable
from mmap import mmap
from typing import Any

from ..core.errors import (
    ChecksumMismatch,
    KVRailError,
    PeerRestarted,
    PeerUnreachable,
    TransferBroken,
    WrongState,
    as_kvrail_error,
)
from ..core.log import logger, printable
from ..handshake.client import Bell, ControlClient, HungUp
from ..handshake.messages import AskGrant, AskRanks, Endpoint, Grant, Ranks, SharedPlace
from ..handshake.shared_memory import open_shared
from .cache import Cache
from .express import Express
from .loads import Job
from .peer import Peer

# How soon a lost nudge is made up for.
_CHECK_SECONDS = 1.0
# Grants are asked for together, but a later load should not wait behind too many.
_MAX_BATCH = 64


class Source:
    """Each peer has its own, so a dead one delays no other. It ends with the connection."""

    def __init__(
        self, cache: Cache, issuer: Endpoint, finish: Callable[[Job, KVRailError | None], None]
    ) -> None:
        self._cache, self._issuer, self._finish = cache, issuer, finish
        self._lock = threading.Lock()
        self._bell = Bell()
        self._arrived: list[Job] = []
        self._ready: list[Job] = []
        self._parked: list[Job] = []
        self._client: ControlClient | None = None
        self._peer: Peer | None = None
        self._board_place: SharedPlace | None = None
        self._board: mmap | None = None
        self.express: Express | None = None
        self._closing = False
        self.ended = False
        self._thread = threading.Thread(target=self._run, name="kvrail-load", daemon=True)

    def submit(self, job: Job) -> bool:
        """False if the thread has ended, and another `Source` is needed."""
        with self._lock:
            if self.ended:
                return False
            if self._thread.ident is None:
                self._thread.start()
            self._arrived.append(job)
            self._bell.ring()
            return True

    def wake(self) -> None:
        with self._lock:
            if not self.ended:
                self._bell.ring()

    def status(self) -> list[dict[str, Any]]:
        peer, express = self._peer, self.express
        about = {
            "engine": str(self._issuer.address),
            "express": bool(express and not express.closed),
        }
        return [{**about, **rank} for rank in peer.status()] if peer else []

    def close(self) -> None:
        self._closing = True
        self.wake()
        if self._thread.ident is not None:
            self._thread.join()

    def _run(self) -> None:
        while self._gather():
            was_connected = self._peer is not None
            try:
                self._work()
            except Exception as error:
                self._disconnect()
                if was_connected and isinstance(error, HungUp):
                    # A connection that died while idle shows it only when it is used.
                    self._note_retry("connects again", error)
                else:
                    # All that waits would fail the same way, one timeout after another.
                    self._fail_all(as_kvrail_error(error))
        self._disconnect()
        self._fail_all(WrongState("the engine is shutting down"))
        self._bell.close()

    def _gather(self) -> bool:
        """Take in new jobs. False, for good, when there is neither work nor a peer."""
        with self._lock:
            self._ready += self._arrived
            self._arrived = []
            self.ended = self._closing or not (self._ready or self._parked or self._client)
            return not self.ended

    def _work(self) -> None:
        if self._client and (self._client.fault() or (self._peer and self._peer.fault())):
            self._disconnect()
        nudged = self._client.take_news() if self._client else True
        if nudged or any(job.cancelled for job in self._parked):
            self._unpark()
        if self._ready:
            self._serve(self._ready[:_MAX_BATCH])
            self._open_express()
        elif self._client and self._peer:
            # The ranks too: the express must close as soon as one dies or changes its memory.
            clients = [self._client, *self._peer.clients]
            if not self._bell.wait(clients, _CHECK_SECONDS):
                self._unpark()

    def _serve(self, batch: list[Job]) -> None:
        client, peer = self._connect()
        asked_at = time.monotonic()
        questions: dict[Job, AskGrant] = {}
        for job in batch:
            try:
                questions[job] = job.reading.question(asked_at)
            except KVRailError as error:
                self._end(job, error)
        grants = client.ask_all(list(questions.values()), Grant)
        for job, grant in zip(questions, grants, strict=True):
            if job.cancelled or isinstance(grant, KVRailError):
                self._end(job, grant if isinstance(grant, KVRailError) else None)
                continue
            try:
                self._follow(job, grant, asked_at, peer)
            except PeerUnreachable:
                raise
            except Exception as error:
                self._recover(job, grant, as_kvrail_error(error))
                if peer.fault():
                    return

    def _recover(self, job: Job, grant: Grant, error: KVRailError) -> None:
        """End the job, unless the next grant may well put it right."""
        if isinstance(error, ChecksumMismatch) and not grant.final:
            # A running prefill may write the rest of a page, or lose the block to preemption.
            job.reading.wait_for_final_grant()
        elif isinstance(error, TransferBroken) and not job.retried:
            job.retried = True
        else:
            self._end(job, error)
            return
        self._note_retry(f"reads again for request {job.reading.load.request_id}", error)

    def _note_retry(self, what: str, error: KVRailError) -> None:
        node = self._cache.node
        node.tally.add("retries", error.code)
        node.throttle.log(logging.WARNING, "retry", f"kvrail {what}: {error.summary}")

    def _follow(self, job: Job, grant: Grant, asked_at: float, peer: Peer) -> None:
        reading, load = job.reading, job.reading.load
        if step := reading.step(grant, asked_at, time.monotonic()):
            receipt = peer.read(
                grant.blocks,
                load.blocks,
                step.tokens,
                step.deadline,
                closing=step.closing,
                zero_rest=load.zero_rest and grant.final,
            )
            job.transport = receipt.transport
            job.bytes += receipt.bytes
            job.pieces += receipt.pieces
            if not grant.final:
                self._cache.node.tally.add("overlapped_bytes", amount=receipt.bytes)
            if reading.done(step, time.monotonic()):
                self._end(job, None)
                return
        self._ready.remove(job)
        self._parked.append(job)

    def _connect(self) -> tuple[ControlClient, Peer]:
        if not (self._client and self._peer):
            context, address = self._cache.node.context, self._issuer.address
            timeout = context.settings.connect_timeout_seconds
            self._client = ControlClient(address, context.secret, timeout)
            ranks = self._client.ask(AskRanks(), Ranks)
            if ranks.incarnation != self._issuer.incarnation:
                raise PeerRestarted("the prefill engine restarted after the prefill", peer=address)
            places = [(rank.address, rank.incarnation) for rank in ranks.ranks]
            self._peer = Peer(self._cache.node, self._cache.geometry, places)
            self._board_place = ranks.board
        return self._client, self._peer

    def _open_express(self) -> None:
        """Tried after each batch, as the peer's memory may be mapped only now, or once again."""
        peer, place = self._peer, self._board_place
        if not (peer and place and peer.is_mapped()) or (self.express and not self.express.closed):
            return
        try:
            self._board = self._board or open_shared(place)
            self.express = Express(
                self._board, peer.mapped(), self._cache.node.tally, self._take_back
            )
        except KVRailError as error:
            self._board_place = None
            text = f"kvrail asks {self._issuer.address} for each grant, and not its lease board"
            logger.warning("%s", printable(f"{text}: {error.message}"))
            return
        peer.before_unmapping(self.express.close)

    def _take_back(self, job: Job, error: KVRailError | None) -> None:
        """From the express, which is closed before this thread ends its last jobs."""
        if error:
            self._note_retry(f"reads again for request {job.reading.load.request_id}", error)
        with self._lock:
            self._arrived.append(job)
            self._bell.ring()

    def _disconnect(self) -> None:
        client, peer, self._client, self._peer = self._client, self._peer, None, None
        if client:
            client.close()
        if peer:
            peer.close()
        board, self._board = self._board, None
        if board:
            board.close()

    def _unpark(self) -> None:
        self._ready += self._parked
        self._parked = []

    def _end(self, job: Job, error: KVRailError | None) -> None:
        self._ready.remove(job)
        if error and "reported by" not in error.context:
            error.context.setdefault("peer", str(self._issuer.address))
        self._finish(job, error)

    def _fail_all(self, error: KVRailError) -> None:
        self._unpark()
        with self._lock:
            self._ready += self._arrived
            self._arrived = []
        for job in list(self._ready):
            self._end(job, error)
