"""The scheduler's decode side: checks a request's ticket, and holds its lease until it is read."""

import logging
import math
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..core.counters import Counters
from ..core.errors import (
    ForeignTicket,
    IncompatiblePeer,
    KVRailError,
    LeaseGone,
    MalformedTicket,
    MediaMissing,
    as_kvrail_error,
)
from ..core.log import Throttle, logger
from ..handshake.claims import Claim
from ..handshake.keeper import ClaimKeeper
from ..handshake.messages import Borrow, Endpoint
from ..handshake.origin import Origin
from ..handshake.secret import Secret
from ..handshake.ticket import Ticket, sealer_of
from ..transfer.load import LoadSpec
from ..transfer.loader import report_failure
from . import media, nixl, requests
from .copies import Copies
from .identity import Identity, require_same
from .profile import Profile
from .requests import TICKET_KEY, Family
from .step import Report

if TYPE_CHECKING:
    from vllm.v1.request import Request

    from .engine import Engine

_MAX_HEADER_CHARACTERS = 8192
_BEAM = re.compile(r"(.*)-[0-9a-f]+-beam-0(?:-[0-9a-f]{8})?", re.DOTALL)
_BEAM_SEARCHES_REMEMBERED = 4096

WHY_LOCAL = {
    "other_prompt": "its prefill leg had another prompt, adapter, cache salt or media. Both legs "
    "need the same body, and both engines the same tokenizer and chat template",
    "lease_returned": "its ticket has been used, or given back",
    "lease_expired": "the prefill engine freed its blocks, as this engine was frozen, cut off or "
    "too slow to take them, or that one was pausing",
    "wrong_role": "this engine is a kv_producer",
    "prompt_logprobs": "prompt logprobs, also those of echo, need the whole prompt computed",
    "beam_search": "vLLM passes no kv_transfer_params on to a beam search",
    "nothing_handed_over": "the prefill engine had nothing to hand over",
    "prefill_unreachable": "its prefill engine does not answer. If that is running and can be "
    "reached, its port has changed: restart the router, which has cached the old one",
    "prefill_stopping": "its prefill engine is shutting down, and this one could not take the KV "
    "within that one's --shutdown-timeout",
    "stalled": "its lease was ended, as the prefill engine was paused or out of blocks and this "
    "one could not take the KV",
    "weights_changed": "weights were updated while it was under way",
    "cache_reset": "the cache was reset after its KV was loaded",
}
# Why a prefill leg that was told of a prefix did not get it.
WHY_MISSED = ("not_cached", "no_answer", "load_failed", "incompatible_peer", "weights_changed")
# A prefill waits no longer for so many tokens.
_BORROWED_TOKENS_PER_SECOND = 8192
_STALE_ROUTER = (
    "If the secret was changed, restart the router: it has cached an endpoint that was sealed "
    "with the old one. Otherwise give both engines the same KVRAIL_SECRET."
)
_LATER_PROMPT = "the reply to a batch has room for the ticket of its first prompt only"


@dataclass(eq=False)
class Leg:
    """A decode leg, from its arrival to its end, or a prefill leg that `borrows`."""

    request: "Request"
    since: float
    """When its present wait began."""
    claim: Claim | None = None
    borrows: bool = False
    """Its load only saves work, so whatever goes wrong, it just does without."""
    cached: int = 0
    count: int = 0
    """How many tokens it is loading."""
    in_step: bool = False
    """Its load is to be made in the step that first runs it."""
    media_end: int = 0
    """It lacks its media, so it can run only if this many tokens are cached or loaded."""
    why_unloaded: str | None = None
    failed: bool = False
    stale: str | None = None
    """Why what it is loading must not be used."""


