"""What a transport is: a one-sided read of a peer's registered memory.

The engine builds each transport with a `Context`, shows it every storage, and publishes its
`card`. To read from a peer it calls `connect`, which may talk to a `Session` of the peer's
transport over the control plane. The bytes in all of these are the transport's own business.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ...core.address import Address, Hosts
from ...core.errors import BadMessage
from ...core.memory import AddressMap, Lattice, MemoryDesc
from ...core.settings import Settings, TransportName
from ...device.storage import Storage
from ...handshake.secret import Secret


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


@dataclass(frozen=True)
class Remote:
    """One process of a peer, as its handshake described it."""

    address: Address
    card: bytes
    memory: Sequence[MemoryDesc]
    """By storage index. A withdrawn storage has length 0 and no `reach`."""
    call: Callable[[bytes], bytes]
    """Asks the peer's `Session`, and raises what it raised. Only for the link's own thread."""


class Link(ABC):
    """A connection for reading from one `Remote`. One thread uses it at a time."""

    mapping: AddressMap | None = None
    """Where the peer's storages lie in this process, if they do, until `close`."""

    @abstractmethod
    def read_lattice(self, lattice: Lattice, deadline: float) -> Mapping[str, int]:
        """Copy the pieces, of which there is at least one, and return the bytes on each rail.

        On return, kernels launched later see the bytes. If it raises, as it must soon after
        `deadline` (on `time.monotonic`), nothing writes the destination any more, and the engine
        closes the link. Transports without rails return an empty mapping.
        """

    def take_effort(self) -> Mapping[str, tuple[int, float]]:
        """Each rail's pieces and busy seconds since the last call."""
        return {}

    def rails(self) -> list[dict[str, Any]]:
        """The rails and their state, as JSON. Any thread may ask."""
        return []

    @abstractmethod
    def close(self) -> None: ...


class Session(ABC):
    """What a transport holds for one reader. It is closed when that reader's connection ends."""

    @abstractmethod
    def answer(self, question: bytes) -> bytes:
        """Runs on the control plane's thread, so it may not wait for the network."""

    @abstractmethod
    def close(self) -> None: ...


class Transport(ABC):
    """The constructor, `expose` and `connect` raise a `KVRailError` that says why they cannot work.

    They leave nothing behind when they do. Links and sessions are closed before their transport.
    """

    name: ClassVar[TransportName]

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def expose(self, storage: Storage) -> bytes:
        """Make `storage` usable, and return its entry in `MemoryDesc.reach`."""

    @abstractmethod
    def withdraw(self, storage: Storage) -> None:
        """Undo `expose`."""

    @abstractmethod
    def card(self) -> bytes:
        """What a peer needs to know to connect."""

    @abstractmethod
    def connect(self, remote: Remote) -> Link:
        """Return a link that is known to work."""

    def open_session(self) -> Session:
        raise BadMessage(f"the {self.name} transport takes no questions")

    def regions(self) -> list[dict[str, Any]]:
        """The live memory regions, as JSON. Any thread may ask."""
        return []

    @abstractmethod
    def close(self) -> None: ...
