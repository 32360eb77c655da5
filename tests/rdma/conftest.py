from typing import NamedTuple

import pytest

from tests.rdma.sides import Side
from tests.support.guests import Process
from tests.support.waiting import eventually


class Pair(NamedTuple):
    server: Process
    reader: Process


@pytest.fixture
def connected(nodes):
    """Makes an engine on each node. Whatever the test did, closing them must leave nothing."""
    pairs = []

    def connect(server=None, reader=None, **both):
        pair = Pair(
            nodes[0].start(Side, nodes[0].host, 1, **both, **server or {}),
            nodes[1].start(Side, nodes[1].host, 2, **both, **reader or {}),
        )
        pairs.append(pair)
        pair.reader.connect(pair.server.address())
        return pair

    yield connect
    for server, reader in pairs:
        assert reader.shut() == []
        assert reader.kernel_objects() == {}
        if not server.killed:
            assert eventually(lambda server=server: "qp" not in server.kernel_objects(), 60)
            assert server.shut() == []
            assert server.kernel_objects() == {}
