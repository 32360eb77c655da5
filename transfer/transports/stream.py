"""A TCP connection that moves scattered memory with no Python work for each piece.

`socket.sendmsg` wants an object for each buffer, so this calls libc with arrays of iovecs.
"""

import ctypes
import errno
import os
import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ...core.memory import Int64s

_IOV_MAX = 1024
# How often a blocked call looks at its deadline.
_SLICE = struct.pack("ll", 0, 100_000)
# A peer that vanishes without a word is noticed within a minute.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


class _Header(ctypes.Structure):
    """struct msghdr"""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_length", ctypes.c_uint32),
        ("vectors", ctypes.c_void_p),
        ("vector_count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_length", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


_libc = ctypes.CDLL(None, use_errno=True)
for _call in (_libc.sendmsg, _libc.recvmsg):
    _call.argtypes = (ctypes.c_int, ctypes.POINTER(_Header), ctypes.c_int)
    _call.restype = ctypes.c_ssize_t


class Stream:
    """Raises `TimeoutError` at a deadline and another `OSError` when the connection breaks."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, _SLICE)
        self._input = select.poll()
        self._input.register(connection, select.POLLIN)

    def has_input(self) -> bool:
        return bool(self._input.poll(0))

    def wait_for_input(self, deadline: float | None = None) -> None:
        seconds = None if deadline is None else max(deadline - time.monotonic(), 0)
        if not self._input.poll(seconds and 1000 * seconds):
            raise TimeoutError("the deadline passed")

    def send(self, data: bytes | memoryview, deadline: float) -> None:
        rest = memoryview(data)
        while rest := rest[_patiently(self._socket.send, rest, socket.MSG_NOSIGNAL, deadline) :]:
            _check(deadline)

    def receive(self, size: int, deadline: float) -> bytearray:
        data = bytearray(size)
        self.receive_into(memoryview(data), deadline)
        return data

    def receive_into(self, rest: memoryview, deadline: float) -> None:
        def receive(view: memoryview, flags: int) -> int:
            return self._socket.recv_into(view, 0, flags)

        while rest and (rest := rest[_patiently(receive, rest, socket.MSG_WAITALL, deadline) :]):
            _check(deadline)

    def send_from(self, pointers: Int64s, lengths: Int64s, deadline: float) -> None:
        self._move(_libc.sendmsg, socket.MSG_NOSIGNAL, pointers, lengths, deadline)

    def receive_at(self, pointers: Int64s, lengths: Int64s, deadline: float) -> None:
        self._move(_libc.recvmsg, socket.MSG_WAITALL, pointers, lengths, deadline)

    def interrupt(self) -> None:
        """Make any call fail at once. Safe from other threads."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _move(
        self,
        call: Callable[..., int],
        flags: int,
        pointers: Int64s,
        lengths: Int64s,
        deadline: float,
    ) -> None:
        vectors = np.column_stack((pointers, lengths))
        ends = np.cumsum(lengths)
        start, header = vectors.ctypes.data, _Header()
        first = moved = 0
        while True:
            header.vectors = start + first * vectors.strides[0]
            header.vector_count = min(len(vectors) - first, _IOV_MAX)
            count = call(self._socket.fileno(), header, flags)
            if count == 0:
                raise ConnectionError("the peer closed the connection")
            if count < 0 and (code := ctypes.get_errno()) not in (errno.EAGAIN, errno.EINTR):
                raise OSError(code, os.strerror(code))
            moved += max(count, 0)
            if moved == ends[-1]:
                return
            _check(deadline)
            first = int(ends.searchsorted(moved, "right"))
            left = ends[first] - moved
            vectors[first] = pointers[first] + lengths[first] - left, left


def _patiently(
    call: Callable[[memoryview, int], int], view: memoryview, flags: int, deadline: float
) -> int:
    while True:
        try:
            if count := call(view, flags):
                return count
            raise ConnectionError("the peer closed the connection")
        except BlockingIOError:
            _check(deadline)


def _check(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise TimeoutError("the deadline passed")
