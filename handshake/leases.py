"""The prefill side's leases: which blocks are pinned, for whom and until when.

A pure state machine: it does no I/O, takes the time as an argument, and is not thread-safe.

A lease is *announced* when its request arrives. While the prefill runs, the blocks are the
request's, and grants are provisional: vLLM may preempt the request and reuse its blocks at any
moment. Each run has an *epoch*, and a reader keeps what it read only if the final grant has the
same one.

When the prefill finishes, the lease is *sealed* and pins the blocks, with `lease_seconds` to live.
Each decode engine that learns of it is a *holder*, and keeps it alive by renewing it or by being
granted a read. It ends when no holder is left or alive, or at its maximum age. A final grant never
outlasts its lease, except that a holder's own release ends that holder's grants.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal

from ..core.errors import LeaseGone
from ..core.geometry import BlockList
from .board import Board, Pinned
from .messages import Grant, Standing

# A holder's clock may run this much slower than the prefill engine's. Quartz is within 0.01%,
# and NTP slews by 0.05% at most.
CLOCK_TOLERANCE = 0.01

_NOTES_KEPT = 16_384

_Note = Literal["declined", "ended", "unwanted"]


def grant_deadline(grant: Grant, asked_at: float) -> float:
    """Until when, on the asker's own clock, a final grant's blocks are sure to be unchanged."""
    return asked_at + grant.seconds * (1 - CLOCK_TOLERANCE)


@dataclass
class Lease:
    id: bytes
    request_id: str
    tokens: int
    """How many the finished prefill will have computed."""
    epoch: int
    started: bool = False
    ready: int = 0
    blocks: list[BlockList] = field(default_factory=list)
    sealed_at: float = math.inf
    released: bool = False
    """Whether any holder gave it back. A lease that ends without that has expired."""
    holders: dict[bytes, float] = field(default_factory=dict)
    """Until when each holder keeps it."""

    @property
    def sealed(self) -> bool:
        return self.sealed_at < math.inf


class LeaseTable:
    def __init__(self, lease_seconds: float, max_seconds: float) -> None:
        self._lease_seconds, self._max_seconds = lease_seconds, max_seconds
        self.leases: dict[bytes, Lease] = {}
        self.board: Board | None = None
        self._epochs = itertools.count(1)
        # For each sealed lease, at least one time that is not after its end.
        self._checks: list[tuple[float, bytes]] = []
        # What became of ids that have no lease, and until when that is worth telling.
        self._notes: OrderedDict[bytes, tuple[_Note, float]] = OrderedDict()

    # For the engine that owns the blocks.

    def announce(self, lease_id: bytes, request_id: str, tokens: int, now: float) -> bool:
        """False if another request, a sibling, already has this lease."""
        if lease_id in self.leases:
            return False
        unwanted = self._note_on(lease_id, now) == "unwanted"
        self._notes.pop(lease_id, None)
        epoch = next(self._epochs)
        self.leases[lease_id] = Lease(lease_id, request_id, tokens, epoch, released=unwanted)
        return True

    def decline(self, lease_id: bytes, now: float) -> None:
        """Let waiting readers know that this request has nothing to hand over."""
        self._note(lease_id, "declined", now)

    def advance(self, lease_id: bytes, blocks: list[BlockList], ready: int) -> None:
        """The running prefill's first `ready` tokens are in `blocks`, and the GPU has them."""
        lease = self.leases[lease_id]
        if not all(map(_extends, blocks, lease.blocks)):
            self.restart(lease_id)
        lease.started, lease.blocks, lease.ready = True, blocks, ready

    def restart(self, lease_id: bytes) -> None:
        """The prefill lost its blocks, so what was read of them is worthless."""
        lease = self.leases[lease_id]
        lease.epoch, lease.blocks, lease.ready = next(self._epochs), [], 0

    def seal(self, lease_id: bytes, blocks: list[BlockList], now: float) -> bool:
        """The prefill has finished. False, and nothing is pinned, if its readers have all left."""
        lease = self.leases[lease_id]
        self.advance(lease_id, blocks, lease.tokens)
        lease.sealed_at = now
        if self.end_of(lease) <= now:
            self.cancel(lease_id, now)
            return False
        heapq.heappush(self._checks, (self.end_of(lease), lease_id))
        if self.board:
            self.board.post(lease_id, Pinned(blocks, lease.tokens))
        return True

    def cancel(self, lease_id: bytes, now: float) -> Lease:
        """Only `collect` may do this to a lease that pins blocks."""
        if self.board:
            self.board.take_down(lease_id)
        if self._note_on(lease_id, now) != "declined":
            self._note(lease_id, "ended", now)
        return self.leases.pop(lease_id)

    def collect(self, now: float) -> list[Lease]:
        """Remove the sealed leases that have ended. Their blocks may then be reused."""
        ended = []
        while self._checks and self._checks[0][0] <= now:
            _, lease_id = heapq.heappop(self._checks)
            lease = self.leases.get(lease_id)
            if not (lease and lease.sealed):
                continue
            if now < self.end_of(lease):
                heapq.heappush(self._checks, (self.end_of(lease), lease_id))
            else:
                ended.append(self.cancel(lease_id, now))
        return ended

    # For its readers.

    def standing(self, lease_id: bytes, now: float) -> Standing:
        if lease := self.live(lease_id, now):
            return Standing(lease_id, "started" if lease.started else "queued", lease.tokens)
        note = self._note_on(lease_id, now) or ("ended" if lease_id in self.leases else None)
        if note == "declined":
            return Standing(lease_id, "started", 0)
        return Standing(lease_id, "ended" if note == "ended" else "unknown")

    def renew(self, lease_id: bytes, holder: bytes, now: float) -> None:
        if lease := self.live(lease_id, now):
            self._hold(lease, holder, now + self._lease_seconds)

    def grant(self, lease_id: bytes, holder: bytes, seconds: float, now: float) -> Grant:
        if not (lease := self.live(lease_id, now)):
            raise LeaseGone("the prefill engine no longer holds the blocks: the lease has ended")
        seconds = min(seconds, lease.sealed_at + self._max_seconds - now)
        self._hold(lease, holder, now + seconds)
        return Grant(lease.blocks, lease.ready, seconds, lease.epoch, lease.sealed)

    def release(self, lease_id: bytes, holder: bytes, now: float) -> None:
        if lease := self.leases.get(lease_id):
            lease.holders.pop(holder, None)
            lease.released = True
            if lease.sealed:
                heapq.heappush(self._checks, (self.end_of(lease), lease_id))
        elif not self._note_on(lease_id, now):
            self._note(lease_id, "unwanted", now)

    def live(self, lease_id: bytes, now: float) -> Lease | None:
        lease = self.leases.get(lease_id)
        return lease if lease and now < self.end_of(lease) else None

    def end_of(self, lease: Lease) -> float:
        if not lease.sealed:
            return math.inf
        unclaimed = -math.inf if lease.released else lease.sealed_at + self._lease_seconds
        return min(max([unclaimed, *lease.holders.values()]), lease.sealed_at + self._max_seconds)

    @staticmethod
    def _hold(lease: Lease, holder: bytes, until: float) -> None:
        lease.holders[holder] = max(until, lease.holders.get(holder, until))

    def _note(self, lease_id: bytes, note: _Note, now: float) -> None:
        self._notes[lease_id] = note, now + self._lease_seconds
        self._notes.move_to_end(lease_id)
        if len(self._notes) > _NOTES_KEPT:
            self._notes.popitem(last=False)

    def _note_on(self, lease_id: bytes, now: float) -> _Note | None:
        note, until = self._notes.get(lease_id, (None, now))
        return note if now < until else None


def _extends(new: BlockList, old: BlockList) -> bool:
    return not old.ids or (new.first == old.first and new.ids[: len(old.ids)] == old.ids)
