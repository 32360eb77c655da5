"""One local port joined to one of a peer's: how it comes up, carries batches and fails."""

import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

from ..core.address import Address
from ..core.errors import KVRailError
from ..core.settings import Settings
from .causes import explain_completion
from .local_port import LocalPort
from .pairing import Endpoint
from .posters import open_initiator
from .queue_pair import Failure, QueuePair
from .responder import Join, Joined
from .work import Batch, Work

_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 1.0, 16.0


@dataclass(frozen=True)
class Target:
    """The peer, as each of its rails needs it."""

    address: Address
    settings: Settings
    ask: Callable[[Join], Joined]
    probes: tuple[Work, Work]
    """Reads between the two sides' scratch memory: of a few bytes, and of full packets."""


class Rail:
    """No method waits for the fabric. When one raises a `KVRailError`, the owner calls `fail`."""

    def __init__(self, port: LocalPort, remote: Endpoint, target: Target) -> None:
        self.port, self.remote, self._target = port, remote, target
        self.name = f"{port.name}>{remote.name}"
        self.rate_gbps = min(port.endpoint.rate_gbps, remote.rate_gbps)
        self.state: Literal["joining", "up", "down"] = "down"
        self.fault: KVRailError | None = None
        """Why it last went down, until it is up again."""
        self.queue_pair: QueuePair | None = None
        self._joining: Generator[None, None, None] | None = None
        self._posted: deque[tuple[Work, Batch]] = deque()
        self._posted_count = self._posted_bytes = 0
        self._mtus: tuple[int, int] | None = None
        self._poster: str | None = None
        self._retry_at, self._pause = 0.0, _FIRST_PAUSE_SECONDS
        self.bytes = self.failures = 0
        self._unreported_requests, self._unreported_seconds, self._busy_since = 0, 0.0, 0.0

    def advance(self) -> None:
        """Take the next step towards being up, if one is due."""
        if self.state == "down" and time.monotonic() >= self._retry_at:
            self.state, self._joining = "joining", self._join()
        if self._joining is not None:
            next(self._joining, None)

    def has_room(self, batch: Batch) -> bool:
        assert self.queue_pair is not None
        return self.queue_pair.has_room(
            len(self._posted) + 1, self._posted_count + batch.requests, self._posted_bytes
        )

    def finish_time(self, batch: Batch) -> float:
        """When `batch` would be through, in a unit that is good for comparing rails."""
        return (self._posted_bytes + batch.size) / (self.rate_gbps or 1)

    def post(self, work: Work, batch: Batch) -> None:
        assert self.queue_pair is not None
        if not self._posted:
            self._busy_since = time.monotonic()
        # Listed first, so that it is handed back if only a part of it is posted.
        self._posted.append((work, batch))
        self._posted_count += batch.requests
        self._posted_bytes += batch.size
        self.queue_pair.post(work.reads(batch, self.remote.device, self.port.nic.name))

    def reap(self) -> None:
        """Book the batches that have arrived, and raise the first failure."""
        assert self.queue_pair is not None
        for failure in self.queue_pair.reap():
            if failure:
                raise self._explain(failure)
            work, batch = self._posted.popleft()
            self._posted_count -= batch.requests
            self._posted_bytes -= batch.size
            if self.state == "up":
                work.unfinished -= batch.size
                self.bytes += batch.size
                since, self._busy_since = self._busy_since, time.monotonic()
                self._unreported_requests += batch.requests
                self._unreported_seconds += self._busy_since - since

    def hand_back(self) -> None:
        """Return to their read the batches that the NIC has not seen, for any rail to take."""
        assert self.queue_pair is not None
        for _ in range(self.queue_pair.take_back()):
            work, batch = self._posted.pop()
            self._posted_count -= batch.requests
            self._posted_bytes -= batch.size
            work.waiting.appendleft(batch)

    def take_effort(self) -> tuple[int, float]:
        """The work requests completed since the last call, and for how long any were in flight."""
        effort = self._unreported_requests, self._unreported_seconds
        self._unreported_requests, self._unreported_seconds = 0, 0.0
        return effort

    def fail(self, fault: KVRailError) -> None:
        """Fence the rail, and hand its unfinished batches back to their read."""
        carried_work = self.state == "up"
        unfinished = list(self._posted)
        self.close()
        for work, batch in unfinished if carried_work else ():
            work.waiting.append(batch)
        fault.context.setdefault("rail", self.name)
        fault.context.setdefault("peer", str(self._target.address))
        self.fault, self.failures = fault, self.failures + 1
        self._retry_at = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LAST_PAUSE_SECONDS)

    def close(self) -> None:
        if self._joining is not None:
            self._joining.close()
        if self.queue_pair is not None:
            self.queue_pair.close()
        self.state, self._joining, self.queue_pair = "down", None, None
        self._posted.clear()
        self._posted_count = self._posted_bytes = 0

    def snapshot(self) -> dict[str, Any]:
        fault, mtus = self.fault, self._mtus
        return {
            "name": self.name,
            "state": self.state,
            "local_device": self.port.name,
            "remote_device": self.remote.name,
            "local_gid": str(self.port.endpoint.address),
            "remote_gid": str(self.remote.address),
            "mtu": mtus and min(mtus),
            "rate_gbps": self.rate_gbps,
            "poster": self._poster,
            "bytes": self.bytes,
            "failures": self.failures,
            "fault": fault and fault.as_json(),
        }

    def _join(self) -> Generator[None, None, None]:
        """Yields wherever it would have to wait."""
        self.port.state()
        if hop := self.port.next_hop(self.remote):
            with closing(hop):
                while not hop.resolved():
                    yield
        ours = self.queue_pair = open_initiator(self.port)
        self._poster = ours.poster
        join = Join(port=self.remote.name, reader=self.port.endpoint, handle=ours.handle)
        while (theirs := self._target.ask(join).handle) is None:
            yield
        self._mtus = ours.handle.mtu, theirs.mtu
        ours.connect(self.remote, theirs, self._target.settings)
        for probe in self._target.probes:
            self.post(probe, probe.waiting[0])
        while self._posted:
            yield
            self.reap()
        self.state, self.fault, self._joining = "up", None, None
        self._pause = _FIRST_PAUSE_SECONDS

    def _explain(self, failure: Failure) -> KVRailError:
        assert self._mtus is not None
        small_read_passed = self.state == "joining" and len(self._posted) == 1
        placement = self.port.placement
        kind, cause = explain_completion(
            failure.status, placement, small_read_passed=small_read_passed
        )
        port_fault = None
        try:
            self.port.state()
        except KVRailError as error:
            kind, cause, port_fault = type(error), error.message, error
        fault = kind(
            f"a read ended with {failure.status}: {cause}",
            remedy=None,
            **placement.context(),
            vendor_code=hex(failure.vendor_code),
            local_gid=self.port.endpoint.address,
            remote_gid=self.remote.address,
            local_mtu=self._mtus[0],
            remote_mtu=self._mtus[1],
        )
        fault.__cause__ = port_fault
        return fault
