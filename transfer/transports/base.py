"""What a transport is: a way to set up links, over which a peer's registered memory is read.

An agent builds each transport, shows it every storage, and publishes its `metadata`. To read from
a peer it calls `connect`, which may talk to a `Session` of the peer's transport over the control
plane. The bytes in all of these are the transport's own business.
"""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch

from ...core import errors, wire
from ...core.address import Address, Hosts
from ...core.errors import KVRailError
from ...core.memory import AddressMap, CopyList, MemoryDesc
from ...core.settings import Settings, TransportName
from ...device.storage import Storage
from ...handshake.messages import Refusal
from ...handshake.secret import Secret
from ..queue import CompletionQueue, Ending, Fault, Kind, Share
from ..scratch import Proof
from ..storages import Storages

_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 1.0, 16.0
# A millisecond of a GPU's time. Each further launch would cost a read about 1%.
LOCAL_SLICE_BYTES = 1 << 30
NOWHERE = AddressMap([], "no memory")


@dataclass(frozen=True)
class Context:
    settings: Settings
    device: torch.device
    hosts: Hosts
    secret: Secret
    serves: bool
    """Peers may read this engine's memory."""
    reads: bool
    """This engine reads into its memory."""

    @property
    def stall_seconds(self) -> float:
        """A lane that has had no byte for so long is given up."""
        return min(self.settings.connect_timeout_seconds, self.settings.read_timeout_seconds)


@dataclass(frozen=True)
class Remote:
    """One rank of a peer, as its handshake described it."""

    address: Address
    secret: Secret
    """Of those that this engine accepts, the one that the peer has."""
    metadata: bytes
    memory: Sequence[MemoryDesc]
    """By storage index. A withdrawn storage has length 0 and no `reach`."""
    call: Callable[[bytes], bytes]
    """Asks the peer's `Session`, and raises what it raised. Only for `connect` and `mend`."""
    proof: Proof | None = None
    """Release 0.1 has none."""


class Read(NamedTuple):
    copies: CopyList
    deadline: float
    """On `time.monotonic`."""
    priority: int = 0
    rail: str | None = None
    """The only one to use, in order to test it."""
    polled: bool = False
    """The submitter will poll the queue, which for a copy on the GPU is quicker than a thread."""


class Completion(NamedTuple):
    """Nothing writes the read's destination any more. Kernels launched later see its bytes."""

    error: KVRailError | None
    rails: dict[str, tuple[int, int, float]]
    """The bytes, work requests and busy seconds of each RDMA rail."""


class Link:
    """One transport to one remote rank. Every read gets exactly one completion.

    `submit` and `cancel` never wait. They, and completions, are for one thread at a time. `mend`
    and `close` may wait, and may run on another beside them.
    """

    name: ClassVar[TransportName]
    needs_session: ClassVar[bool] = False
    """Its reads cannot finish once the peer has ended the control connection."""

    def __init__(
        self,
        queue: CompletionQueue,
        source: AddressMap,
        destination: AddressMap,
        peer: Address | None,
    ) -> None:
        self._native, self._peer = queue.link(source, destination), peer
        self._lanes: dict[int, Any] = {}
        self._pause, self._aborted = _FIRST_PAUSE_SECONDS, False
        self.mend_at = math.inf
        self.passed_over: dict[str, KVRailError] = {}
        """Why it does not take each better way that its transport has."""
        self.reads = 0
        """Those that have no completion yet."""

    @property
    def broken(self) -> bool:
        """It has lost every lane."""
        return self._aborted or not self._lanes

    def submit(self, read: Read, done: Callable[[Completion], None]) -> int:
        """Returns the id for `cancel`. `done` is called by way of the queue's `poll`."""
        parts, lane = self._rewrite(read)
        ending = partial(self._end_read, done)
        number = self._native.submit(ending, parts, read.priority, read.deadline, lane, read.polled)
        self.reads += 1
        return number

    def cancel(self, read: int) -> None:
        self._native.cancel(read)

    def mend(self) -> None:
        """Tries to replace the lanes that were lost."""
        self.mend_at = math.inf
        if self._add_lanes():
            self._pause = _FIRST_PAUSE_SECONDS
        else:
            self._pause = min(2 * self._pause, _LAST_PAUSE_SECONDS)
            self._mend_later()

    def rails(self) -> list[dict[str, Any]]:
        """The rails and their state, as JSON. Any thread may ask."""
        return []

    def abort(self) -> None:
        """On return every lane is fenced, and every read's completion is in the queue."""
        self._aborted = True
        self._native.close()

    def close(self) -> None:
        self.abort()

    # For each kind of link.

    def _rewrite(self, read: Read) -> tuple[list[tuple[CopyList, CopyList | None]], int]:
        """Copy lists, each with the scatter that follows if it goes through staging; a lane."""
        return [(read.copies, None)], -1

    def _add_lanes(self) -> bool:
        """Whether it now has all."""
        return True

    def _lane(self, number: int, owned: object) -> Ending:
        """Call just before adding a lane. `_lose` gets `owned` once the lane is fenced."""
        self._lanes[number] = owned
        return partial(self._end_lane, number)

    def _lose(self, owned: Any, fault: Fault) -> None:
        """Lets go of what a lane used."""

    def _landed(self, shares: list[Share]) -> dict[str, tuple[int, int, float]]:
        return {}

    def _explain(self, fault: Fault) -> KVRailError:
        if fault.kind == Kind.REFUSED and self._peer:
            return wire.unpack(fault.text, Refusal).as_error(self._peer)
        text = fault.text.decode()
        if fault.kind == Kind.SYSTEM_ERROR:
            text = f"{text}: {os.strerror(fault.number)}"
        kind, lead = _ERRORS.get(fault.kind, (errors.TransferBroken, "a read broke: "))
        return kind(lead + text, peer=self._peer)

    def _mend_later(self) -> None:
        self.mend_at = min(self.mend_at, time.monotonic() + self._pause)

    def _end_lane(self, number: int, fault: Fault | None, _: list[Share]) -> None:
        assert fault
        # Otherwise what it used is for `close`.
        if fault.kind != Kind.CLOSED:
            self._lose(self._lanes.pop(number), fault)
            self._mend_later()

    def _end_read(
        self, done: Callable[[Completion], None], fault: Fault | None, shares: list[Share]
    ) -> None:
        self.reads -= 1
        try:
            completion = Completion(fault and self._explain(fault), self._landed(shares))
        except Exception as error:
            completion = Completion(errors.as_kvrail_error(error), {})
        done(completion)


