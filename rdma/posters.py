"""The choice of poster: the native one, or else a chain of pyverbs objects."""

import time
from collections.abc import Collection

from ..core.memory import Lattice
from . import native
from .keys import Pool
from .local_port import LocalPort
from .posting import CHAIN_LENGTH
from .queue_pair import QueuePair, wait_for_completions
from .work import ArrayWork, Work

# Covering ranges give up the GIL about three times for each 16 MiB buffer, which holds 4,096 or
# more pieces. The native poster does not, but then each piece is a request to the NIC. That is
# taken to cost what 16 KiB do, so 3 million a second at 400 Gb/s.
_PIECES_PER_RELEASE, _REQUEST_BITS = 1000, 8 * (16 << 10)


def plan(
    lattice: Lattice, remote: Pool, local: Pool, *, rails: int = 1, max_count: int = CHAIN_LENGTH
) -> Work:
    """Raises `OutOfBounds` unless every piece lies within both pools."""
    kind = native.NativeWork if native.load() else ArrayWork
    return kind(lattice, remote, local, rails=rails, max_count=min(max_count, CHAIN_LENGTH))


def open_initiator(port: LocalPort) -> QueuePair:
    return native.NativeQueuePair(port) if native.load() else QueuePair(port, initiator=True)


def beats_covering(rate_gbps: float) -> bool:
    """Whether the GIL is now so slow to get that tiny pieces are better read one by one."""
    if not (native.load() and rate_gbps):
        return False
    break_even = _PIECES_PER_RELEASE * _REQUEST_BITS / (rate_gbps * 1e9)
    # Twice, because the scheduler too can keep a thread waiting.
    return all(_seconds_to_regain_gil() > break_even for _ in range(2))


def _seconds_to_regain_gil() -> float:
    start = time.perf_counter()
    time.sleep(1e-5)  # Long enough for a waiting thread to wake and take it.
    return time.perf_counter() - start


def wait(initiators: Collection[QueuePair], seconds: float) -> list[QueuePair]:
    """Let the batches travel, without the GIL. Returns those that must be rearmed."""
    if queues := [each.queue for each in initiators if isinstance(each, native.NativeQueuePair)]:
        native.load().run(queues, seconds)
        return []
    return wait_for_completions(initiators, seconds)
