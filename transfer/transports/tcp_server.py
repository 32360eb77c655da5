"""Serves reads of registered memory over TCP, with a thread for each proven connection."""

import logging
import socket
import struct
import threading
from contextlib import suppress

from ...core import wire
from ...core.address import Address, candidate_ports
from ...core.errors import BadMessage, CannotListen, OutOfBounds, as_kvrail_error
from ...core.log import Throttle
from ...handshake.gate import Gate
from ...handshake.messages import Refusal
from .. import _native
from ..pool import Storages
from .base import Context

# How often a blocked call looks at its deadline, as a struct timeval.
_WAKE_INTERVAL = struct.pack("ll", 0, 100_000)
# A peer that vanishes without a word is noticed within a minute.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


class TcpServer:
    def __init__(
        self, context: Context, storages: Storages, staging: _native.Staging | None
    ) -> None:
        self._storages, self._staging = storages, staging
        self._patience = context.settings.read_timeout_seconds
        self._serving: dict[socket.socket, threading.Thread] = {}
        self._lock = threading.Lock()
        self._throttle = Throttle()
        listener = _listen(context)
        self.address = Address(context.hosts.advertised, listener.getsockname()[1])
        self._gate = Gate(listener, context.secret, self._admit)
        self.token = self._gate.token

    def hang_up(self) -> None:
        """End every connection, and return once none touches memory."""
        with self._lock:
            serving = dict(self._serving)
            for connection in serving:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        for thread in serving.values():
            thread.join()

    def close(self) -> None:
        self._gate.close()
        self.hang_up()

    def _admit(self, connection: socket.socket) -> None:
        prepare_for_data(connection)
        thread = threading.Thread(None, self._run, "kvrail-tcp", (connection,), daemon=True)
        with self._lock:
            thread.start()
            self._serving[connection] = thread

    def _run(self, connection: socket.socket) -> None:
        try:
            # A reader that leaves or stalls reports that itself.
            with suppress(OSError):
                self._serve(connection)
        except Exception as error:
            text = f"kvrail could not serve a TCP read: {as_kvrail_error(error)}"
            self._throttle.log(logging.ERROR, "serve", text, error)
        finally:
            with self._lock:
                del self._serving[connection]
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        # A reader connects after it has learnt of the storages, so the map need never change.
        try:
            _native.serve(connection.fileno(), self._storages.map, self._staging, self._patience)
        except (BadMessage, OutOfBounds) as error:
            refusal = wire.pack(Refusal.of(error))
            connection.sendall(struct.pack("<I", len(refusal)) + refusal, socket.MSG_NOSIGNAL)


def prepare_for_data(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, _WAKE_INTERVAL)


def _listen(context: Context) -> socket.socket:
    host, port, failure = context.hosts.bind, 0, None
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in candidate_ports(context.settings):
        try:
            return socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            failure = error
    raise CannotListen(f"cannot listen on {Address(host, port)}: {failure}") from failure
