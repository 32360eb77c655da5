"""The ways in which pieces are regrouped must keep every byte, in order."""

import numpy as np
import pytest

from kvrail.core.errors import OutOfBounds
from kvrail.core.memory import AddressMap, Pieces

POOL = AddressMap([(1 << 20, 1 << 30)], "a test")


def draw(seed):
    random = np.random.default_rng(seed)
    count = random.integers(1, 30)
    length = random.choice([1, 7, 512, 1024, 5000, 20_000], count)
    return Pieces(*random.integers(1 << 29, size=(2, count)), length)


def every_byte(parts):
    source, destination, length = Pieces.join(list(parts))
    assert (length > 0).all()
    sides = source, destination
    return [np.concatenate([*map(np.arange, side, side + length)]).tolist() for side in sides]


@pytest.mark.parametrize("seed", range(20))
def test_batches(seed):
    pieces = draw(seed)
    batches = list(pieces.batches(3000, 4))
    assert every_byte(batches) == every_byte([pieces])
    assert all(batch.total_bytes <= 3000 and 0 < batch.size <= 4 for batch in batches)


@pytest.mark.parametrize(
    ("address", "length"), [(-1, 1), (1 << 44, 1), (0, 0), (0, -1), (1, 1 << 30), (8, 2**63 - 1)]
)
def test_a_range_outside_the_pool_has_no_pointer(address, length):
    with pytest.raises(OutOfBounds):
        POOL.resolve(np.array([0, address]), np.array([1, length]))
