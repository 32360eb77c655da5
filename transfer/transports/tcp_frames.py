"""The frames on a TCP data connection, once it has passed the gate. All numbers are little-endian.

request   uint32 n, then n int64 pool addresses, then n int64 lengths
reply     uint32 0, then the bytes in order; or uint32 m, then a packed `Refusal` of m bytes
"""

import struct

import numpy as np

from ...core import wire
from ...core.errors import BadMessage, KVRailError
from ...core.memory import Int64s
from ...handshake.messages import Refusal
from .stream import Stream

MAX_PIECES = 1 << 16
_MAX_REFUSAL_BYTES = 1 << 16
_COUNT = struct.Struct("<I")


def send_request(stream: Stream, addresses: Int64s, lengths: Int64s, deadline: float) -> None:
    body = np.concatenate((addresses, lengths), dtype="<i8").tobytes()
    stream.send(_COUNT.pack(len(lengths)) + body, deadline)


def receive_request(stream: Stream, deadline: float) -> tuple[Int64s, Int64s]:
    (count,) = _COUNT.unpack(stream.receive(_COUNT.size, deadline))
    if not 0 < count <= MAX_PIECES:
        raise BadMessage(f"a request for {count} pieces is outside the limits, 1 to {MAX_PIECES}")
    words = np.frombuffer(stream.receive(16 * count, deadline), "<i8")
    return words[:count], words[count:]


def send_verdict(stream: Stream, error: KVRailError | None, deadline: float) -> None:
    refusal = wire.pack(Refusal.of(error)) if error else b""
    stream.send(_COUNT.pack(len(refusal)) + refusal, deadline)


def receive_verdict(stream: Stream, deadline: float) -> Refusal | None:
    (size,) = _COUNT.unpack(stream.receive(_COUNT.size, deadline))
    if size > _MAX_REFUSAL_BYTES:
        raise BadMessage(f"a refusal of {size} bytes is over the limit of {_MAX_REFUSAL_BYTES}")
    return wire.unpack(bytes(stream.receive(size, deadline)), Refusal) if size else None
