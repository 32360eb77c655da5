"""Faults between two nodes. Each must end in the right bytes or the right code.

The `connected` fixture then checks that the kernel lists nothing of ours.
"""

import pytest

from kvrail.core.errors import KVRailError, PeerRestarted
from kvrail.core.faults import PortDown, RailUnreachable
from tests.rdma.sides import Side, set_links
from tests.support.waiting import eventually

pytestmark = [pytest.mark.verbs, pytest.mark.timeout(1200)]


@pytest.mark.parametrize(("end", "code"), [(0, "rail_unreachable"), (1, "port_down")])
def test_a_read_outlives_a_rail_which_is_taken_back(nodes, connected, end, code):
    _, reader = connected()
    node = nodes[end]
    reader.begin_read()
    set_links(node, "down", node.rails[-1:])
    assert reader.finish_read().transport == "rdma"

    *others, lost = reader.rails()
    assert all(rail["state"] == "up" for rail in others)
    assert (lost["fault"]["code"], lost["failures"]) == (code, 1)
    warning = reader.logged("WARNING")
    assert f"[kvrail:{code}] a read ended with IBV_WC_" in warning
    # Soft-RoCE gives no first error for its own port.
    assert "FLUSH" not in warning or code == "port_down"
    assert all(word in warning for word in (lost["local_gid"], lost["remote_gid"], "remote_mtu"))
    assert lost["name"] not in reader.read(64).rails

    set_links(node, "up", node.rails[-1:])
    assert eventually(lambda: lost["name"] in reader.read(32).rails, 120)
    assert reader.rails()[-1]["fault"] is None


def test_a_rail_that_is_dead_from_the_start_is_named_and_later_used(nodes, connected):
    server, reader = connected()
    set_links(nodes[0], "down", nodes[0].rails[-1:])
    reader.reconnect(server.address())
    dead = reader.rails()[-1]
    assert dead["fault"]["code"] in ("rail_unreachable", "port_down")
    assert dead["name"] in reader.logged("WARNING")
    assert dead["name"] not in reader.read(32).rails

    set_links(nodes[0], "up", nodes[0].rails[-1:])
    assert eventually(lambda: dead["name"] in reader.read(32).rails, 120)


def test_when_all_rails_die_a_forced_read_is_fenced_and_fails(nodes, connected):
    _, reader = connected()
    reader.begin_read()
    set_links(nodes[0], "down", nodes[0].rails)
    with pytest.raises((RailUnreachable, PortDown)):
        reader.finish_read()
    assert "IBV_WC_RETRY_EXC_ERR" in reader.logged("WARNING")
    assert "qp" not in reader.kernel_objects()

    set_links(nodes[1], "down", nodes[1].rails)
    with pytest.raises(PortDown):
        reader.read(1)


def test_when_all_rails_die_auto_goes_on_over_tcp_loudly(nodes, connected):
    _, reader = connected(transport="auto")
    reader.begin_read()
    set_links(nodes[0], "down", nodes[0].rails)
    assert reader.finish_read().transport == "tcp"
    assert "over tcp" in reader.logged("WARNING")
    assert reader.status()["counters"]["fallbacks/rdma/rail_unreachable"] == 1


def test_a_killed_peer_fails_the_read_and_its_successor_is_not_mistaken_for_it(nodes, connected):
    server, reader = connected(server={"port": 7471})
    address = server.address()
    reader.begin_read()
    server.kill()
    with pytest.raises(KVRailError) as failure:
        reader.finish_read()
    assert failure.value.code == "peer_unreachable"
    assert server.kernel_objects() == {}

    nodes[0].start(Side, nodes[0].host, 3, port=7471)
    with pytest.raises(PeerRestarted):
        reader.read(8)
    reader.connect(address)
    assert reader.read(64, peer_seed=3).transport == "rdma"


def test_a_read_that_races_with_new_memory_never_gets_the_old_nor_blames_the_fabric(connected):
    server, reader = connected(rdma_retry_seconds=30)
    reader.begin_read()
    server.register()
    with pytest.raises(PeerRestarted):
        reader.finish_read()
    assert "rail_unreachable" not in reader.logged("WARNING")


def test_rdma_comes_back_where_nothing_else_is_offered(nodes, connected):
    _, reader = connected(reader={"transport": "auto"})
    reader.begin_read()
    set_links(nodes[0], "down", nodes[0].rails)
    with pytest.raises(KVRailError, match=r"rail_unreachable|port_down"):
        reader.finish_read()
    set_links(nodes[0], "up", nodes[0].rails)
    assert eventually(lambda: reader.tries_to_read(8), 120)


def test_a_path_that_drops_full_packets_is_named(nodes, connected, request):
    if request.config.getoption("--rdma-hosts"):
        pytest.skip("a real NIC's packets do not pass through tc")
    qdisc = f"dev {nodes[0].rails[-1].interface} root"
    # A token bucket drops what is larger than it is, as a switch with a small MTU would.
    nodes[0].shell(f"tc qdisc add {qdisc} tbf rate 100mbit burst 2000 limit 1000000")
    try:
        _, reader = connected()
    finally:
        nodes[0].shell(f"tc qdisc del {qdisc}")
    assert [rail["fault"] and rail["fault"]["code"] for rail in reader.rails()] == [
        None,
        "path_mtu",
    ]
