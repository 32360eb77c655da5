"""A link of RDMA rails: their lanes, and the probe that each must pass first."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...core.errors import BadMessage, ChecksumMismatch, KVRailError
from ...core.faults import PathMtuTooSmall, RailUnreachable, VerbsFailure
from ...core.memory import STORAGE_BITS, AddressMap, CopyList, Pieces
from ...core.settings import Settings
from ...rdma.covering import Covering, may_be_covered
from ...rdma.rail import Rail, Staging
from ...rdma.rails import Rails
from .. import _native
from ..queue import BUFFER_BYTES, CompletionQueue, Ending, Fault, Kind, Share
from ..scratch import PATTERN_BYTES, Proof, Scratch, pattern_to
from .base import Link, Read

# What a rail has in flight: time for a thread to wake and post more, and an urgent read's wait.
_WINDOW_SECONDS, _MIN_WINDOW_BYTES = 0.001, 1 << 20
# Of connect_timeout_seconds. A NIC would go on for longer, and leave no time for other pairs.
_PROBE_SHARE = 0.4
_SURVEY_SECONDS = 10.0

Regions = Callable[[Rail], tuple[Pieces, Pieces | None]]
"""The peer's and ours, as a rail's NICs know them. Ours are None if its NIC cannot reach them."""


@dataclass(frozen=True)
class Reading:
    """What a link and its probes need of their transport."""

    queue: CompletionQueue
    settings: Settings
    staging: Staging
    cache_regions: Regions
    scratch_regions: Regions
    flush: Callable[[], None]
    """Makes what NICs have written visible to kernels."""
    may_cover: Callable[[], bool]
    """Whether the staging buffers are there for tiny pieces."""

    def lanes(
        self, rail: Rail, regions: Regions
    ) -> list[Callable[[_native.Link, Ending, int], None]]:
        """For each queue pair, the call that makes it a link's lane of some number."""
        settings, rate = self.settings, (rail.rate_gbps or 100) * 1e9 / 8
        window = max(int(rate * _WINDOW_SECONDS), _MIN_WINDOW_BYTES) // len(rail.queue_pairs)
        # The NIC's own verdict says more, so it comes first.
        stall = max(settings.connect_timeout_seconds, 1.5 * settings.rdma_retry_seconds)
        stall = min(stall, settings.read_timeout_seconds)
        gathered = self.staging == "both"
        reach = None if gathered else regions(rail)

        def add(index: int, link: _native.Link, ending: Ending, number: int) -> None:
            common = ending, number, rail.queue_pairs[index].for_native_code(), window, stall
            if reach:
                link.add_verbs(*common, *reach)
            elif mailbox := rail.handles[index].mailbox:
                link.add_asking(*common, mailbox)
            else:
                raise BadMessage("the peer was asked to gather, and has no mailbox")

        return [partial(add, index) for index in range(len(rail.queue_pairs))]


class RdmaLink(Link):
    name, needs_session = "rdma", True

    def __init__(
        self, reading: Reading, rails: Rails, source: AddressMap, destination: AddressMap
    ) -> None:
        """Owns `rails`."""
        super().__init__(reading.queue, source, destination, rails.target.address)
        self._reading, self._rails = reading, rails
        try:
            if not self._use(rails.working()):
                self._mend_later()
            self._survey_later()
        except BaseException:
            self.close()
            raise

    def mend(self) -> None:
        super().mend()
        self._survey_later()

    def rails(self) -> list[dict[str, Any]]:
        return [rail.snapshot() for rail in self._rails.all]

    def close(self) -> None:
        super().close()
        self._rails.close()

    def _survey_later(self) -> None:
        if self._rails.expects_more:
            self.mend_at = min(self.mend_at, time.monotonic() + _SURVEY_SECONDS)

    def _rewrite(self, read: Read) -> tuple[list[tuple[CopyList, CopyList | None]], int]:
        if read.rail:
            return [(read.copies, None)], [rail.name for rail in self._rails.all].index(read.rail)
        worth_it = self._reading.staging != "both" and may_be_covered(read.copies)
        covering = Covering(read.copies) if worth_it else None
        if not (covering and covering.covers_any and self._reading.may_cover()):
            return super()._rewrite(read)
        return [*covering.rounds(BUFFER_BYTES), (CopyList.of(covering.rest), None)], -1

    def _add_lanes(self) -> bool:
        return self._use(self._rails.mend())

    def _use(self, joined: list[Rail]) -> bool:
        for rail in joined:
            lanes = self._reading.lanes(rail, self._reading.cache_regions)
            number = self._rails.all.index(rail)
            ending = _after_all(len(lanes), self._lane(number, rail))
            for add in lanes:
                add(self._native, ending, number)
        return len(self._lanes) == len(self._rails.all)

    def _lose(self, owned: Rail, fault: Fault) -> None:
        self._rails.lose(owned, _fault_of(owned, fault) or super()._explain(fault))

    def _explain(self, fault: Fault) -> KVRailError:
        of_a_rail = fault.kind in (Kind.BAD_COMPLETION, Kind.SYSTEM_ERROR)
        return self._rails.first_fault() if of_a_rail else super()._explain(fault)

    def _landed(self, shares: list[Share]) -> dict[str, tuple[int, int, float]]:
        self._reading.flush()
        for number, size, *_ in shares:
            self._rails.all[number].bytes += size
        return {self._rails.all[share[0]].name: share[1:] for share in shares}