class DecodeSide:
    def __init__(
        self,
        profile: Profile,
        secret: Secret,
        claims: ClaimKeeper,
        engine: "Engine",
        identity: Identity,
        counters: Counters,
        clock: Callable[[], float],
    ) -> None:
        self._profile, self._secret, self._claims = profile, secret, claims
        self._engine, self._identity = engine, identity
        self._counters, self._clock = counters, clock
        self.legs: dict[str, Leg] = {}
        self.loading: dict[str, Leg] = {}
        self.in_step: dict[str, Leg] = {}
        """Of those, the ones that run already."""
        self.copies = Copies(profile.workers)
        self.has_news = False
        """A request that waited for its load can now be scheduled."""
        self._loaded: dict[str, Leg] = {}
        self._peers: list[Endpoint] = []
        self._loads: list[LoadSpec] = []
        self._unstarted: list[Leg] = []
        self._beam_steps: OrderedDict[str, int] = OrderedDict()
        self._trusted_version: str | None = None
        self._throttle = Throttle()
        self.last_arrival = -math.inf
        self.on_silence: Callable[[Endpoint], None] = lambda _: None
        """Is told of an engine that kept a borrower waiting."""

    def admit(self, request: "Request") -> None:
        self.last_arrival = self._clock()
        leg = self.legs[request.request_id] = Leg(request, self.last_arrival)
        try:
            if media.has_bare_placeholders(request, self._profile.media_tokens):
                leg.media_end = request.num_prompt_tokens
            self._claim(leg, request.kv_transfer_params or {})
        except Exception as error:
            if not request.abort_immediately:
                self._refuse(leg, as_kvrail_error(error))

    def turn_away(self, request: "Request") -> None:
        """Give back the lease of a request that the scheduler will never hear of."""
        if requests.flag(request, "do_remote_prefill") and request.request_id not in self.legs:
            request.abort_immediately = True
            self.admit(request)
            self.drop(request.request_id)

    def borrow(self, request: "Request", ticket: Ticket, wish: Borrow) -> None:
        with self._claims.changing() as table:
            claim = table.borrow(ticket, request.request_id, wish, now := self._clock())
        self.legs[request.request_id] = Leg(request, now, claim, borrows=True)
        self._peers.append(ticket.issuer)

    def admit_plain(self, request: "Request") -> None:
        """A beam search loses its params, and comes as a new request for each beam and token."""
        if not (self._profile.consumes and (beam := _BEAM.fullmatch(request.request_id))):
            return
        steps = self._beam_steps[beam[1]] = self._beam_steps.pop(beam[1], 0) + 1
        if len(self._beam_steps) > _BEAM_SEARCHES_REMEMBERED:
            self._beam_steps.popitem(last=False)
        # On an engine that prefills too, one that ends after a token was a prefill leg.
        if steps == 1 + self._profile.produces:
            self._count_local(beam[1], "beam_search")

    def may_load(self, request_id: str) -> bool:
        return bool((leg := self.legs.get(request_id)) and leg.claim)

    def loads_in_step(self, request_id: str) -> bool:
        """Of a request for which `match` has just found tokens."""
        return self.legs[request_id].in_step

    def is_idle(self) -> bool:
        # Data-parallel ranks may step together, so none is ever idle by itself.
        return self._profile.steps_alone and len(self._engine.running) <= self.copies.in_this_step

    def match(self, request: "Request", cached: int) -> int | None:
        """How many tokens beyond `cached` will be loaded. None if the request cannot start."""
        if not (leg := self.legs.get(request.request_id)):
            return 0
        if request.request_id in self.loading:
            return None
        leg.cached = cached
        # No blocks are taken until the prefill runs, so other requests can have them.
        if leg.failed or (leg.claim and leg.claim.waiting):
            return None
        count = 0
        try:
            count = self._loadable(leg, leg.claim) if leg.claim else 0
        except KVRailError as error:
            self._refuse(leg, error)
        if count is None:
            return None
        if cached + count < leg.media_end and not leg.failed:
            why = leg.why_unloaded or (
                "this engine preempted it, and has reused its blocks"
                if request.num_preemptions
                else "the prompt ends in a medium, and this engine computes the last token"
            )
            self._refuse(leg, MediaMissing(f"it came without its media, and {why}"))
        self._choose(leg, in_step=bool(count) and self._fits_in_step(leg, count))
        return None if leg.failed else count

    def allocated(self, request_id: str, block_ids: Sequence[Sequence[int]], count: int) -> None:
        """vLLM has made room for a load of `count` tokens. With none, the request runs as it is."""
        if not (leg := self.legs.get(request_id)):
            return
        if not (count and (claim := leg.claim)):
            if self._loaded.pop(request_id, None) and leg.borrows:
                self._counters.add("reused_tokens", amount=leg.count)
            self._leave(leg)
            return
        with self._claims.changing(urgent=False) as table:
            started = table.start_load(claim, request_id)
        if not (started or leg.in_step):
            self._unstarted.append(leg)
            return
        profile, ticket = self._profile, claim.ticket
        self.loading[request_id] = leg
        leg.count, leg.since, leg.stale = count, self._clock(), None
        if leg.in_step:
            self.in_step[request_id] = leg
            self.copies.add(ticket.issuer, count)
        if not started:
            return
        tokens = range(leg.cached, leg.cached + count)
        blocks = [
            requests.live_blocks(ids, group, tokens)
            for ids, group in zip(block_ids, profile.groups, strict=True)
        ]
        self._loads.append(
            LoadSpec(
                request_id=request_id,
                issuer=ticket.issuer,
                lease=ticket.lease,
                holder=claim.holder,
                blocks=blocks,
                tokens=tokens,
                exact=profile.exact,
                zero_rest=profile.zeroes_blocks,
                in_step=leg.in_step,
                borrowed_for=max(count / _BORROWED_TOKENS_PER_SECOND, 1) if leg.borrows else None,
                stamp=ticket.origin.weights.stamp if ticket.origin else b"",
            )
        )

    def take_work(self) -> tuple[list[LoadSpec], list[Endpoint]]:
        """The loads, each of which every worker must report once, and the peers of later ones."""
        while self._unstarted:
            self._engine.requeue(self._unstarted.pop().request)
        self.copies.end_step()
        work, self._loads, self._peers = (self._loads, self._peers), [], []
        return work

    def stepped(self, request_id: str, report: Report) -> None:
        """Its step counts only if every worker says that it had made the copy."""
        del self.loading[request_id]
        leg, ended = self.in_step.pop(request_id), request_id not in self.legs
        if self._was_copy(leg, report) and not leg.stale:
            self._counters.add("in_step_loads")
            self._leave(leg)
            self._engine.cache(leg.request, but=report.part_filled)
        elif ended:
            self._leave(leg)
        else:
            leg.since = self._clock()
            self._put_off(leg)
            self._engine.undo_steps(leg.request)

    def reported(self, request_id: str, report: Report) -> bool:
        """Every worker has stopped reading. False if the request waits again, without blocks."""
        if not (leg := self.loading.pop(request_id, None)):
            return True
        ended, self.has_news = request_id not in self.legs, True
        # One that followed its prefill had to ask, which says nothing of the next.
        if leg.claim and leg.claim.sealed:
            self._was_copy(leg, report)
        if failed := report.failed:
            leg.why_unloaded = "its load failed"
        if leg.borrows and not ended and (failed or report.put_off or leg.stale):
            self._miss(leg, leg.stale or _why_missed(report))
        elif ended or failed or not (report.put_off or leg.stale):
            self._leave(leg)
            if not (ended or failed):
                self._loaded[request_id], leg.since = leg, self._clock()
                if report.part_filled and not leg.stale:
                    self._engine.cache(leg.request, but=report.part_filled)
                return True
        else:
            self._put_off(leg)
        if not ended:
            leg.since = self._clock()
            self._engine.requeue(leg.request)
        return ended

    def discard_loaded(self, reason: str) -> None:
        """No KV that is loaded or on its way may be used."""
        for leg in self.loading.values():
            leg.stale = reason
        while self._loaded:
            _, leg = self._loaded.popitem()
            self._engine.requeue(leg.request)
            self._prefill_here(leg, reason)

    def drop(self, request_id: str) -> None:
        """The request has ended. A load that is under way keeps its lease until it is reported."""
        if (leg := self.legs.pop(request_id, None)) and request_id not in self.loading:
            self._loaded.pop(request_id, None)
            self._leave(leg)

    def _claim(self, leg: Leg, params: dict[str, Any]) -> None:
        request, name = leg.request, None
        text, endpoint = params.get(TICKET_KEY), params.get("remote_engine_id")
        early = requests.is_early(params)
        family = Family.of(request.request_id, randomized=self._profile.randomized_ids)
        if nixl.is_theirs(params):
            if not family.position:
                raise nixl.refusal()
            self._prefill_here(leg, "other_prompt", _LATER_PROMPT)
            return
        try:
            ticket = Ticket.open(endpoint if early else text, self._secret)
        except ForeignTicket as error:
            error.remedy = _STALE_ROUTER if early else error.remedy
            raise
        digest = requests.digest(request)
        if early:
            header, secret = _header(params), sealer_of(endpoint, self._secret)
            name, lease = (requests.lease_id(secret, header, each) for each in (b"", digest))
            serial = requests.lease_id(self._secret, family.parent, b"")[:8]
            ticket = replace(ticket, lease=lease, digest=digest, serial=serial)
        if request.abort_immediately:
            # It was refused, perhaps before it had a prompt, and only gives its lease back.
            if early or ticket.tokens:
                self._join(leg, ticket, name)
            return
        if family.position and (early or ticket.digest != digest):
            self._prefill_here(leg, "other_prompt", _LATER_PROMPT)
            return
        if not early and ticket.digest == digest:
            leg.media_end = 0
        elif not (early or _borrows_media(leg, ticket.origin)):
            with self._claims.changing() as table:
                table.misdirect(ticket)
            self._prefill_here(leg, "other_prompt")
            return
        if (early or ticket.tokens) and not self._join(leg, ticket, name):
            self._prefill_here(leg, "lease_returned")
        elif request.skip_reading_external_kv:
            self._prefill_here(leg, "prompt_logprobs")
        elif not self._profile.consumes:
            # Only a consumer keeps its freed blocks from being reused while a step writes them.
            self._prefill_here(leg, "wrong_role")
        elif not leg.claim:
            self._prefill_here(leg, "nothing_handed_over")
        elif ticket.issuer not in self._peers:
            self._peers.append(ticket.issuer)

    def _join(self, leg: Leg, ticket: Ticket, name: bytes | None = None) -> bool:
        with self._claims.changing(urgent=bool(name)) as table:
            leg.claim = claim = table.join(ticket, leg.request.request_id, name)
            if claim and leg.media_end:
                claim.essential = True
        return bool(claim)

    def _loadable(self, leg: Leg, claim: Claim) -> int | None:
        ticket = claim.ticket
        if claim.name and claim.seen:
            # It was found by this leg's own digest, so the other leg had no more media.
            leg.media_end = 0
        elif claim.name and ticket.origin and _lacks_media(leg, ticket.origin):
            leg.media_end = leg.request.num_prompt_tokens
        if claim.error:
            raise claim.error
        if claim.reason:
            self._prefill_here(leg, claim.reason)
            return 0
        # The last token is computed here, for its logits.
        count = max(min(ticket.tokens, leg.request.num_prompt_tokens - 1) - leg.cached, 0)
        try:
            if count:
                self._require_same_weights(leg.request, ticket)
        except IncompatiblePeer:
            if claim.until_sealed or leg.borrows:
                raise
            # Both engines may have been updated since the peer spoke, which it will say if asked.
            with self._claims.changing() as table:
                table.put_off(claim, leg.request.request_id)
            return None
        return count

    def _fits_in_step(self, leg: Leg, count: int) -> bool:
        if not (self._profile.loads_in_step and leg.claim and leg.claim.sealed):
            return False
        fits = self.copies.fits(leg.claim.ticket.issuer, count, idle=self.is_idle())
        return fits and self._engine.has_slot and not leg.request.num_preemptions

    def _choose(self, leg: Leg, *, in_step: bool) -> None:
        if in_step != leg.in_step:
            leg.in_step = in_step
            # No other request may find its blocks before they are known to hold its KV.
            self._engine.keep_uncached(leg.request, in_step)

    def _put_off(self, leg: Leg) -> None:
        self._counters.add("put_off_loads")
        self._choose(leg, in_step=False)
        with self._claims.changing() as table:
            assert leg.claim
            table.put_off(leg.claim, leg.request.request_id)

    def _was_copy(self, leg: Leg, report: Report) -> bool:
        assert leg.claim
        return self.copies.note(leg.claim.ticket.issuer, leg.count, report.copy_seconds)

    def _require_same_weights(self, request: "Request", ticket: Ticket) -> None:
        ours = self._identity.of(request)
        try:
            by_version = require_same(ours, ticket.origin and ticket.origin.weights)
        except KVRailError as error:
            error.context["peer"] = str(ticket.issuer.address)
            raise
        if by_version and self._trusted_version != ours.version:
            self._trusted_version = ours.version
            logger.warning(
                "kvrail cannot compare its updated weights with those of %s, which are cut into "
                "other shards, and goes by vLLM's weight version %r",
                ticket.issuer.address,
                ours.version,
            )

    def _leave(self, leg: Leg) -> None:
        self._choose(leg, in_step=False)
        claim, leg.claim = leg.claim, None
        if claim:
            with self._claims.changing(urgent=False) as table:
                table.leave(claim, leg.request.request_id)

    def _miss(self, leg: Leg, reason: str, why: str | None = None) -> None:
        """The worker has logged why a load failed."""
        why = "it did not answer in time" if reason == "no_answer" else why
        if why and leg.claim:
            name, peer = leg.request.request_id, leg.claim.ticket.issuer.address
            text = f"kvrail prefills {name} without the KV of {peer}: {why}"
            self._throttle.log(logging.WARNING, f"borrow {reason}", text)
        slow = reason == "load_failed" and self._clock() - leg.since >= 1
        if leg.claim and (reason == "no_answer" or slow):
            self.on_silence(leg.claim.ticket.issuer)
        self._leave(leg)
        self._counters.add("reuse_misses", reason if reason in WHY_MISSED else "not_cached")

    def _prefill_here(self, leg: Leg, reason: str, why: str | None = None) -> None:
        if leg.borrows:
            self._miss(leg, reason)
            return
        self._leave(leg)
        leg.why_unloaded = why or WHY_LOCAL.get(reason, reason)
        # One token has no KV to move, and without its media a request fails instead.
        if leg.request.num_prompt_tokens > 1 and leg.media_end <= leg.cached:
            self._count_local(leg.request.request_id, reason, why)

    def _count_local(self, request_id: str, reason: str, why: str | None = None) -> None:
        self._counters.add("local_prefills", reason)
        text = f"kvrail prefills request {request_id} here: {why or WHY_LOCAL.get(reason, reason)}"
        self._throttle.log(logging.WARNING, reason, text)

    def _refuse(self, leg: Leg, error: KVRailError) -> None:
        if leg.borrows:
            self._miss(leg, error.code, str(error))
            return
        peer = str(leg.claim.ticket.issuer.address) if leg.claim else None
        self._leave(leg)
        leg.why_unloaded = f"its ticket is of no use ({error.code})"
        report_failure(leg.request.request_id, peer, error, self._counters, self._throttle)
        computes = self._profile.recomputes or leg.request.skip_reading_external_kv
        if isinstance(error, MediaMissing) or not computes:
            leg.failed = True
            self._engine.fail(leg.request)


