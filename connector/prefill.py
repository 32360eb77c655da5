"""The scheduler's prefill side: leases a finished request's blocks, and writes its ticket."""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..core.address import Address
from ..core.geometry import BlockList
from ..core.log import Throttle
from ..core.settings import Settings
from ..core.tally import Tally
from ..handshake.issuer import Issuer
from ..handshake.messages import Endpoint
from ..handshake.secret import Secret
from ..handshake.ticket import Ticket
from . import requests
from .profile import Profile
from .requests import TICKET_KEY, Family

if TYPE_CHECKING:
    from vllm.v1.request import Request

BlockIds = Sequence[Sequence[int]]


@dataclass
class _HandOff:
    request: "Request"
    ticket: Ticket
    header: str
    owns_lease: bool
    preemptions: int = 0
    chunks: deque[tuple[int, list[BlockList]]] = field(default_factory=deque)
    """Scheduled, but perhaps not computed yet: the tokens after each, and the blocks."""


class PrefillSide:
    def __init__(
        self,
        settings: Settings,
        profile: Profile,
        secret: Secret,
        issuer: Issuer,
        address: Address,
        tally: Tally,
    ) -> None:
        self._settings, self._profile, self._secret = settings, profile, secret
        self._issuer, self._tally = issuer, tally
        self._blank = Ticket(
            issuer=Endpoint(address, issuer.incarnation),
            lease=bytes(8),
            lease_seconds=settings.lease_seconds,
            tokens=0,
            digest=b"",
        )
        self._sealed_endpoint = self._blank.seal(secret)
        self._hand_offs: dict[str, _HandOff] = {}
        self._running: dict[str, _HandOff] = {}
        self._pinned: dict[str, int] = {}
        self._throttle = Throttle()
        self.pinned_blocks = 0

    def admit(self, request: "Request") -> None:
        profile = self._profile
        family = Family.of(request.request_id, randomized=profile.randomized_ids)
        digest = requests.digest(request)
        # With overlap the decoder must find the lease by what it has: the header and the prompt.
        own_name = f"{self._issuer.incarnation.hex()} {family.parent}"
        name = family.header if self._settings.overlap else own_name
        lease = requests.lease_id(self._secret, name, digest)
        tokens = self._tokens_to_hand_over(request, family)
        # A later step could advance a state, or slide a window, that the ticket names.
        request.max_tokens = 1
        if 0 < tokens < request.num_prompt_tokens:
            requests.shorten(request, tokens, profile.hash_block_size, profile.hash_lookahead)
        with self._issuer.changing() as (table, now):
            owns_lease = tokens > 0 and table.announce(lease, request.request_id, tokens, now)
            if not tokens:
                table.decline(lease, now)
        serial = requests.lease_id(self._secret, own_name, b"")[:8]
        ticket = replace(self._blank, lease=lease, tokens=tokens, digest=digest, serial=serial)
        self._hand_offs[request.request_id] = _HandOff(request, ticket, family.header, owns_lease)

    def involves(self, scheduled: Mapping[str, int]) -> bool:
        return not self._hand_offs.keys().isdisjoint(scheduled)

    def step(self, scheduled: Mapping[str, int], blocks_of: Callable[[str], BlockIds]) -> None:
        """With overlap, offer what earlier steps have computed. Call before the step runs."""
        if not (self._settings.overlap and self._hand_offs):
            return
        for hand_off in self._running.values():
            self._offer_finished_chunks(hand_off)
        for request_id in self._hand_offs.keys() & scheduled.keys():
            hand_off = self._hand_offs[request_id]
            if not hand_off.owns_lease:
                continue
            if request_id not in self._running:
                self._running[request_id] = hand_off
                self._notice_preemption(hand_off)
                with self._issuer.changing() as (table, _):
                    table.advance(hand_off.ticket.lease, [], 0)
            lasting = [
                BlockList(list(ids) if group.keeps_all else [])
                for ids, group in zip(blocks_of(request_id), self._profile.groups, strict=True)
            ]
            after = hand_off.request.num_computed_tokens + scheduled[request_id]
            hand_off.chunks.append((after, lasting))

    def finish(
        self, request_id: str, block_ids: BlockIds, *, succeeded: bool
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether the blocks stay pinned, and the reply's `kv_transfer_params`."""
        if not (hand_off := self._hand_offs.pop(request_id, None)):
            return False, None
        self._running.pop(request_id, None)
        pinned = hand_off.owns_lease and self._seal(hand_off, block_ids, succeeded)
        if not succeeded:
            return False, None
        ticket = hand_off.ticket
        if not (pinned or self._is_held(ticket.lease)):
            ticket = replace(ticket, tokens=0)
        return pinned, self._params(ticket, hand_off.header)

    def take_frees(self) -> list[str]:
        """The requests whose leases have ended. Every worker must report each as sent."""
        if not self._pinned:
            return []
        ended = self._issuer.collect()
        for lease in ended:
            self.pinned_blocks -= self._pinned.pop(lease.request_id)
            if not lease.released:
                self._tally.add("expired_leases")
                why = "its decode engine went quiet" if lease.holders else "no engine claimed it"
                text = f"kvrail let the lease of request {lease.request_id} expire: {why}"
                self._throttle.log(logging.WARNING, "expired", text)
        return [lease.request_id for lease in ended]

    def _tokens_to_hand_over(self, request: "Request", family: Family) -> int:
        tokens = request.num_prompt_tokens - self._profile.held_back
        useless = (
            request.num_prompt_tokens == 1
            # The reply to a batch has room for the first prompt's ticket only.
            or family.position > 0
            # For prompt logprobs, the decoder computes the whole prompt itself.
            or request.skip_reading_external_kv
            or request.resumable
            or request.abort_immediately
        )
        return 0 if useless or not requests.can_shorten(request, tokens) else max(tokens, 0)

    def _offer_finished_chunks(self, hand_off: _HandOff) -> None:
        self._notice_preemption(hand_off)
        request, chunks = hand_off.request, hand_off.chunks
        # vLLM counts a step as in flight until its output, which waits for the GPU, is back.
        # A prefix hit alone proves nothing: another request may still be computing those blocks.
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        while chunks and chunks[0][0] <= computed:
            tokens, blocks = chunks.popleft()
            with self._issuer.changing() as (table, _):
                settled = max(tokens - self._profile.unsettled_tokens, 0)
                table.advance(hand_off.ticket.lease, blocks, settled)

    def _notice_preemption(self, hand_off: _HandOff) -> None:
        if hand_off.preemptions != hand_off.request.num_preemptions:
            hand_off.preemptions = hand_off.request.num_preemptions
            hand_off.chunks.clear()
            with self._issuer.changing() as (table, _):
                table.restart(hand_off.ticket.lease)

    def _seal(self, hand_off: _HandOff, block_ids: BlockIds, succeeded: bool) -> bool:
        request, ticket = hand_off.request, hand_off.ticket
        self._notice_preemption(hand_off)
        with self._issuer.changing() as (table, now):
            # A request that was preempted after its last step finishes without its blocks.
            computed = request.num_computed_tokens - request.num_in_flight_tokens
            if not succeeded or not computed == request.num_computed_tokens == ticket.tokens:
                table.cancel(ticket.lease, now)
                return False
            blocks = [
                requests.live_blocks(ids, group, range(ticket.tokens))
                for ids, group in zip(block_ids, self._profile.groups, strict=True)
            ]
            if not table.seal(ticket.lease, blocks, now):
                return False
        self._pinned[request.request_id] = count = sum(len(group.ids) for group in blocks)
        self.pinned_blocks += count
        return True

    def _is_held(self, lease: bytes) -> bool:
        """By a sibling, or an earlier request with the same id. If not, decoders prefill."""
        with self._issuer.changing() as (table, now):
            if table.live(lease, now):
                return True
            table.decline(lease, now)
            return False

    def _params(self, ticket: Ticket, header: str) -> dict[str, Any]:
        params = {"do_remote_prefill": True, TICKET_KEY: ticket.seal(self._secret)}
        if self._settings.overlap:
            # vllm-router then sends both legs at once, and passes on only these.
            params |= {
                "transfer_mode": "push",
                "remote_engine_id": self._sealed_endpoint,
                "remote_host": ticket.issuer.address.host,
                "remote_port": ticket.issuer.address.port,
                "tp_size": self._profile.tensor_parallel_size,
                "remote_request_id": header,
            }
        return params