def probe(reading: Reading, scratch: Scratch, proof: Proof | None, rail: Rail) -> Iterator[None]:
    """Reads the peer's pattern over each queue pair, and compares it. Yields while it waits.

    A peer of release 0.1 has no `proof`, so only its completions count.
    """
    # A peer that gathers has its scratch memory after its storages.
    index = len(rail.loan.keys) - 1 if rail.loan and reading.staging == "both" else 0
    source = AddressMap([*[(0, 0)] * index, (0, PATTERN_BYTES)], "the peer's scratch memory")
    lanes = reading.lanes(rail, reading.scratch_regions)
    # One byte goes first, which tells a dead path from one that drops full packets.
    sizes = [1, PATTERN_BYTES]
    while lanes:
        with scratch.landing() as offset, closing(reading.queue.link(source, scratch.map)) as link:
            if offset is None:
                yield
                continue
            lanes.pop()(link, lambda *_: None, 0)
            for size in sizes:
                copies = pattern_to(offset, index << STORAGE_BITS, size)
                yield from _read(reading.settings, rail, link, copies, size > 1 and 1 in sizes)
            sizes = [PATTERN_BYTES]
            reading.flush()
            if proof and not proof.is_at(reading.queue, scratch.storage.base + offset):
                raise _missed(rail)


def _read(
    settings: Settings, rail: Rail, link: _native.Link, copies: CopyList, small_passed: bool
) -> Iterator[None]:
    ended: list[Fault | None] = []
    seconds = _PROBE_SHARE * settings.connect_timeout_seconds
    until = time.monotonic() + seconds
    link.submit(lambda fault, _: ended.append(fault), [(copies, None)], 0, math.inf, -1, False)
    while not ended and time.monotonic() < until:
        yield
    if not ended and small_passed:
        what = "a small read passed, and a larger did not; suspected: full packets are dropped"
        raise PathMtuTooSmall(what, **rail.context())
    if not ended:
        raise RailUnreachable(f"a probe had no answer in {seconds:g} s", **rail.context())
    if fault := ended[0]:
        error = _fault_of(rail, fault, small_read_passed=small_passed)
        raise error or VerbsFailure(f"a probe failed: {fault.text.decode()}", **rail.context())


def _missed(rail: Rail) -> ChecksumMismatch:
    suspect = rail.port.placement.suspect(transferring=True)
    return ChecksumMismatch(
        "a probe completed, and the bytes that it read are not the peer's"
        + (f"; suspected: {suspect[1]}" if suspect else ""),
        remedy=suspect[0].remedy
        if suspect
        else "One of the two NICs misses its GPU. Run `kvrail preflight` on both nodes.",
        **rail.context(),
    )


def _after_all(count: int, ending: Ending) -> Ending:
    """A rail's lanes end together. Its queue pairs may go only after the last."""
    faults: list[Fault] = []

    def end(fault: Fault | None, shares: list[Share]) -> None:
        assert fault
        faults.append(fault)
        if len(faults) == count:
            # The others were only taken along.
            ending(min(faults, key=lambda each: each.kind == Kind.HUNG_UP), shares)

    return end


def _fault_of(rail: Rail, fault: Fault, *, small_read_passed: bool = False) -> KVRailError | None:
    if fault.kind == Kind.BAD_COMPLETION:
        return rail.explain(fault.number, fault.detail, small_read_passed=small_read_passed)
    if fault.kind == Kind.SYSTEM_ERROR:
        what = f"{fault.text.decode()} failed: {os.strerror(fault.number)}"
        return VerbsFailure(what, nic=rail.port.name)
    return None
