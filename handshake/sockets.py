"""What both ends of the control plane set on their ZMQ sockets."""

from typing import NamedTuple, Self

import zmq
from zmq.utils import z85

from .messages import MAX_FRAME_BYTES
from .secret import Secret

# libzmq's own thread answers heartbeats, so a busy interpreter does not look dead.
_HEARTBEAT_MS = 2_000
_SILENCE_MS = 20_000


class KeyPair(NamedTuple):
    public: bytes
    private: bytes

    @classmethod
    def of(cls, secret: Secret, side: str) -> Self:
        private = z85.encode(secret.derive(f"curve {side}"))
        return cls(zmq.curve_public(private), private)


def secure_socket(context: zmq.Context, kind: int, keys: KeyPair, host: str) -> zmq.Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = ":" in host
    socket.curve_publickey, socket.curve_secretkey = keys
    # CURVE adds 33 bytes to a frame.
    socket.maxmsgsize = MAX_FRAME_BYTES + 64
    socket.heartbeat_ivl = _HEARTBEAT_MS
    socket.heartbeat_timeout = _SILENCE_MS
    return socket


def has_input(socket: zmq.Socket) -> bool:
    """Unlike `poll`, this keeps the GIL, which a busy engine may not hand back for 5 ms."""
    return bool(int(socket.get(zmq.EVENTS)) & zmq.POLLIN)
