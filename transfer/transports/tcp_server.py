"""Serves reads of registered memory over TCP, with a thread for each proven connection."""

import logging
import socket
import threading
import time
from contextlib import suppress

from ...core.address import Address, candidate_ports
from ...core.errors import CannotListen, KVRailError, as_kvrail_error
from ...core.log import Throttle
from ...handshake.gate import Gate
from ..pool import Storages
from . import tcp_frames
from .base import Context
from .movers import CudaMover, HostMover
from .stream import Stream


class TcpServer:
    def __init__(self, context: Context, storages: Storages, mover: HostMover | CudaMover) -> None:
        self._storages, self._mover = storages, mover
        self._patience = context.settings.read_timeout_seconds
        self._serving: dict[Stream, threading.Thread] = {}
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
            for stream in serving:
                stream.interrupt()
        for thread in serving.values():
            thread.join()

    def close(self) -> None:
        self._gate.close()
        self.hang_up()

    def _admit(self, connection: socket.socket) -> None:
        stream = Stream(connection)
        thread = threading.Thread(target=self._run, args=(stream,), name="kvrail-tcp", daemon=True)
        with self._lock:
            thread.start()
            self._serving[stream] = thread

    def _run(self, stream: Stream) -> None:
        try:
            # A reader that leaves or stalls reports that itself.
            with suppress(OSError):
                while self._serve_one(stream):
                    pass
        except Exception as error:
            text = f"kvrail could not serve a TCP read: {as_kvrail_error(error)}"
            self._throttle.log(logging.ERROR, "serve", text, error)
        finally:
            with self._lock:
                del self._serving[stream]
                stream.close()

    def _serve_one(self, stream: Stream) -> bool:
        stream.wait_for_input()
        deadline = time.monotonic() + self._patience
        pool = self._storages.map
        try:
            addresses, lengths = tcp_frames.receive_request(stream, deadline)
            pool.resolve(addresses, lengths)
        except KVRailError as error:
            tcp_frames.send_verdict(stream, error, deadline)
            return False
        tcp_frames.send_verdict(stream, None, deadline)
        self._mover.send(stream, addresses, lengths, pool, deadline)
        return True


def _listen(context: Context) -> socket.socket:
    host, port, failure = context.hosts.bind, 0, None
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in candidate_ports(context.settings):
        try:
            return socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            failure = error
    raise CannotListen(f"cannot listen on {Address(host, port)}: {failure}") from failure
