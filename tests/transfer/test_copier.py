"""The copier, both on a GPU and over the fake driver."""

from contextlib import closing

import numpy as np
import pytest
import torch

from kvrail.core.errors import CudaFailure, OutOfBounds
from kvrail.core.memory import STORAGE_BITS, AddressMap, Lattice, Pieces
from kvrail.core.settings import MIB
from kvrail.transfer import _native
from kvrail.transfer.copier import ZEROS, Copier, Kernel
from tests.support.tcp_frames import lattice_of


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "real":
        return torch.device("cuda:0")
    request.getfixturevalue("fake_gpu")
    return torch.device("cpu")


@pytest.fixture
def copier(device):
    with closing(Copier(device, capacity=100)) as copier:
        yield copier


def settled(tensor):
    if tensor.is_cuda:
        torch.cuda.synchronize()
    return tensor


def noise(size, device):
    return settled(torch.randint(1, 256, (size,), dtype=torch.uint8, device=device))


def map_of(tensor):
    return AddressMap([(tensor.data_ptr(), len(tensor))], "a test")


def by_slicing(lattice, source, target):
    expected = target.clone()
    for theirs, ours, count in zip(*(array.tolist() for array in lattice.pieces()), strict=True):
        expected[ours : ours + count] = source[theirs : theirs + count]
    return settled(expected)


@pytest.mark.parametrize("unit", [1, 2, 16])
@pytest.mark.parametrize("longest", [40, 5000, 100_000])
def test_the_kernel_copies_what_slicing_copies(copier, device, unit, longest):
    random = np.random.default_rng(longest)
    length = random.integers(1, longest // unit, 250) * unit
    length[7] = 3 * MIB
    gaps = random.integers(0, 9, 250) * unit
    destination = np.cumsum(length + gaps) - length
    size = int(destination[-1] + length[-1]) + 64
    pieces = Pieces(random.integers(0, (size - length) // unit) * unit, destination, length)
    source, target = noise(size, device), noise(size, device)
    expected = by_slicing(Lattice.of(pieces), source, target)
    copier.copy(Lattice.of(pieces), map_of(source), map_of(target))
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
def test_a_corrupt_piece_is_skipped_and_counted(copier, device, corrupt):
    source, around = noise(4096, device), noise(3 * 4096, device)
    expected = by_slicing(lattice_of((0, 4096, 32)), source, around)
    pools = map_of(source), map_of(around[4096:8192])
    with pytest.raises(OutOfBounds, match="skipped 2 pieces"):
        copier.copy(lattice_of(corrupt, (0, 0, 32), corrupt), *pools)
    assert torch.equal(around, expected)
    copier.copy(lattice_of((0, 0, 32)), *pools)


@pytest.mark.parametrize("longest", [1024, MIB])
def test_a_lattice_is_copied_like_its_pieces(copier, device, longest):
    rows = lattice_of((0, 2 * MIB, 0), (30_000, 0, 0), (10_000, 4 * MIB, 0)).rest
    small = [(2048 + n, 1000 * n, 777) for n in range(30)]
    columns = lattice_of((0, 40_960, longest), *small).rest
    lattice = Lattice(rows, columns, lattice_of((5, 6 * MIB, 9), (64, 7 * MIB, 32)).rest)
    source, target = noise(8 * MIB, device), noise(8 * MIB, device)
    expected = by_slicing(lattice, source, target)
    copier.copy(lattice, map_of(source), map_of(target))
    assert torch.equal(target, expected)


def test_the_kernel_writes_zeros(copier, device):
    target = noise(100_000, device)
    copier.copy(lattice_of((0, 16, 64_000), (0, 70_001, 7)), ZEROS, map_of(target))
    zeros = [*range(16, 64_016), *range(70_001, 70_008)]
    assert (target == 0).nonzero().flatten().tolist() == zeros


@pytest.mark.parametrize("most_pieces", [1, 100])
def test_more_copies_can_be_started_than_the_copier_has_room_for(copier, device, most_pieces):
    """It runs out of events first, or of memory for work lists."""
    counts = np.random.default_rng(0).integers(most_pieces, size=1000) + 1
    source, target = (noise(16 * int(counts.sum()), device) for _ in range(2))
    for at in np.split(16 * np.arange(counts.sum()), np.cumsum(counts)[:-1]):
        pieces = Pieces(at, at, np.full(len(at), 16))
        mark = copier.start(Lattice.of(pieces), map_of(source), map_of(target))
    assert copier.reached(mark, 30)
    assert torch.equal(target, source)


def test_a_skipped_piece_spoils_every_copy_that_is_not_yet_believed(copier, device):
    pool = map_of(memory := noise(64, device))
    marks = [copier.start(lattice_of((0, 32, n)), pool, pool) for n in (8, 64, 16)]
    for mark in reversed(marks):
        with pytest.raises(OutOfBounds):
            copier.reached(mark, 30)
    with pytest.raises(OutOfBounds):
        copier.wait()
    assert copier.reached(copier.start(lattice_of((0, 32, 32)), pool, pool), 30)
    assert torch.equal(memory[:32], memory[32:])


def test_a_missing_driver_is_named():
    with pytest.raises(CudaFailure, match=r"cannot be loaded.*libnothing"):
        _native.Copier(Kernel("libnothing.so", 1, 1, 1, 0), 1)
    with pytest.raises(CudaFailure, match="lacks cu"):
        _native.Copier(Kernel("libc.so.6", 1, 1, 1, 0), 1)
