"""All rails to one peer: bringing them up, spreading reads over them, and outliving some."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..core.errors import KVRailError, TransferTimeout
from ..core.faults import RailUnreachable, RemoteAccessDenied
from ..core.log import Throttle
from ..core.memory import Lattice
from . import posters
from .keys import Pool
from .local_port import LocalPort
from .pairing import Endpoint, Pair, next_pairs
from .rail import Rail, Target
from .work import Work

# A joining rail has no descriptor to wait on while it resolves its next hop.
_JOINING_TICK_SECONDS = 0.005
_MENDING_TICK_SECONDS = 0.5

_throttle = Throttle()


class Stripe:
    """Runs only on its caller's thread, so an idle one costs nothing and mends nothing."""

    def __init__(
        self, ports: Sequence[LocalPort], remote: Sequence[Endpoint], target: Target
    ) -> None:
        """Returns with at least one rail up, and with every other one's fault known."""
        self._target = target
        self._rails: list[Rail] = []
        try:
            self._connect(ports, remote)
        except BaseException:
            self.close()
            raise

    def read(
        self,
        lattice: Lattice,
        remote: Pool,
        local: Pool,
        deadline: float,
        *,
        only: str | None = None,
    ) -> dict[str, int]:
        """The bytes that each rail carried. If this raises, nothing writes any more."""
        before = [rail.bytes for rail in self._rails]
        rails = [rail for rail in self._rails if only in (None, rail.name)]
        depth = min(rail.port.nic.limits.max_qp_wr for rail in self._rails)
        work = posters.plan(lattice, remote, local, rails=len(rails), max_count=depth)
        try:
            self._carry(work, rails, deadline)
        except BaseException:
            self.close()
            raise
        moved = zip(self._rails, before, strict=True)
        return {rail.name: rail.bytes - earlier for rail, earlier in moved if rail.bytes > earlier}

    @property
    def slowest_gbps(self) -> float:
        return min((rail.rate_gbps for rail in self._in_state("up")), default=0)

    def take_effort(self) -> dict[str, tuple[int, float]]:
        return {rail.name: rail.take_effort() for rail in self._rails}

    def snapshot(self) -> list[dict[str, Any]]:
        return [rail.snapshot() for rail in self._rails]

    def close(self) -> None:
        for rail in self._rails:
            rail.close()

    def _connect(self, ports: Sequence[LocalPort], remote: Sequence[Endpoint]) -> None:
        seconds = self._target.settings.connect_timeout_seconds
        deadline = time.monotonic() + seconds
        local = [port.endpoint for port in ports]
        likeliest = pairs = next_pairs(local, remote)
        if not pairs:
            raise RailUnreachable(
                "no two ports are of one kind (InfiniBand, RoCE over IPv4, RoCE over IPv6)",
                remedy="Set rdma_devices or rdma_gid_index so that both sides use one fabric.",
                local_gids=", ".join(str(endpoint.address) for endpoint in local),
                remote_gids=", ".join(str(endpoint.address) for endpoint in remote),
                peer=self._target.address,
            )
        tried: dict[Pair, Rail] = {}
        working: list[Pair] = []
        while pairs and (not tried or time.monotonic() < deadline):
            tried |= {(i, j): Rail(ports[i], remote[j], self._target) for i, j in pairs}
            self._rails = list(tried.values())
            self._join([tried[pair] for pair in pairs], deadline, seconds)
            working = [pair for pair, rail in tried.items() if rail.state == "up"]
            pairs = next_pairs(local, remote, working, failed=tried.keys() - working)

        def is_missed(pair: Pair) -> bool:
            return all(i != pair[0] for i, _ in working) or all(j != pair[1] for _, j in working)

        # A guess that failed is not worth trying again, nor is a pair whose ports are both busy.
        self._rails = [
            rail
            for pair, rail in sorted(tried.items())
            if pair in working or (pair in likeliest and is_missed(pair))
        ]
        if not working:
            raise self._first_fault(self._rails)
        for rail in self._in_state("down"):
            self._report_loss(rail)

    def _join(self, rails: list[Rail], deadline: float, seconds: float) -> None:
        while rails:
            for rail in rails:
                with self._surviving(rail):
                    rail.advance()
                    if rail.state == "joining" and time.monotonic() > deadline:
                        raise RailUnreachable(
                            f"{rail.remote.address} did not answer {rail.port.endpoint.address} "
                            f"within connect_timeout_seconds ({seconds:g})"
                        )
            if rails := [rail for rail in rails if rail.state == "joining"]:
                self._wait(deadline)

    def _carry(self, work: Work, rails: list[Rail], deadline: float) -> None:
        carriers = [rail for rail in rails if rail.state == "up"]
        while True:
            for rail in self._in_state("up"):
                with self._surviving(rail):
                    rail.reap()
                    rail.hand_back()
            if not work.unfinished:
                return
            if time.monotonic() > deadline:
                raise TransferTimeout(
                    f"{work.unfinished} bytes had not arrived by the deadline",
                    peer=self._target.address,
                    rails=", ".join(f"{rail.name} {rail.state}" for rail in self._rails),
                )
            self._feed(work, rails)
            if not any(rail.state == "up" for rail in rails):
                raise self._first_fault(carriers or rails)
            self._mend()
            self._wait(deadline)

    def _feed(self, work: Work, rails: list[Rail]) -> None:
        while work.waiting:
            batch = work.waiting[0]
            free = [rail for rail in rails if rail.state == "up" and rail.has_room(batch)]
            if not free:
                return
            rail = min(free, key=lambda rail: rail.finish_time(batch))
            with self._surviving(rail):
                rail.post(work, work.waiting.popleft())

    def _mend(self) -> None:
        for rail in self._rails:
            if rail.state != "up":
                with self._surviving(rail):
                    rail.advance()
                if rail.state == "up":
                    message = f"kvrail: rail {rail.name} to {self._target.address} is back"
                    _throttle.log(logging.WARNING, "back", message)

    def _wait(self, deadline: float) -> None:
        tick = _JOINING_TICK_SECONDS if self._in_state("joining") else _MENDING_TICK_SECONDS
        owners = {rail.queue_pair: rail for rail in self._rails if rail.queue_pair}
        for queue_pair in posters.wait(owners, min(tick, deadline - time.monotonic())):
            with self._surviving(owners[queue_pair]):
                queue_pair.rearm()

    @contextmanager
    def _surviving(self, rail: Rail) -> Iterator[None]:
        """A fault in the block costs the rail, and not the read."""
        try:
            yield
        except KVRailError as fault:
            was_up = rail.state == "up"
            rail.fail(fault)
            if was_up and isinstance(fault, RemoteAccessDenied):
                raise  # The memory is gone, and another rail would only be refused too.
            if was_up and self._in_state("up"):
                self._report_loss(rail)

    def _report_loss(self, rail: Rail) -> None:
        left = f"{len(self._in_state('up'))} of {len(self._rails)} rails"
        _throttle.log(logging.WARNING, "lost", f"kvrail goes on over {left}: {rail.fault}")

    def _in_state(self, state: str) -> list[Rail]:
        return [rail for rail in self._rails if rail.state == state]

    def _first_fault(self, rails: Sequence[Rail]) -> KVRailError:
        faults = [rail.fault for rail in rails if rail.fault]
        if not faults:
            return RailUnreachable("no rail is up", peer=self._target.address)
        first = faults[0]
        others = [(rail.name, rail.fault) for rail in self._rails if rail.fault is not first]
        if codes := [f"{name} {fault.code}" for name, fault in others if fault]:
            first.context["other_rails"] = ", ".join(codes)
        return first
