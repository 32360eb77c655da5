"""The TCP data protocol, written down a second time to test the C code against."""

import socket
import struct
from array import array
from contextlib import closing, contextmanager

import numpy as np

from kvrail.core import wire
from kvrail.core.memory import AddressMap, Lattice, Pieces
from kvrail.handshake.messages import Refusal
from kvrail.transfer import _native
from kvrail.transfer.transports.tcp_server import prepare_for_data

MAX_PIECES = 1 << 16
ACCEPTED = bytes(4)


def request(*ranges):
    return struct.pack("<I", len(ranges)) + np.array(ranges, "<i8").T.tobytes()


def receive(connection, size):
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("hung up")
        data += more
    return data


def receive_request(connection):
    """(address, length) of each piece."""
    (count,) = struct.unpack("<I", receive(connection, 4))
    return np.frombuffer(receive(connection, 16 * count), "<i8").reshape(2, -1).T.tolist()


def receive_verdict(connection):
    (size,) = struct.unpack("<I", receive(connection, 4))
    return wire.unpack(receive(connection, size), Refusal) if size else None


def map_of(*arrays):
    return AddressMap([(each.ctypes.data, each.nbytes) for each in arrays], "a test")


def lattice_of(*pieces):
    """Each is (source, destination, length)."""
    return Lattice.of(Pieces(*np.array(pieces).T))


@contextmanager
def connected(count=1, buffer_bytes=None):
    """Pairs of sockets: one end prepared for the C code, and a plain one."""
    pairs = []
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            if buffer_bytes:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_bytes)
            for _ in range(count):
                ours = socket.create_connection(listener.getsockname())
                pairs.append((ours, listener.accept()[0]))
                pairs[-1][1].settimeout(30)
                prepare_for_data(ours)
                if buffer_bytes:
                    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer_bytes)
        yield pairs
    finally:
        for pair in pairs:
            for end in pair:
                end.close()


@contextmanager
def reader_and_peers(count=1, staging=None, buffer_bytes=None):
    """A native reader, and the far end of each of its connections."""
    with connected(count, buffer_bytes) as pairs:
        sockets = array("q", [ours.fileno() for ours, _ in pairs])
        with closing(_native.Reader(sockets, staging)) as reader:
            yield reader, [theirs for _, theirs in pairs]
