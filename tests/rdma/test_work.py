"""Batches and covering ranges move the bytes that the pieces name, and no others."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrail.core.errors import BadMessage
from kvrail.core.memory import AddressMap, Lattice, Pieces
from kvrail.rdma.covering import Covering, may_be_covered
from kvrail.rdma.keys import KeyMap, Keys, Pool
from kvrail.rdma.work import ArrayWork
from kvrail.transfer.transports.rdma_buffers import copy_with_numpy

SIZE = 1 << 21
SOURCE = np.random.default_rng(0).integers(1, 256, SIZE, np.uint8)

seeds = st.integers(0, 2**32)
seams = st.lists(st.integers(1, SIZE - 1), max_size=4, unique=True).map(lambda s: [0, *sorted(s)])


def random_pieces(seed, count, lengths):
    """The sources may overlap, as those of replicated heads do."""
    random = np.random.default_rng(seed)
    length = random.choice(lengths, count)
    length = length[np.cumsum(length) <= SIZE]
    return Pieces(random.integers(0, SIZE - length + 1), np.cumsum(length) - length, length)


def copy(pieces, source, destination):
    for here, there, length in zip(*(array.tolist() for array in pieces), strict=True):
        destination[there : there + length] = source[here : here + length]
    return destination


def pool(offsets):
    """As with dma-buf, each region's addresses start afresh. Its key is its number."""
    keys = Keys(offsets, {"nic": [(64, key) for key in range(len(offsets))]})
    return Pool(AddressMap([(0, SIZE)], "memory"), KeyMap({0: keys}, ["nic"]))


def as_a_nic_would(offsets, addresses, keys, lengths):
    starts = np.array(offsets)[keys] + addresses - 64
    assert (addresses >= 64).all()
    assert (starts + lengths <= np.array([*offsets[1:], SIZE])[keys]).all()
    return starts


@given(seeds, st.integers(1, 600), seams, seams, st.integers(1, 4), st.sampled_from([3, 500]))
@settings(max_examples=30, deadline=None)
def test_batches_stay_within_regions_and_limits(seed, count, remote, local, rails, max_count):
    pieces = random_pieces(seed, count, [1, 512, 4096, 700_000] if count < 20 else [1, 3000])
    work = ArrayWork(
        Lattice.of(pieces), pool(remote), pool(local), rails=rails, max_count=max_count
    )
    cache = np.zeros(SIZE, np.uint8)
    for batch in work.waiting:
        reads = work.reads(batch, "nic", "nic")
        assert 0 < batch.requests == len(reads.length) <= max_count
        assert batch.size == reads.length.sum()
        source = as_a_nic_would(remote, reads.remote_address, reads.remote_key, reads.length)
        target = as_a_nic_would(local, reads.local_address, reads.local_key, reads.length)
        copy(Pieces(source, target, reads.length), SOURCE, cache)
    assert sum(batch.size for batch in work.waiting) == work.unfinished == pieces.total_bytes
    assert np.array_equal(cache, copy(pieces, SOURCE, np.zeros(SIZE, np.uint8)))


def random_lattice(seed):
    """Blocks of 16 KiB, from each of which the same few cells are wanted, and loose pieces."""
    random = np.random.default_rng(seed)
    cell, blocks = int(random.choice([7, 64, 256])), random.permutation(SIZE >> 16)[:20]
    cells = random.permutation(48)[:30]
    rows = Pieces(cells * 300 + cells // 24 * SIZE // 2, np.arange(30) * cell, cells * 0)
    columns = Pieces(blocks << 14, np.arange(20) * 30 * cell, np.full(20, cell))
    loose = random_pieces(seed, random.choice([1, 1000]), [1, 7, 256, 256, 256, 1000, 4095, 4096])
    return Lattice(rows, columns, loose._replace(destination=loose.destination + 600 * cell))


@given(seeds, st.sampled_from([9_000, 300_000, 2 * SIZE]), st.booleans())
@settings(max_examples=25, deadline=None)
def test_covering_ranges_deliver_the_same_bytes(seed, buffer_bytes, factored):
    lattice = random_lattice(seed)
    pieces = lattice.pieces()
    covering = Covering(lattice if factored else Lattice.of(pieces))
    assert may_be_covered(lattice if factored else Lattice.of(pieces))
    assert covering.covers_any
    buffer, cache = np.zeros(buffer_bytes, np.uint8), np.zeros(SIZE, np.uint8)
    maps = [AddressMap([(array.ctypes.data, array.size)], "memory") for array in (buffer, cache)]
    for ranges, scatter in covering.rounds(buffer_bytes):
        reads = ranges.pieces()
        assert (reads.destination + reads.length).max() <= buffer_bytes
        assert (reads.source + reads.length).max() <= (pieces.source + pieces.length).max()
        buffer[:] = 0
        copy(reads, SOURCE, buffer)
        copy_with_numpy(scatter.pieces(), *maps)
    copy(covering.rest, SOURCE, cache)
    assert np.array_equal(cache, copy(pieces, SOURCE, np.zeros(SIZE, np.uint8)))


@pytest.mark.parametrize(
    ("count", "length", "stride"), [(100, 64, 64), (999, 8192, 8192), (999, 64, 8192)]
)
def test_few_large_or_distant_pieces_are_read_as_they_are(count, length, stride):
    starts = np.arange(count) * stride
    pieces = Pieces(starts, starts, np.full(count, length))
    for lattice in (Lattice.of(pieces), Lattice(pieces, pieces.take(slice(1)))):
        covering = Covering(lattice)
        assert (covering.covers_any, covering.rest.size) == (False, count)


@pytest.mark.parametrize("where", [0, 499, 500, 1200])
def test_one_tiny_piece_is_noticed_wherever_it_is(where):
    pieces = Pieces(*np.full((3, 1201), 4096))
    assert not may_be_covered(Lattice(pieces, pieces, pieces))
    pieces.length[where] -= 1
    assert may_be_covered(Lattice.of(pieces))
    assert may_be_covered(Lattice(pieces, pieces))


@pytest.mark.parametrize(
    "keys",
    [Keys([], {"nic": []}), Keys([0, 9, 5], {"nic": [(0, 1)] * 3}), Keys([0], {"other": [(0, 1)]})],
    ids=["no region", "out of order", "another NIC's"],
)
def test_a_peers_bad_keys_are_refused(keys):
    with pytest.raises(BadMessage):
        KeyMap({0: keys}, ["nic"])
