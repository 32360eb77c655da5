"""The transport that works everywhere: a read is spread over several TCP streams.

This sets the connections up. The bytes are moved by transfer/native, whose stream.h has the frames.
"""

import socket
from array import array
from collections.abc import Mapping
from contextlib import ExitStack, closing

import msgspec

from ...core import wire
from ...core.address import Address
from ...core.errors import BadMessage, PeerUnreachable, TransferBroken, TransferTimeout
from ...core.memory import Lattice
from ...device.storage import Storage
from ...handshake.gate import pass_gate
from ...handshake.messages import Refusal
from .. import _native
from ..copier import loaded_kernel
from ..crew import Crew
from ..pool import Storages
from .base import Context, Link, Remote, Transport
from .tcp_server import TcpServer, prepare_for_data


class _Card(msgspec.Struct, frozen=True):
    address: Address
    token: bytes


class TcpTransport(Transport):
    name = "tcp"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.storages = Storages()
        with ExitStack() as resources:
            # Two budgets, or two engines that read from each other could each hold all of theirs.
            self.sending = self._open_staging(resources) if context.serves else None
            self.receiving = self._open_staging(resources) if context.reads else None
            self._server = None
            if context.serves:
                self._server = TcpServer(context, self.storages, self.sending)
                resources.callback(self._server.close)
            self._resources = resources.pop_all()

    def expose(self, storage: Storage) -> bytes:
        self.storages.add(storage)
        return b""

    def withdraw(self, storage: Storage) -> None:
        self.storages.remove(storage)
        if self._server:
            self._server.hang_up()

    def card(self) -> bytes:
        return wire.pack(_Card(self._server.address, self._server.token)) if self._server else b""

    def connect(self, remote: Remote) -> Link:
        return TcpLink(self, wire.unpack(remote.card, _Card))

    def close(self) -> None:
        self._resources.close()

    def _open_staging(self, resources: ExitStack) -> _native.Staging | None:
        context, settings = self.context, self.context.settings
        if context.device.type != "cuda":
            return None
        # Under auto, the other half is for RDMA's tiny pieces.
        ours = settings.staging_bytes // (2 if settings.transport == "auto" else 1)
        budget = ours // (context.serves + context.reads)
        staging = _native.Staging(loaded_kernel(context.device), budget, settings.tcp_streams)
        return resources.enter_context(closing(staging))


class TcpLink(Link):
    def __init__(self, transport: TcpTransport, card: _Card) -> None:
        self._transport, self._card = transport, card
        try:
            with ExitStack() as resources, closing(Crew("kvrail-dial")) as crew:
                dials = [lambda: self._dial(resources)] * transport.context.settings.tcp_streams
                reader = _native.Reader(array("q", crew.run_all(dials)), transport.receiving)
                self._reader = resources.enter_context(closing(reader))
                self._resources = resources.pop_all()
        except OSError as error:
            raise PeerUnreachable(
                f"cannot open a TCP data connection: {error}", peer=card.address
            ) from error

    def read_lattice(self, lattice: Lattice, deadline: float) -> Mapping[str, int]:
        peer = self._card.address
        try:
            refusal = self._reader.read(lattice, self._transport.storages.map, deadline)
        except TimeoutError as error:
            raise TransferTimeout(
                f"a TCP read of {lattice.total_bytes} bytes did not finish in time", peer=peer
            ) from error
        except OSError as error:
            raise TransferBroken(f"a TCP read broke: {error}", peer=peer) from error
        except BadMessage as error:
            error.context["peer"] = str(peer)
            raise
        if refusal:
            raise wire.unpack(refusal, Refusal).as_error(peer)
        return {}

    def close(self) -> None:
        self._resources.close()

    def _dial(self, resources: ExitStack) -> int:
        context = self._transport.context
        timeout = context.settings.connect_timeout_seconds
        connection = resources.enter_context(socket.create_connection(self._card.address, timeout))
        pass_gate(connection, context.secret, self._card.token)
        prepare_for_data(connection)
        return connection.fileno()
