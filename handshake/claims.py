"""The decode side's hold on leases: who still needs each, and what to tell its issuer.

A pure state machine: it does no I/O, takes the time as an argument, and is not thread-safe.
"""

import math
import secrets
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ..core.address import Address
from .messages import Message, Release, Renew
from .ticket import Ticket

# Three renewals in a row may be lost or late before a lease lapses.
_RENEWALS_PER_LEASE = 4
_RELEASES_REMEMBERED = 16_384

_Hold = tuple[bytes, bytes]


@dataclass
class Claim:
    ticket: Ticket
    holder: bytes
    """New for each claim, so that a delayed release cannot end a later claim's grant."""
    requests: set[str] = field(default_factory=set)
    renew_at: float = -math.inf


class ClaimTable:
    def __init__(self, new_holder: Callable[[], bytes] = lambda: secrets.token_bytes(8)) -> None:
        self._new_holder = new_holder
        self.claims: dict[bytes, Claim] = {}
        self._released: OrderedDict[bytes, None] = OrderedDict()
        self._to_release: list[Claim] = []

    def join(self, ticket: Ticket, request_id: str) -> Claim | None:
        """Keep the lease for this request too. None if this engine has already given it back."""
        if ticket.lease in self._released:
            return None
        if ticket.lease not in self.claims:
            self.claims[ticket.lease] = Claim(ticket, self._new_holder())
        claim = self.claims[ticket.lease]
        claim.requests.add(request_id)
        return claim

    def leave(self, claim: Claim, request_id: str) -> None:
        """The request will never read again. The last to leave gives the lease back."""
        claim.requests.remove(request_id)
        if not claim.requests:
            self._to_release.append(self.claims.pop(claim.ticket.lease))
            self._released[claim.ticket.lease] = None
            if len(self._released) > _RELEASES_REMEMBERED:
                self._released.popitem(last=False)

    def due(self, now: float) -> list[tuple[Address, Message]]:
        """The messages to send now. Losing one costs time or a request, never correctness."""
        renewing = [claim for claim in self.claims.values() if claim.renew_at <= now]
        for claim in renewing:
            claim.renew_at = now + claim.ticket.lease_seconds / _RENEWALS_PER_LEASE
        releasing, self._to_release = self._to_release, []
        return _by_issuer(renewing, Renew) + _by_issuer(releasing, Release)

    def next_due(self) -> float:
        if self._to_release:
            return -math.inf
        return min((claim.renew_at for claim in self.claims.values()), default=math.inf)


def _by_issuer(
    claims: list[Claim], kind: Callable[[list[_Hold]], Message]
) -> list[tuple[Address, Message]]:
    holds: dict[Address, list[_Hold]] = defaultdict(list)
    for claim in claims:
        holds[claim.ticket.issuer.address].append((claim.ticket.lease, claim.holder))
    return [(address, kind(pairs)) for address, pairs in holds.items()]
