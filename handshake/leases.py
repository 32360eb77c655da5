"""The prefill side's leases: which blocks are pinned, for whom and until when.

A pure state machine: it does no I/O, takes the time as an argument, and is not thread-safe.

A lease begins unclaimed, with `lease_seconds` to live. Each decode engine that learns of it is a
*holder*, and keeps it alive by renewing it or by being granted a read. It ends when no holder is
left or alive, or at its maximum age. A grant never outlasts its lease, except that a holder's own
release ends that holder's grants.
"""

import heapq
import math
from dataclasses import dataclass, field

from ..core.errors import LeaseGone
from ..core.geometry import BlockList
from .messages import Grant

# A holder's clock may run this much slower than the prefill engine's. Quartz is within 0.01%,
# and NTP slews by 0.05% at most.
CLOCK_TOLERANCE = 0.01


def grant_deadline(grant: Grant, asked_at: float) -> float:
    """Until when, on the asker's own clock, the granted blocks are sure to be unchanged."""
    return asked_at + grant.seconds * (1 - CLOCK_TOLERANCE)


@dataclass
class Lease:
    id: bytes
    request_id: str
    blocks: list[BlockList]
    tokens: int
    opened: float
    released: bool = False
    """Whether any holder gave it back. A lease that ends without that has expired."""
    holders: dict[bytes, float] = field(default_factory=dict)
    """Until when each holder keeps it."""


class LeaseTable:
    def __init__(self, lease_seconds: float, max_seconds: float) -> None:
        self._lease_seconds, self._max_seconds = lease_seconds, max_seconds
        self.leases: dict[bytes, Lease] = {}
        # For each lease, at least one time that is not after its end.
        self._checks: list[tuple[float, bytes]] = []

    def open(self, lease: Lease) -> None:
        self.leases[lease.id] = lease
        heapq.heappush(self._checks, (self.end_of(lease), lease.id))

    def live(self, lease_id: bytes, now: float) -> Lease | None:
        lease = self.leases.get(lease_id)
        return lease if lease and now < self.end_of(lease) else None

    def renew(self, lease_id: bytes, holder: bytes, now: float) -> None:
        if lease := self.live(lease_id, now):
            self._hold(lease, holder, now + self._lease_seconds)

    def grant(self, lease_id: bytes, holder: bytes, seconds: float, now: float) -> Grant:
        if not (lease := self.live(lease_id, now)):
            raise LeaseGone("the prefill engine no longer holds the blocks: the lease has ended")
        seconds = min(seconds, lease.opened + self._max_seconds - now)
        self._hold(lease, holder, now + seconds)
        return Grant(lease.blocks, lease.tokens, seconds)

    def release(self, lease_id: bytes, holder: bytes) -> None:
        if lease := self.leases.get(lease_id):
            lease.holders.pop(holder, None)
            lease.released = True
            heapq.heappush(self._checks, (self.end_of(lease), lease_id))

    def collect(self, now: float) -> list[Lease]:
        """Remove the leases that have ended. Their blocks may then be reused."""
        ended = []
        while self._checks and self._checks[0][0] <= now:
            _, lease_id = heapq.heappop(self._checks)
            if lease := self.live(lease_id, now):
                heapq.heappush(self._checks, (self.end_of(lease), lease_id))
            elif lease_id in self.leases:
                ended.append(self.leases.pop(lease_id))
        return ended

    def end_of(self, lease: Lease) -> float:
        unclaimed = -math.inf if lease.released else lease.opened + self._lease_seconds
        return min(max([unclaimed, *lease.holders.values()]), lease.opened + self._max_seconds)

    @staticmethod
    def _hold(lease: Lease, holder: bytes, until: float) -> None:
        lease.holders[holder] = max(until, lease.holders.get(holder, until))
