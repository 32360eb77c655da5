"""The decode side's hold on leases: who still needs each, and what to tell its issuer.

A pure state machine: it does no I/O, takes the time as an argument, and is not thread-safe.
"""

import math
import secrets
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..core.address import Address
from ..core.errors import KVRailError, LeaseGone, PrefillMissing
from .messages import Endpoint, Message, Release, Renew, Standings, Watch
from .ticket import Ticket

# Three renewals in a row may be lost or late before a lease lapses.
_RENEWALS_PER_LEASE = 4
# The issuer tells of changes by itself; this is for a lost message or a new connection.
_WATCH_SECONDS = 1.0
_RELEASES_REMEMBERED = 16_384

_Hold = tuple[bytes, bytes]
_Key = tuple[Address, bytes, bytes]


@dataclass
class Claim:
    ticket: Ticket
    holder: bytes
    """New for each claim, so that a delayed release cannot end a later claim's grant."""
    waiting: bool = False
    """The prefill has not started, so the ticket's incarnation and tokens are not known yet."""
    error: KVRailError | None = None
    """Why the wait was given up."""
    requests: set[str] = field(default_factory=set)
    renew_at: float = -math.inf
    waiting_since: float | None = None
    last_seen: float | None = None


class ClaimTable:
    def __init__(
        self,
        max_wait_seconds: float,
        new_holder: Callable[[], bytes] = lambda: secrets.token_bytes(8),
    ) -> None:
        self._max_wait, self._new_holder = max_wait_seconds, new_holder
        self.claims: dict[_Key, Claim] = {}
        self._released: OrderedDict[_Key, None] = OrderedDict()
        self._to_release: list[Claim] = []

    def join(self, ticket: Ticket, request_id: str, *, waiting: bool = False) -> Claim | None:
        """Keep the lease for this request too. None if this engine has already given it back."""
        key = _key(ticket)
        if key in self._released:
            return None
        if key not in self.claims:
            self.claims[key] = Claim(ticket, self._new_holder(), waiting)
        claim = self.claims[key]
        claim.requests.add(request_id)
        return claim

    def leave(self, claim: Claim, request_id: str) -> None:
        """The request will never read again. The last to leave gives the lease back."""
        claim.requests.remove(request_id)
        if not claim.requests:
            key = _key(claim.ticket)
            self._to_release.append(self.claims.pop(key))
            self._released[key] = None
            if len(self._released) > _RELEASES_REMEMBERED:
                self._released.popitem(last=False)

    def hear(self, issuer: Address, news: Standings, now: float) -> None:
        standings = {standing.lease: standing for standing in news.leases}
        for claim in self._waiting_for(issuer):
            if not (standing := standings.get(claim.ticket.lease)):
                continue
            if standing.stage == "queued":
                claim.last_seen = now
            elif standing.stage == "started":
                endpoint = Endpoint(issuer, news.incarnation)
                claim.ticket = replace(claim.ticket, issuer=endpoint, tokens=standing.tokens)
                claim.waiting = False
            # Before the prefill was seen, that may be the end of an earlier one with the same id.
            elif standing.stage == "ended" and claim.last_seen is not None:
                _give_up(claim, LeaseGone("the prefill was aborted, or its lease has ended"))

    def ask_again(self, issuer: Address) -> None:
        for claim in self._waiting_for(issuer):
            claim.renew_at = -math.inf

    def due(self, now: float) -> list[tuple[Address, Message]]:
        """The messages to send now. Losing one costs time or a request, never correctness."""
        renewing = [claim for claim in self.claims.values() if claim.renew_at <= now]
        for claim in renewing:
            interval = claim.ticket.lease_seconds / _RENEWALS_PER_LEASE
            claim.renew_at = now + (min(interval, _WATCH_SECONDS) if claim.waiting else interval)
            if claim.waiting:
                self._check_patience(claim, now)
        releasing, self._to_release = self._to_release, []
        return [
            *_by_issuer([claim for claim in renewing if claim.waiting], Watch),
            *_by_issuer([claim for claim in renewing if not claim.waiting], Renew),
            *_by_issuer(releasing, Release),
        ]

    def next_due(self) -> float:
        if self._to_release:
            return -math.inf
        return min((claim.renew_at for claim in self.claims.values()), default=math.inf)

    def _waiting_for(self, issuer: Address) -> list[Claim]:
        return [c for c in self.claims.values() if c.waiting and c.ticket.issuer.address == issuer]

    def _check_patience(self, claim: Claim, now: float) -> None:
        if claim.waiting_since is None:
            claim.waiting_since = now
        seen = claim.waiting_since if claim.last_seen is None else claim.last_seen
        if now - seen >= claim.ticket.lease_seconds:
            what = f"had no word of this request for {claim.ticket.lease_seconds:g} s"
            _give_up(claim, PrefillMissing(f"the prefill engine {what}"))
        elif now - claim.waiting_since >= self._max_wait:
            what = f"did not start this request in {self._max_wait:g} s"
            _give_up(claim, PrefillMissing(f"the prefill engine {what}"))


def _key(ticket: Ticket) -> _Key:
    return ticket.issuer.address, ticket.lease, ticket.serial


def _give_up(claim: Claim, error: KVRailError) -> None:
    error.context["peer"] = str(claim.ticket.issuer.address)
    # In this order, as the scheduler reads both without a lock.
    claim.error = error
    claim.waiting = False


def _by_issuer(
    claims: list[Claim], kind: Callable[[list[_Hold]], Message]
) -> list[tuple[Address, Message]]:
    holds: dict[Address, list[_Hold]] = defaultdict(list)
    for claim in claims:
        holds[claim.ticket.issuer.address].append((claim.ticket.lease, claim.holder))
    return [(address, kind(pairs)) for address, pairs in holds.items()]
