"""The engine over real verbs, between two nodes."""

import pytest

from tests.rdma.sides import BLOCK_BYTES

pytestmark = [pytest.mark.verbs, pytest.mark.timeout(1200)]


def test_both_rails_carry_a_paged_cache(nodes, connected):
    server, reader = connected()
    receipt = reader.read(48)
    assert (receipt.transport, receipt.bytes) == ("rdma", 48 * BLOCK_BYTES)
    assert len(receipt.rails) == len(nodes[1].rails)
    assert sum(receipt.rails.values()) == receipt.bytes
    assert server.kernel_objects()["qp"] == len(receipt.rails)
    assert reader.kernel_objects()["mr"] == len(reader.status()["regions"])
    print(receipt, reader.status())
