"""The native reader, against peers that are played by the test."""

import os
import signal
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from kvrail.core.errors import BadMessage, OutOfBounds
from kvrail.core.memory import STORAGE_BITS, Lattice, Pieces
from kvrail.core.settings import MIB
from tests.support.tcp_frames import (
    ACCEPTED,
    lattice_of,
    map_of,
    reader_and_peers,
    receive_request,
)


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as executor:
        yield executor.submit


def soon():
    return time.monotonic() + 30


def noise(size):
    return np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)


def answer(connection, memory, before_reply=lambda: None):
    """As release 0.1 does, one request after another. Returns the bytes that it sent."""
    sent = 0
    with suppress(OSError):
        while True:
            ranges = receive_request(connection)
            before_reply()
            data = b"".join(memory.data[at : at + length] for at, length in ranges)
            connection.sendall(ACCEPTED + data)
            sent += len(data)
    return sent


def test_a_lattice_is_read_like_its_pieces(background):
    rows = Pieces(*np.array([(0, 8 * MIB, 0), (8 * MIB, 1 << STORAGE_BITS, 0)]).T)
    columns = Pieces(*np.array([(7, 3 * MIB + 1, 4 * MIB + 5), (5 * MIB, 0, 777)]).T)
    lattice = Lattice(rows, columns, lattice_of((5, 50, 9), (64, MIB, 6 * MIB)).rest)
    source, pools = noise(16 * MIB), np.zeros((2, 16 * MIB), np.uint8)
    expected = pools.copy()
    for theirs, ours, length in zip(*lattice.pieces(), strict=True):
        storage, offset = divmod(ours, 1 << STORAGE_BITS)
        expected[storage, offset : offset + length] = source[theirs : theirs + length]
    with reader_and_peers(3) as (reader, peers):
        for peer in peers:
            background(answer, peer, source)
        assert reader.read(lattice, map_of(*pools), soon()) == b""
    assert np.array_equal(pools, expected)


def test_a_slow_stream_gets_less_of_the_read(background):
    source, pool = noise(64 * MIB), np.zeros(64 * MIB, np.uint8)

    def until_the_other_has_done_the_rest():
        while not np.array_equal(pool[-64:], source[-64:]):
            time.sleep(0.01)

    with reader_and_peers(2) as (reader, (fast, slow)):
        sent = background(answer, fast, source)
        background(answer, slow, source, until_the_other_has_done_the_rest)
        reader.read(lattice_of((0, 0, len(pool))), map_of(pool), soon())
        fast.shutdown(0)
        assert sent.result() >= 48 * MIB
    assert np.array_equal(pool, source)


@pytest.mark.parametrize(("mebibytes", "streams"), [(1, 1), (64, 2)])
def test_a_read_wakes_only_as_many_streams_as_can_help(background, mebibytes, streams):
    pool = np.zeros(mebibytes * MIB, np.uint8)

    def on_one_cpu():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with reader_and_peers(8) as (reader, peers):
            with pytest.raises(TimeoutError):
                reader.read(lattice_of((0, 0, len(pool))), map_of(pool), time.monotonic() + 0.5)
            return sum(bool(peer.recv(1)) for peer in peers)

    assert background(on_one_cpu).result() == streams


def test_a_request_that_is_sent_ahead_cannot_block_the_reply(background):
    """Each is far larger than the sockets' buffers, and the peer reads none while it replies."""
    count = 50_000
    source, pool = noise(512 * count), np.zeros((count, 512), np.uint8)
    at = np.arange(count) * 512
    with reader_and_peers(buffer_bytes=4096) as (reader, (peer,)):
        background(answer, peer, source)
        reader.read(Lattice.of(Pieces(at[::-1], at, np.full(count, 512))), map_of(pool), soon())
    assert np.array_equal(pool, source.reshape(count, 512)[::-1])


@pytest.mark.parametrize(
    "stray", [(0, 4090, 16), (0, -16, 16), (0, 1 << 44, 1), (0, 0, 0), (0, 64, -1), (0, 8, 1 << 62)]
)
def test_a_destination_outside_the_pool_is_never_asked_for(stray):
    pool = np.zeros(4096, np.uint8)
    with reader_and_peers() as (reader, (peer,)):
        with pytest.raises(OutOfBounds, match="outside this engine's registered memory"):
            reader.read(lattice_of((0, 0, 8), stray), map_of(pool), soon())
        assert peer.recv(1) == b""


def test_a_refusal_is_passed_on_and_an_oversized_one_is_not_waited_for():
    pool = np.zeros(8, np.uint8)
    with reader_and_peers() as (reader, (peer,)):
        peer.sendall(struct.pack("<I", 2) + b"no")
        assert reader.read(lattice_of((0, 0, 8)), map_of(pool), soon()) == b"no"
    with reader_and_peers() as (reader, (peer,)):
        peer.sendall(struct.pack("<I", 2**32 - 1))
        with pytest.raises(BadMessage, match="over the limit"):
            reader.read(lattice_of((0, 0, 8)), map_of(pool), soon())


def test_one_broken_stream_ends_the_others_and_every_later_read(background):
    pool = np.zeros(32 * MIB, np.uint8)
    with reader_and_peers(2) as (reader, peers):
        reading = background(reader.read, lattice_of((0, 0, len(pool))), map_of(pool), soon() + 600)
        for peer in peers:
            receive_request(peer)
        with pytest.raises(RuntimeError, match="another thread"):
            reader.close()
        peers[1].close()
        with pytest.raises(ConnectionError):
            reading.result(30)
        with pytest.raises(ConnectionError):
            reader.read(lattice_of((0, 0, 8)), map_of(pool), soon())
    with pytest.raises(RuntimeError, match="closed"):
        reader.read(lattice_of((0, 0, 8)), map_of(pool), soon())


def test_a_peer_that_trickles_meets_the_deadline(background):
    pool = np.zeros(MIB, np.uint8)

    def trickle(peer):
        peer.sendall(ACCEPTED)
        while True:
            peer.sendall(b"x")
            time.sleep(0.01)

    with reader_and_peers() as (reader, (peer,)):
        background(trickle, peer)
        with pytest.raises(TimeoutError):
            reader.read(lattice_of((0, 0, MIB)), map_of(pool), time.monotonic() + 0.2)


def test_ctrl_c_ends_a_read():
    pool = np.zeros(8, np.uint8)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with reader_and_peers() as (reader, _):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            with pytest.raises(KeyboardInterrupt):
                reader.read(lattice_of((0, 0, 8)), map_of(pool), soon() + 600)
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize(
    "pieces",
    [
        Pieces(*np.zeros((3, 2), np.int32)),
        Pieces(*np.zeros((3, 2), np.float64)),
        Pieces(*np.zeros((3, 2, 2), np.int64)),
        Pieces(np.arange(2), np.arange(3), np.arange(3)),
        [np.arange(2)] * 3,
    ],
)
def test_arrays_of_another_kind_are_refused(pieces):
    pool = np.zeros(8, np.uint8)
    with reader_and_peers() as (reader, _), pytest.raises((TypeError, ValueError)):
        reader.read(Lattice.of(pieces), map_of(pool), soon())
