"""The scheduler's decode side: checks a request's ticket, and holds its lease until it is read."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..core.errors import KVRailError, MalformedTicket, as_kvrail_error
from ..core.log import Throttle
from ..core.tally import Tally
from ..handshake.claims import Claim, ClaimTable
from ..handshake.keeper import ClaimKeeper
from ..handshake.secret import Secret
from ..handshake.ticket import Ticket
from ..transfer.loader import report_failure
from ..transfer.loads import Load
from . import requests
from .profile import Profile
from .requests import TICKET_KEY, Family

if TYPE_CHECKING:
    from vllm.v1.request import Request

_MAX_HEADER_CHARACTERS = 8192

_WHY_LOCAL = {
    "other_prompt": "its ticket is for another prompt, as for all but the first of a batch",
    "lease_returned": "this engine has already used its ticket",
    "wrong_role": "this engine is a kv_producer",
}


@dataclass
class _Arrival:
    """With no claim, the request was refused, and waits to be failed."""

    claim: Claim | None
    cached: int = 0


class DecodeSide:
    def __init__(
        self, profile: Profile, secret: Secret, claims: ClaimKeeper | ClaimTable, tally: Tally
    ) -> None:
        self._profile, self._secret, self._claims, self._tally = profile, secret, claims, tally
        self._waiting: dict[str, _Arrival] = {}
        self._loading: dict[str, Claim] = {}
        self._loads: list[Load] = []
        self._refusals: list[str] = []
        self._throttle = Throttle()

    def admit(self, request: "Request") -> None:
        request_id = request.request_id
        try:
            claim = self._claim(request, request.kv_transfer_params or {})
        except Exception as error:
            if not request.abort_immediately:
                self._refuse(request_id, as_kvrail_error(error))
            return
        if claim:
            self._waiting[request_id] = _Arrival(claim)

    def may_load(self, request_id: str) -> bool:
        return request_id in self._waiting

    def match(self, request: "Request", cached: int) -> int | None:
        """How many tokens beyond `cached` will be loaded. None if it is too early to say."""
        if not (arrival := self._waiting.get(request.request_id)):
            return 0
        arrival.cached = cached
        if not (claim := arrival.claim):
            # Only a worker can fail a request, so it gets a load that every worker refuses.
            return request.num_prompt_tokens - cached
        # The last token is computed here, for its logits.
        most = request.num_prompt_tokens - 1
        if claim.waiting:
            # No blocks are taken until the prefill runs, so other requests can have them.
            return None if cached < most and not request.skip_reading_external_kv else 0
        if claim.error:
            self.drop(request.request_id)
            self._refuse(request.request_id, claim.error)
            return self.match(request, cached)
        return max(min(claim.ticket.tokens, most) - cached, 0)

    def allocated(self, request_id: str, block_ids: Sequence[Sequence[int]], count: int) -> None:
        """vLLM has made room for a load of `count` tokens. With none, the request runs as it is."""
        if not count:
            self.drop(request_id)
            return
        arrival = self._waiting.pop(request_id)
        if not (claim := arrival.claim):
            self._refusals.append(request_id)
            return
        profile, ticket = self._profile, claim.ticket
        tokens = range(arrival.cached, arrival.cached + count)
        blocks = [
            requests.live_blocks(ids, group, tokens)
            for ids, group in zip(block_ids, profile.groups, strict=True)
        ]
        self._loading[request_id] = claim
        self._loads.append(
            Load(
                request_id=request_id,
                issuer=ticket.issuer,
                lease=ticket.lease,
                holder=claim.holder,
                blocks=blocks,
                tokens=tokens,
                exact=profile.exact,
                zero_rest=profile.zeroes_blocks,
            )
        )

    def take_work(self) -> tuple[list[Load], list[str]]:
        """The loads to start, and the requests to fail. Every worker must report each once."""
        work = self._loads, self._refusals
        self._loads, self._refusals = [], []
        return work

    def reported(self, request_ids: Iterable[str]) -> None:
        """Every worker has stopped reading for these."""
        for request_id in request_ids:
            if claim := self._loading.pop(request_id, None):
                self._claims.leave(claim, request_id)

    def drop(self, request_id: str) -> None:
        """The request will start no load. One that is under way keeps its lease until reported."""
        if (arrival := self._waiting.pop(request_id, None)) and arrival.claim:
            self._claims.leave(arrival.claim, request_id)

    def _claim(self, request: "Request", params: dict[str, Any]) -> Claim | None:
        request_id, text = request.request_id, params.get(TICKET_KEY)
        endpoint = params.get("remote_engine_id")
        early = text is None and isinstance(endpoint, str) and endpoint.startswith("kvr")
        ticket = Ticket.open(endpoint if early else text, self._secret)
        if request.abort_immediately:
            # A stand-in for a rejected request: it has the params, but not the prompt.
            useful = not early and ticket.tokens > 0
            return self._claims.join(ticket, request_id) if useful else None
        digest = requests.digest(request)
        if early:
            family = Family.of(request_id, randomized=self._profile.randomized_ids)
            if family.position:
                return self._prefill_here(request_id, "other_prompt")
            lease = requests.lease_id(self._secret, _header(params), digest)
            serial = requests.lease_id(self._secret, family.parent, b"")[:8]
            ticket = replace(ticket, lease=lease, digest=digest, serial=serial)
        elif ticket.digest != digest:
            return self._prefill_here(request_id, "other_prompt")
        elif not ticket.tokens:
            return None
        if not (claim := self._claims.join(ticket, request_id, waiting=early)):
            return self._prefill_here(request_id, "lease_returned")
        if not self._profile.consumes:
            # Only a consumer keeps its freed blocks from being reused while a step writes them.
            self._claims.leave(claim, request_id)
            return self._prefill_here(request_id, "wrong_role")
        return claim

    def _prefill_here(self, request_id: str, reason: str) -> None:
        self._tally.add("local_prefills", reason)
        text = f"kvrail prefills request {request_id} here: {_WHY_LOCAL[reason]}"
        self._throttle.log(logging.WARNING, reason, text)

    def _refuse(self, request_id: str, error: KVRailError) -> None:
        report_failure(request_id, error, self._tally, self._throttle)
        if not self._profile.recomputes:
            self._waiting[request_id] = _Arrival(None)


def _header(params: dict[str, Any]) -> str:
    header = params.get("remote_request_id")
    if not isinstance(header, str) or len(header) > _MAX_HEADER_CHARACTERS:
        raise MalformedTicket(
            f"remote_request_id must be a string of at most {_MAX_HEADER_CHARACTERS} characters"
        )
    return header