def _why_missed(report: Report) -> str:
    if IncompatiblePeer.code in report.causes:
        return "incompatible_peer"
    # Blocks that their lender has reused are no fault.
    return "not_cached" if report.causes == {LeaseGone.code} else "load_failed"


def _lacks_media(leg: Leg, origin: Origin) -> bool:
    return bool(origin.media) and media.carried(leg.request) != "own"


def _borrows_media(leg: Leg, origin: Origin | None) -> bool:
    """For a leg whose digest is not its ticket's: whether only its media are left out."""
    request = leg.request
    if not (origin and _lacks_media(leg, origin)):
        return False
    leg.media_end = request.num_prompt_tokens
    doubtful = media.carried(request) == "embeddings"
    if doubtful or origin.text != requests.digest(request, media=False):
        return False
    # By its tokens alone, one image's blocks would be found for another.
    requests.salt(request, f"media {origin.media.hex()}")
    leg.media_end = origin.media_end
    return True


def _header(params: dict[str, Any]) -> str:
    header = params.get("remote_request_id")
    if not isinstance(header, str) or len(header) > _MAX_HEADER_CHARACTERS:
        raise MalformedTicket(
            f"remote_request_id must be a string of at most {_MAX_HEADER_CHARACTERS} characters"
        )
    return header
