"""Finding the native poster that was built for the loaded pyverbs, and using it."""

import functools
import hashlib
import importlib.util
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import OutOfBounds
from ..core.log import logger
from ..core.memory import STORAGE_BITS, AddressMap, Int64s, Lattice
from . import verbs
from .keys import Pool
from .local_port import LocalPort
from .queue_pair import MAX_BYTES_IN_FLIGHT, Failure, QueuePair
from .work import Batch, Work, batch_bytes, check_bounds

_MODULE = "kvrail_poster"


@functools.cache
def load() -> Any:
    """The compiled native_poster.pyx, or None, which is logged."""
    binary = Path(verbs.load().qp.__file__)
    try:
        return _import_beside(binary)
    except (OSError, ImportError, ValueError) as error:  # ValueError is Cython's, for a new type.
        logger.warning(
            "kvrail posts RDMA reads through pyverbs, which cannot keep a fast NIC busy with small "
            "pieces: %s. Run `scripts/install-pyverbs.sh --build` from this release of kvrail, "
            "with the environment active, and restart.",
            error,
        )
        return None


def _import_beside(binary: Path) -> Any:
    # A poster knows the layout of pyverbs' queue pair and the calls that this release makes. So
    # scripts/install-pyverbs.sh names it after both, and a stale one is never even opened.
    source = Path(__file__).with_name("native_poster.pyx").read_bytes()
    digest = hashlib.sha256(source + binary.read_bytes()).hexdigest()
    path = binary.with_name(f"{_MODULE}-{digest[:16]}.so")
    if not path.exists():
        stale = any(binary.parent.glob(f"{_MODULE}-*.so"))
        state = "was built for another kvrail or pyverbs" if stale else "is missing"
        raise ImportError(f"the native poster in {binary.parent} {state}")
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def copy(lattice: Lattice, source: AddressMap, destination: AddressMap) -> None:
    """Copy between host memory, giving up the GIL once."""
    maps = source, destination
    starts = [np.array(range(len(each.bases)), np.int64) << STORAGE_BITS for each in maps]
    requests = _requests(lattice, (source.lengths, starts[0]), (destination.lengths, starts[1]))
    if not requests.copy(source.bases - starts[0], destination.bases - starts[1]):
        check_bounds(lattice.pieces(), source, destination)


def _requests(lattice: Lattice, *sides: tuple[Int64s, Int64s]) -> Any:
    parts = [[np.ascontiguousarray(array, np.int64) for array in part] for part in lattice]
    return load().Requests(parts, *sides, STORAGE_BITS)


class NativeWork(Work):
    """Runs no numpy over the pieces, because each such call would give up the GIL."""

    def __init__(
        self, lattice: Lattice, remote: Pool, local: Pool, *, rails: int, max_count: int
    ) -> None:
        self._remote, self._local = remote.keys, local.keys
        sides = ((pool.bounds.lengths, pool.keys.starts) for pool in (remote, local))
        self._requests = _requests(lattice, *sides)
        self.unfinished = self._requests.total_bytes
        batches = self._requests.cut(batch_bytes(self.unfinished, rails), max_count)
        if batches is None:
            check_bounds(lattice.pieces(), remote.bounds, local.bounds)
            raise OutOfBounds("a piece lies in a storage that no NIC has a key for")
        self.waiting = deque(map(Batch._make, batches))

    def reads(self, batch: Batch, remote_nic: str, local_nic: str) -> Any:
        return self._requests, batch, self._remote.of(remote_nic), self._local.of(local_nic)


class NativeQueuePair(QueuePair):
    """An initiator whose batches wait in a backlog, and are posted while its thread waits."""

    poster = "native"

    def __init__(self, port: LocalPort) -> None:
        super().__init__(port, initiator=True)
        try:
            self.queue = load().Queue(self._qp, self.depth, MAX_BYTES_IN_FLIGHT)
        except BaseException:
            self.close()
            raise

    def has_room(self, batches: int, requests: int, bytes_before: int) -> bool:
        return batches <= load().MAX_BATCHES

    def post(self, reads: Any) -> None:
        self.queue.add(*reads)

    def take_back(self) -> int:
        return self.queue.take_back()

    def reap(self) -> Iterator[Failure | None]:
        yield from [None] * self.queue.take_finished()
        if failed := self.queue.failed_completion:
            status, vendor_code = failed
            yield Failure(verbs.status_name(status), vendor_code)
        elif failed := self.queue.failed_call:
            call, code = failed
            with self._checked("carrying reads"):
                raise verbs.load().CallError(f"Failed to {call}", code)
