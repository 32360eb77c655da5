"""The serving end of a reader's rails."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from ..core.errors import BadMessage
from ..core.settings import Settings
from .local_port import LocalPort
from .next_hop import NextHop
from .pairing import MAX_PORTS, Endpoint
from .queue_pair import Handle, QueuePair

_MAX_RAILS = 4 * MAX_PORTS


class Join(msgspec.Struct, frozen=True, kw_only=True):
    """Asks for a queue pair on `port`. It replaces any earlier one between the same two ports."""

    port: Annotated[str, msgspec.Meta(max_length=80)]
    reader: Endpoint
    handle: Handle


class Joined(msgspec.Struct, frozen=True):
    handle: Handle | None = None
    """None while the way back is being resolved: ask again."""


class Responder:
    """Holds one reader's queue pairs. The NIC answers the READs, so nothing runs for those."""

    def __init__(self, ports: Sequence[LocalPort], settings: Settings) -> None:
        self._ports = {port.name: port for port in ports}
        self._settings = settings
        self._rails: dict[tuple[str, Endpoint], NextHop | QueuePair] = {}

    def answer(self, join: Join) -> Joined:
        port = self._ports.get(join.port)
        if port is None or not port.endpoint.can_address(join.reader):
            raise BadMessage(f"no port {join.port!r} here can answer {join.reader.address}")
        rail = join.port, join.reader
        if rail not in self._rails and len(self._rails) >= _MAX_RAILS:
            raise BadMessage(f"one reader may have at most {_MAX_RAILS} rails")
        try:
            if not isinstance(self._rails.get(rail), NextHop):
                self._drop(rail)
                port.state()
                if hop := port.next_hop(join.reader):
                    self._rails[rail] = hop
            if isinstance(hop := self._rails.get(rail), NextHop) and not hop.resolved():
                return Joined()
            self._drop(rail)
            queue_pair = self._rails[rail] = QueuePair(port, initiator=False)
            queue_pair.connect(join.reader, join.handle, self._settings)
            return Joined(queue_pair.handle)
        except BaseException:
            self._drop(rail)
            raise

    def close(self) -> None:
        for rail in list(self._rails):
            self._drop(rail)

    def _drop(self, rail: tuple[str, Endpoint]) -> None:
        if held := self._rails.pop(rail, None):
            held.close()
