"""What a process tells its readers: its memory, its geometry and how to reach them."""

import secrets
from collections.abc import Callable
from typing import Any

from ..core.address import candidate_ports
from ..core.errors import TransportUnavailable, WrongState
from ..core.geometry import Geometry
from ..handshake.messages import (
    AskChecksum,
    AskMemory,
    AskStatus,
    AskTransport,
    Endpoint,
    Memory,
    Status,
    TransportAnswer,
)
from ..handshake.server import Caller, ControlServer
from .node import Node
from .verify import answer_checksum


class Service:
    def __init__(self, node: Node, port: int | None, status: Callable[[], dict[str, Any]]) -> None:
        self._node = node
        self._memory: Memory | None = None
        context = node.context
        handlers: dict[type, Any] = {AskStatus: lambda *_: Status(status())}
        if context.serves:
            handlers[AskMemory] = lambda *_: self._published()
            handlers[AskTransport] = self._pass_on
            handlers[AskChecksum] = lambda question, _: answer_checksum(node, question)
        ports = candidate_ports(context.settings, port)
        self._server = ControlServer(context.secret, context.hosts, ports, handlers)
        self.address = self._server.address

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.address, self._published().incarnation)

    def publish(self, geometry: Geometry | None) -> None:
        """Start a new incarnation, so that readers forget what they knew."""
        node, before = self._node, self._memory
        self._memory = geometry and Memory(
            incarnation=secrets.token_bytes(8),
            geometry=geometry,
            descs=[node.describe(storage).pack() for storage in node.storages.by_index],
            cards={name: transport.card() for name, transport in node.transports.items()},
            withheld={name: error.summary for name, error in node.unusable.items()},
        )
        if before:
            self._server.dismiss_callers()

    def close(self) -> None:
        self._server.close()

    def _published(self) -> Memory:
        if not self._memory:
            raise WrongState(f"the engine at {self.address} has no cache registered")
        return self._memory

    def _pass_on(self, question: AskTransport, caller: Caller) -> TransportAnswer:
        name = question.transport
        if name not in caller.held:
            offered = [t for t in self._node.transports.values() if t.name == name]
            if not offered:
                raise TransportUnavailable(f"this engine does not offer {name!r:.40}")
            caller.held[name] = offered[0].open_session()
        return TransportAnswer(caller.held[name].answer(question.question))