_ERRORS: dict[int, tuple[type[KVRailError], str]] = {
    Kind.STALLED: (errors.TransferTimeout, "a read stalled: "),
    Kind.TOO_LATE: (errors.TransferTimeout, "a read did not finish in time: "),
    Kind.BAD_MESSAGE: (errors.BadMessage, ""),
    Kind.OUT_OF_BOUNDS: (errors.OutOfBounds, ""),
    Kind.CUDA_FAILURE: (errors.CudaFailure, ""),
}


class LocalLink(Link):
    """To memory that this process can address."""

    def __init__(
        self,
        queue: CompletionQueue,
        source: AddressMap,
        destination: AddressMap,
        peer: Address | None = None,
    ) -> None:
        super().__init__(queue, source, destination, peer)
        self._native.add_local(self._lane(0, source), LOCAL_SLICE_BYTES)


class Session(ABC):
    """What a transport holds for one reader. It is closed when that reader's connection ends."""

    @abstractmethod
    def answer(self, question: bytes) -> bytes:
        """Runs on the control plane's thread, so it may not wait for the network."""

    @abstractmethod
    def close(self) -> None: ...


class Transport(ABC):
    """The constructor, `expose` and `connect` raise a `KVRailError` that says why they cannot work.

    They leave nothing behind when they do. Links and sessions are closed before their transport,
    and before any storage is withdrawn.
    """

    name: ClassVar[TransportName]

    def __init__(self, context: Context, storages: Storages, queue: CompletionQueue) -> None:
        self.context, self.storages, self.queue = context, storages, queue

    def expose(self, storage: Storage) -> bytes:
        """Make `storage` usable, and return its entry in `MemoryDesc.reach`."""
        return b""

    def withdraw(self, storage: Storage) -> None:  # noqa: B027
        """Undo `expose`."""

    def revoke(self) -> None:  # noqa: B027
        """On return no earlier reader is served, and later ones get the storages as they are."""

    @abstractmethod
    def metadata(self) -> bytes:
        """What a peer needs to know to connect."""

    @abstractmethod
    def connect(self, remote: Remote) -> Link:
        """Return a link that is known to work."""

    def detour(self, memory: Sequence[MemoryDesc]) -> KVRailError | None:
        """Why it would be slower to that memory than a NIC, if it would."""
        return None

    def open_session(self) -> Session:
        raise errors.BadMessage(f"the {self.name} transport takes no questions")

    def regions(self) -> list[dict[str, Any]]:
        """The live memory regions, as JSON. Any thread may ask."""
        return []

    @abstractmethod
    def close(self) -> None: ...
