"""What the TCP data port does for callers that misbehave."""

import socket
import struct
import threading
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest

from kvrail.core import wire
from kvrail.core.errors import BadMessage
from kvrail.handshake.gate import MAX_WAITING, pass_gate
from kvrail.handshake.secret import Secret
from kvrail.transfer.transports import tcp_frames
from kvrail.transfer.transports.stream import Stream
from kvrail.transfer.transports.tcp import _Card
from tests.support.bare import Consumer, Producer
from tests.support.crowd import still_open
from tests.support.waiting import eventually

POOL_BYTES = 3 * 32 * 4096


@pytest.fixture(scope="module")
def producer():
    with Producer() as producer:
        producer.card = wire.unpack(producer._cache.node.transports["tcp"].card(), _Card)
        yield producer


def dial(producer):
    return socket.create_connection(producer.card.address, 30)


def proven(producer):
    connection = dial(producer)
    pass_gate(connection, Secret.load(), producer.card.token)
    return Stream(connection)


def request(address, length):
    return struct.pack("<Iqq", 1, address, length)


def soon():
    return time.monotonic() + 30


def test_a_request_gets_its_pieces_in_order(producer):
    pool = bytes(producer.layers["layer.0"].untyped_storage()[:64].tolist())
    with closing(proven(producer)) as stream:
        tcp_frames.send_request(stream, np.array([40, 2]), np.array([8, 5]), soon())
        assert tcp_frames.receive_verdict(stream, soon()) is None
        assert stream.receive(13, soon()) == pool[40:48] + pool[2:7]


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (struct.pack("<I", 0), "bad_message"),
        (struct.pack("<I", tcp_frames.MAX_PIECES + 1), "bad_message"),
        (request(POOL_BYTES - 1, 2), "out_of_bounds"),
        (request(0, 0), "out_of_bounds"),
        (request(8, -8), "out_of_bounds"),
        (request(-8, 8), "out_of_bounds"),
        (request(8, 2**63 - 1), "out_of_bounds"),
        (request(1 << 44, 1), "out_of_bounds"),
    ],
)
def test_a_bad_request_gets_a_refusal_and_nothing_more(producer, frame, code):
    with closing(proven(producer)) as stream:
        stream.send(frame, soon())
        assert tcp_frames.receive_verdict(stream, soon()).code == code
        with pytest.raises(ConnectionError):
            stream.receive(1, soon())


def test_an_oversized_refusal_is_not_waited_for():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(Stream(socket.create_connection(listener.getsockname()))) as stream,
        listener.accept()[0] as liar,
    ):
        liar.sendall(struct.pack("<I", 2**32 - 1))
        with pytest.raises(BadMessage, match="over the limit"):
            tcp_frames.receive_verdict(stream, soon())


@pytest.mark.parametrize("lacks", ["secret", "token"])
def test_a_caller_that_cannot_prove_itself_gets_no_byte(producer, lacks):
    secret = Secret(b"quite another secret") if lacks == "secret" else Secret.load()
    token = bytes(16) if lacks == "token" else producer.card.token
    with dial(producer) as connection, pytest.raises(ConnectionError, match="hung up"):
        pass_gate(connection, secret, token)


def test_strangers_get_no_thread_and_few_descriptors(producer, monkeypatch):
    monkeypatch.setattr("kvrail.handshake.gate._PATIENCE_SECONDS", 600)
    threads = threading.active_count()
    with ExitStack() as stack:
        strangers = [stack.enter_context(dial(producer)) for _ in range(MAX_WAITING + 50)]
        assert eventually(lambda: still_open(strangers) <= MAX_WAITING)
        assert threading.active_count() <= threads
        with Consumer() as consumer:
            assert consumer.load(producer.lease([1]), [1]).loaded
