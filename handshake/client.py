"""The asking end of the control plane."""

import math
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import TypeVar

import zmq
from zmq.utils.monitor import recv_monitor_message

from ..core.address import Address
from ..core.errors import (
    BadMessage,
    KVRailError,
    PeerRestarted,
    PeerUnreachable,
    SecretMismatch,
)
from . import messages
from .messages import Message, Nudge, Refusal, Stale, Standings
from .secret import Secret
from .sockets import KeyPair, has_input, secure_socket

_A = TypeVar("_A", bound=Message)

_ZMQ_GREETING = b"\xff"
_KNOCK_SECONDS = 1.0

_EVENTS = (
    zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
)


class HungUp(PeerUnreachable):
    """A connection that had worked was closed. A new one may work."""


@cache
def _context(pid: int) -> zmq.Context:
    """One for each process: a context does not survive a fork."""
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 16_384)
    return context


class ControlClient:
    """One connection, for one thread at a time.

    It never reconnects: the server lets go of what it held for a connection when that ends, so
    its owner has to know. After a `fault`, close it and make another.
    """

    def __init__(self, address: Address, secret: Secret, timeout: float) -> None:
        self.address = address
        self._timeout = timeout
        self._asked = 0
        self._stage = 0
        self._fault: KVRailError | None = None
        self._news: list[Nudge | Standings] = []
        keys = KeyPair.of(secret, "client")
        self._socket = secure_socket(_context(os.getpid()), zmq.DEALER, keys, address.host)
        self._socket.curve_serverkey = KeyPair.of(secret, "server").public
        self._socket.reconnect_ivl = -1
        # A frozen peer should time out as unreachable before it looks like a refused key.
        self._socket.handshake_ivl = int(2_000 * timeout)
        # Left to itself the kernel backs off for minutes, long after a partition has healed.
        self._socket.connect_timeout = self._socket.tcp_maxrt = math.ceil(2_000 * timeout)
        self._events = self._socket.get_monitor_socket(_EVENTS)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._events, zmq.POLLIN)
        try:
            self._socket.connect(f"tcp://{address}")
        except zmq.ZMQError as error:
            self._fault = PeerUnreachable(f"cannot dial the peer: {error}", peer=address)

    def fault(self) -> KVRailError | None:
        """Why the connection is over, if it is. Waits for no answer."""
        while has_input(self._socket):
            self._receive()
        self._read_events()
        return self._fault

    def tell(self, message: Message, *, wants_news: bool = False) -> None:
        """Send without waiting, for the connection or for an answer."""
        self._asked += wants_news
        self._send(self._asked if wants_news else 0, message)

    def take_news(self) -> list[Nudge | Standings]:
        """What came, unasked or for `tell`, up to the last `fault` or `ask`."""
        news, self._news = self._news, []
        return news

    def ask(self, question: Message, expected: type[_A]) -> _A:
        (answer,) = self.ask_all([question], expected)
        if isinstance(answer, KVRailError):
            raise answer
        return answer

    def ask_all(self, questions: Sequence[Message], expected: type[_A]) -> list[_A | KVRailError]:
        """All answers in one round trip. A refusal is returned; a broken connection raises."""
        deadline = time.monotonic() + self._timeout
        numbers = range(self._asked + 1, self._asked + 1 + len(questions))
        self._asked += len(questions)
        for number, question in zip(numbers, questions, strict=True):
            self._send(number, question)
        answers: dict[int, _A | KVRailError] = {}
        while len(answers) < len(questions):
            if has_input(self._socket):
                number, answer = self._receive()
                if number in numbers:
                    answers[number] = self._checked(answer, expected)
            else:
                self._wait(deadline)
        return [answers[number] for number in numbers]

    def close(self, *, linger_ms: int = 0) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._events.close(0)
            self._socket.close(linger_ms)

    def _send(self, number: int, message: Message) -> None:
        try:
            if not self._fault:
                self._socket.send(messages.encode(number, message), zmq.NOBLOCK)
        except zmq.Again:
            self._read_events()
            self._fault = self._fault or self._unreachable("takes no messages")
        if self._fault:
            raise self._fault

    def _receive(self) -> tuple[int, Message]:
        frame = self._socket.recv()
        try:
            number, answer = messages.number_of(frame), messages.decode(frame, messages.Answer)
        except BadMessage as error:
            error.context["peer"] = str(self.address)
            self._fault = error
            return 0, Stale()
        if isinstance(answer, Stale):
            self._fault = PeerRestarted("the peer's registered memory changed", peer=self.address)
        elif isinstance(answer, Nudge | Standings):
            self._news.append(answer)
        return number, answer

    def _checked(self, answer: Message, expected: type[_A]) -> _A | KVRailError:
        if isinstance(answer, expected):
            return answer
        if isinstance(answer, Refusal):
            return answer.as_error(self.address)
        got = type(answer).__name__
        return BadMessage(f"expected {expected.__name__} and got {got}", peer=self.address)

    def _wait(self, deadline: float) -> None:
        self._read_events()
        remaining = deadline - time.monotonic()
        if remaining <= 0 and not self._fault:
            self._fault = self._unreachable(f"did not answer within {self._timeout:g} s")
        if self._fault:
            raise self._fault
        self._poller.poll(int(remaining * 1000) + 1)

    def _read_events(self) -> None:
        while not self._fault and has_input(self._events):
            event = recv_monitor_message(self._events)["event"]
            if event in (zmq.EVENT_CONNECTED, zmq.EVENT_HANDSHAKE_SUCCEEDED):
                self._stage = event
            elif self._stage == zmq.EVENT_CONNECTED:
                self._fault = self._explain_failed_key_exchange()
            elif self._stage:
                self._fault = HungUp("the peer closed the connection", peer=self.address)
            else:
                self._fault = self._unreachable("does not accept connections")

    def _explain_failed_key_exchange(self) -> KVRailError:
        """A peer that refuses our key and one that is dying both just hang up, so knock again."""
        what = "hung up during the key exchange"
        with suppress(OSError), socket.create_connection(self.address, _KNOCK_SECONDS) as knock:
            if knock.recv(1) == _ZMQ_GREETING:
                return SecretMismatch(f"the peer {what}: it has another secret", peer=self.address)
        return self._unreachable(f"{what}: it is stopping, or is not a kvrail engine")

    def _unreachable(self, what: str) -> PeerUnreachable:
        return PeerUnreachable(f"the peer {what}", peer=self.address)


class Bell:
    """Lets the thread that owns some clients sleep until they, or another thread, have news."""

    def __init__(self) -> None:
        self._descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def ring(self) -> None:
        os.eventfd_write(self._descriptor, 1)

    def wait(self, clients: Sequence[ControlClient], seconds: float) -> bool:
        """False if the time ran out. Call `fault` on each client before waiting again."""
        if any(client._news for client in clients):
            return True
        sources = [self._descriptor, *(s for c in clients for s in (c._socket, c._events))]
        milliseconds = math.ceil(max(seconds, 0) * 1000)
        ready = dict(zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], milliseconds))
        if self._descriptor in ready:
            os.eventfd_read(self._descriptor)
        return bool(ready)

    def close(self) -> None:
        os.close(self._descriptor)
