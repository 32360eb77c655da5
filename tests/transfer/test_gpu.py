"""The copy kernel and the transports on a real GPU."""

import os
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import torch

from kvrail.core.errors import KVRailError, OutOfBounds, TransportUnavailable
from kvrail.core.memory import STORAGE_BITS, AddressMap, Lattice, Pieces
from kvrail.core.settings import MIB
from kvrail.preflight.bench.cases import PAGES, Case
from kvrail.preflight.bench.contender import Setup
from kvrail.preflight.bench.ours import OurReading, OurServing
from kvrail.preflight.bench.pools import Pool
from kvrail.preflight.bench.station import Station
from kvrail.transfer.copier import ZEROS, Copier
from tests.support.engines import assert_moved, open_engine, paged_cache
from tests.support.waiting import eventually

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda:0")


@pytest.fixture
def copier():
    with closing(Copier(GPU, capacity=100)) as copier:
        yield copier


def noise(size):
    data = torch.randint(1, 256, (size,), dtype=torch.uint8, device=GPU)
    torch.cuda.synchronize()
    return data


def map_of(tensor):
    return AddressMap([(tensor.data_ptr(), len(tensor))], "a test")


@pytest.mark.parametrize("unit", [1, 2, 16])
@pytest.mark.parametrize("longest", [40, 5000, 100_000])
def test_the_kernel_copies_what_slicing_copies(copier, unit, longest):
    random = np.random.default_rng(longest)
    length = random.integers(1, longest // unit, 250) * unit
    length[7] = 3 * MIB
    gaps = random.integers(0, 9, 250) * unit
    destination = np.cumsum(length + gaps) - length
    size = int(destination[-1] + length[-1]) + 64
    pieces = Pieces(random.integers(0, (size - length) // unit) * unit, destination, length)
    source, target = noise(size), noise(size)
    expected = target.clone()
    for theirs, ours, count in zip(*(array.tolist() for array in pieces), strict=True):
        expected[ours : ours + count] = source[theirs : theirs + count]
    torch.cuda.synchronize()
    copier.copy(pieces, map_of(source), map_of(target))
    assert torch.equal(target, expected)


@pytest.mark.parametrize(
    "corrupt",
    [
        (0, 4090, 16),
        (4090, 64, 16),
        (0, 1 << STORAGE_BITS, 16),
        (1 << STORAGE_BITS, 64, 16),
        (0, -16, 16),
        (0, 64, -16),
        (0, 64, 1 << 62),
    ],
)
def test_a_corrupt_piece_is_skipped_and_counted(copier, corrupt):
    source, around = noise(4096), noise(3 * 4096)
    expected = around.clone()
    expected[4096:4128] = source[:32]
    torch.cuda.synchronize()
    pools = map_of(source), map_of(around[4096:8192])
    with pytest.raises(OutOfBounds, match="skipped 2 pieces"):
        copier.copy(Pieces(*np.array([corrupt, (0, 0, 32), corrupt]).T), *pools)
    assert torch.equal(around, expected)
    copier.copy(Pieces(*np.array([(0, 0, 32)]).T), *pools)


def test_a_lattice_is_copied_like_its_pieces(copier):
    rows = Pieces(*np.array([(0, 20_000, 0), (30_000, 0, 0), (10_000, 40_000, 0)]).T)
    columns = Pieces(*np.array([(0, 4096, 1024), (2048, 0, 777)]).T)
    lattice = Lattice(rows, columns, Pieces(*np.array([(5, 50_000, 9), (64, 60_000, 32)]).T))
    source, target = noise(65_536), noise(65_536)
    expected = target.clone()
    for theirs, ours, count in zip(*(array.tolist() for array in lattice.pieces()), strict=True):
        expected[ours : ours + count] = source[theirs : theirs + count]
    torch.cuda.synchronize()
    copier.start(lattice, map_of(source), map_of(target))
    copier.wait()
    assert torch.equal(target, expected)


def test_the_kernel_writes_zeros(copier):
    target = noise(100_000)
    copier.copy(Pieces(*np.array([(0, 16, 64_000), (0, 70_001, 7)]).T), ZEROS, map_of(target))
    zeros = [*range(16, 64_016), *range(70_001, 70_008)]
    assert (target == 0).nonzero().flatten().tolist() == zeros


@pytest.mark.parametrize("staging_bytes", [8 * MIB, 256 * MIB])
@pytest.mark.parametrize(("theirs", "ours"), [(GPU, GPU), ("cpu", GPU), (GPU, "cpu")])
@pytest.mark.parametrize(("blocks", "content"), [(3000, 256), (100, 8192)])
def test_tcp_stages_gpu_memory_within_its_budget(theirs, ours, staging_bytes, blocks, content):
    shape, filled = {"blocks": blocks, "content": content}, range(blocks - 10)
    source = paged_cache(seed=1, device=theirs, **shape)
    destination, ids = paged_cache(device=ours, **shape), torch.randperm(blocks)[10:].tolist()
    settings = {"staging_bytes": staging_bytes, "verify": "all"}
    with open_engine(theirs, **settings) as server, open_engine(ours, **settings) as reader:
        server.register(source)
        reader.register(destination)
        reader.read(reader.connect(server.address), ids, filled)
        pinned = [e._cache.node.transports["tcp"].mover.pinned_bytes for e in (server, reader)]
    assert 0 < max(pinned) <= staging_bytes
    assert_moved(source, ids, destination, filled)


def test_within_one_process_auto_takes_tcp_and_forced_ipc_says_why():
    with open_engine(GPU, transport="auto") as server:
        server.register(paged_cache(seed=1, device=GPU))
        with open_engine(GPU, transport="auto") as reader:
            reader.register(paged_cache(device=GPU))
            assert reader.read(reader.connect(server.address), [1], [2]).transport != "cuda_ipc"
        with open_engine(GPU, transport="cuda_ipc") as reader:
            reader.register(paged_cache(device=GPU))
            with pytest.raises(TransportUnavailable, match="this very process"):
                reader.connect(server.address)


def test_a_reader_outlives_a_peer_killed_during_its_read_and_lets_go_of_its_memory():
    case, setup = Case("256k", 1024, requests=64), Setup("cuda_ipc", os.urandom(16).hex().encode())
    page, blocks = PAGES[case.page], case.pool_blocks
    pool, requests = Pool(page, blocks, GPU, filled=False), case.draw(0, blocks)
    with closing(Station()) as server:
        server.call("allocate", page, blocks, str(GPU), True)
        card = server.call("serve", OurServing, setup)
        with closing(OurReading(pool, setup, card)) as reading:
            offer = server.call("offer", case, requests)
            reading.read(case, requests, offer)
            assert reading.label == "cuda_ipc"
            assert pool.holds(requests, case.tokens)
            free_with_peer = torch.cuda.mem_get_info()[0]

            def read_on():
                deadline = time.monotonic() + 60
                while time.monotonic() < deadline:
                    reading.read(case, requests, offer)

            threading.Timer(0.3, server._process.kill).start()
            with pytest.raises(KVRailError, match="peer_unreachable"):
                read_on()
            assert pool.holds(requests, case.tokens)
            freed = free_with_peer + 0.9 * pool.memory.nbytes
            assert eventually(lambda: torch.cuda.mem_get_info()[0] > freed)
