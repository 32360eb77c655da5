"""A TCP relay on loopback that can stall, corrupt or drop what passes through it.

An engine that binds 127.0.0.1 and advertises 127.0.0.2 is reached only through its relays.
"""

import socket
import threading
from contextlib import closing, contextmanager, suppress

from tests.support.bare import Producer
from tests.support.servers import free_port

_BOUND, _ADVERTISED = "127.0.0.1", "127.0.0.2"
# Anything shorter may be a handshake or a frame's header.
_PAYLOAD_BYTES = 1024


class Relay:
    def __init__(self, port):
        self._port = port
        self._meddlers = {}
        self._connections = set()
        self._listener = socket.create_server((_ADVERTISED, port))
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    @contextmanager
    def stalling(self, *, requests=False):
        """Holds back replies part-way, or whole requests. Yields an event, set once it does."""
        stalled, over = threading.Event(), threading.Event()
        passed = 0

        def stall(data):
            nonlocal passed
            if requests or passed > _PAYLOAD_BYTES:
                stalled.set()
                over.wait()
            passed += len(data)

        with self._meddling("requests" if requests else "replies", stall):
            try:
                yield stalled
            finally:
                over.set()

    def corrupting(self, *, times=None):
        """Flips one bit in each stretch of a reply's payload, or in the first `times` of them."""

        def flip(data):
            nonlocal times
            if len(data) > _PAYLOAD_BYTES and times != 0:
                data[len(data) // 2] ^= 0x40
                times = times and times - 1

        return self._meddling("replies", flip)

    def drop_connections(self):
        for connection in list(self._connections):
            _shut(connection)

    def close(self):
        _shut(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.drop_connections()

    @contextmanager
    def _meddling(self, direction, meddler):
        self._meddlers[direction] = meddler
        try:
            yield
        finally:
            del self._meddlers[direction]

    def _accept(self):
        with suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(caller,), daemon=True).start()

    def _serve(self, caller):
        with suppress(OSError), caller, socket.create_connection((_BOUND, self._port)) as engine:
            self._connections.add(caller)
            back = threading.Thread(target=self._pump, args=(engine, caller, "replies"))
            back.start()
            self._pump(caller, engine, "requests")
            back.join()
            self._connections.remove(caller)

    def _pump(self, source, sink, direction):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := bytearray(source.recv(16 << 10)):
                if meddler := self._meddlers.get(direction):
                    meddler(data)
                sink.sendall(data)
        _shut(source)
        _shut(sink)


class Relays:
    """For an engine of one rank with these `settings`. `data` carries its TCP reads."""

    def __init__(self):
        first = _three_free_ports()
        self._ports = range(first, first + 3)
        self.settings = {
            "bind_host": _BOUND,
            "advertise_host": _ADVERTISED,
            "port": first,
            "port_range": [first, first + 2],
        }
        self.open()

    def open(self):
        self._relays = [Relay(port) for port in self._ports]
        self.control, self.data, _ = self._relays

    def close(self):
        while self._relays:
            self._relays.pop().close()


@contextmanager
def relayed_producer(**options):
    with closing(Relays()) as relays, Producer(**options, **relays.settings) as producer:
        yield producer, relays


def _three_free_ports():
    while True:
        first = free_port()
        with suppress(OSError):
            for port in range(first, first + 3):
                socket.create_server((_BOUND, port)).close()
                socket.create_server((_ADVERTISED, port)).close()
            return first


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
