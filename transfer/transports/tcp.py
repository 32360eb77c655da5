"""The transport that works everywhere: a read is spread over several TCP streams."""

import socket
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import msgspec

from ...core import wire
from ...core.address import Address
from ...core.errors import PeerUnreachable, TransferBroken, TransferTimeout
from ...core.memory import Pieces
from ...core.settings import MIB
from ...device.storage import Storage
from ...handshake.gate import pass_gate
from ..crew import Crew
from ..pool import Storages
from . import tcp_frames
from .base import Context, Link, Remote, Transport
from .movers import CudaMover, HostMover
from .stream import Stream
from .tcp_server import TcpServer

# Below this, waking two more threads costs more than the stream gains.
_MIN_SHARE_BYTES = 2 * MIB


class _Card(msgspec.Struct, frozen=True):
    address: Address
    token: bytes


class TcpTransport(Transport):
    name = "tcp"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.storages = Storages()
        with ExitStack() as resources:
            self.mover = CudaMover(context) if context.device.type == "cuda" else HostMover()
            resources.callback(self.mover.close)
            self.crew = Crew("kvrail-tcp-read")
            resources.callback(self.crew.close)
            self._server = TcpServer(context, self.storages, self.mover) if context.serves else None
            if self._server:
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


class TcpLink(Link):
    def __init__(self, transport: TcpTransport, card: _Card) -> None:
        self._transport, self._card = transport, card
        self._streams: list[Stream] = []
        try:
            transport.crew.run_all([self._dial] * transport.context.settings.tcp_streams)
        except OSError as error:
            self.close()
            raise PeerUnreachable(
                f"cannot open a TCP data connection: {error}", peer=card.address
            ) from error

    def read(self, pieces: Pieces, deadline: float) -> Mapping[str, int]:
        total = pieces.total_bytes
        count = min(max(total // _MIN_SHARE_BYTES, 1), len(self._streams))
        jobs = [
            partial(self._read_share, stream, share, deadline)
            for stream, share in zip(self._streams, pieces.shares(count), strict=False)
        ]
        try:
            self._transport.crew.run_all(jobs, on_failure=self._interrupt)
        except TimeoutError as error:
            raise TransferTimeout(
                f"a TCP read of {total} bytes did not finish in time", peer=self._card.address
            ) from error
        except OSError as error:
            raise TransferBroken(f"a TCP read broke: {error}", peer=self._card.address) from error
        return {}

    def close(self) -> None:
        while self._streams:
            self._streams.pop().close()

    def _dial(self) -> None:
        context = self._transport.context
        timeout = context.settings.connect_timeout_seconds
        with ExitStack() as undo:
            connection = undo.enter_context(socket.create_connection(self._card.address, timeout))
            pass_gate(connection, context.secret, self._card.token)
            self._streams.append(Stream(connection))
            undo.pop_all()

    def _read_share(self, stream: Stream, share: Pieces, deadline: float) -> None:
        mover, pool = self._transport.mover, self._transport.storages.map
        for first in range(0, share.size, tcp_frames.MAX_PIECES):
            source, destination, length = share.take(slice(first, first + tcp_frames.MAX_PIECES))
            tcp_frames.send_request(stream, source, length, deadline)
            if refusal := tcp_frames.receive_verdict(stream, deadline):
                raise refusal.as_error(self._card.address)
            mover.receive(stream, destination, length, pool, deadline)

    def _interrupt(self) -> None:
        for stream in self._streams:
            stream.interrupt()
