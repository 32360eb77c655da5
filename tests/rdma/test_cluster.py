"""What a real cluster has: pods, NICs that miss the GPU or cannot reach it, and late ports."""

from contextlib import ExitStack
from functools import partial

import pytest

from kvrail.core.errors import KVRailError, PeerRestarted
from tests.rdma import mishaps
from tests.rdma.sides import BLOCK_BYTES, Side, set_links
from tests.support.waiting import eventually

pytestmark = [pytest.mark.verbs, pytest.mark.timeout(1200)]

LONG = pytest.mark.long
SMALL = {"blocks": 32, "rdma_queue_pairs": 2}
STAGED = {"rdma_staging": "always"}


def stagings(reader):
    return {rail["staging"] for rail in reader.rails()}


def test_a_rail_that_misses_carries_nothing(nodes, connected):
    missing = partial(mishaps.miss_the_gpu, nodes[1].rails[1].device)
    _, reader = connected(reader={"prepare": missing}, **SMALL)
    good, bad = reader.rails()
    assert (good["state"], bad["fault"]["code"]) == ("up", "checksum_mismatch")
    assert list(reader.read().rails) == [good["name"]]


def test_when_every_rail_misses_the_bytes_go_through_host_memory(nodes, connected):
    missing = partial(mishaps.miss_the_gpu, *(rail.device for rail in nodes[0].rails))
    server, reader = connected(server={"prepare": missing}, **SMALL)
    assert (len(reader.read().rails), stagings(reader)) == (2, {"both"})
    assert "through host memory: [kvrail:checksum_mismatch]" in reader.logged("WARNING")
    assert reader.status()["counters"]["fallbacks/gpudirect/checksum_mismatch"] == 1

    strict = nodes[1].start(Side, nodes[1].host, 2, rdma_staging="never", **SMALL)
    with pytest.raises(KVRailError, match="checksum_mismatch"):
        strict.connect(server.address())


@pytest.mark.parametrize(("side", "staging"), [("server", "both"), ("reader", "reader")])
def test_a_side_without_gpudirect_stages(connected, side, staging):
    lacking = {"prepare": mishaps.lack_gpudirect, "token_major": True}
    pair = connected(**{side: lacking}, blocks=64)
    for count in (64, 1):
        assert pair.reader.read(count).bytes == count * BLOCK_BYTES
    assert stagings(pair.reader) == {staging}
    assert pair.reader.status()["counters"]["fallbacks/gpudirect/no_gpudirect"] == 1
    staged = getattr(pair, side)
    assert "[kvrail:no_gpudirect]" in staged.logged("WARNING")
    assert {region["tensor"] for region in staged.status()["regions"]} == {"the staging buffers"}


def test_a_lender_that_stages_and_is_cut_off_is_noticed(nodes, connected):
    """Its NIC has taken the requests, so only the reader's knock can go unanswered."""
    server, reader = connected(server=STAGED, **SMALL)
    reader.begin_read()
    server.freeze()
    reader.release_read()
    assert eventually(lambda: reader.call(has_reads))
    set_links(nodes[0], "down", nodes[0].rails)
    assert eventually(lambda: "IBV_WC_RETRY_EXC_ERR" in reader.logged("WARNING"), 60)
    server.kill()
    with pytest.raises(KVRailError):
        reader.finish_read()
    assert reader.stays_untouched(0.3)


def has_reads(side):
    return side.engine._agent.loader.peer(side.peer._endpoint).ranks[0].link.reads


@LONG
@pytest.mark.parametrize("side", ["server", "reader"])
def test_a_staged_read_outlives_a_rail_and_never_gets_withdrawn_memory(nodes, connected, side):
    server, reader = connected(**{side: STAGED})
    reader.begin_read()
    set_links(nodes[0], "down", nodes[0].rails[-1:])
    assert list(reader.finish_read().rails) == [reader.rails()[0]["name"]]
    set_links(nodes[0], "up", nodes[0].rails[-1:])
    assert eventually(lambda: len(reader.read().rails) == 2, 120)

    reader.begin_read()
    server.register()
    with pytest.raises(PeerRestarted):
        reader.finish_read()


@pytest.mark.parametrize(
    ("times", "settings"),
    [(3, {}), pytest.param(200, {}, marks=LONG), pytest.param(20, STAGED, marks=LONG)],
    ids=["a few times", "200 times", "staged"],
)
def test_a_cache_is_given_up_and_published_again(connected, times, settings):
    pair = server, reader = connected(blocks=4, **settings)
    held = [(side.kernel_objects(), side.open_descriptors()) for side in pair]
    for _ in range(times):
        for side in pair:
            left = {region["tensor"] for region in side.unregister()}
            assert left <= ({"the staging buffers"} if settings else set())
            side.register()
        reader.connect(server.address())
        assert reader.read().transport == "rdma"
    for side, (objects, descriptors) in zip(pair, held, strict=True):
        assert side.kernel_objects() == objects
        assert side.open_descriptors() <= descriptors + 4


def test_a_pod_takes_its_own_gid_and_can_use_the_hosts(nodes, connected, request):
    if request.config.getoption("--rdma-hosts"):
        pytest.skip("the pod's addresses are the guests'")
    node, (first, second) = nodes[1], nodes[1].rails
    pod = {"prepare": partial(mishaps.enter_pod, "pod"), "bind_host": "10.77.2.12"}
    with ExitStack() as stack:
        node.shell("ip netns add pod")
        stack.callback(
            node.shell, "ip -n pod link del net0; ip -n pod link del net1; ip netns del pod"
        )
        for parent, name, address in (("eth2", "net0", "2.12"), (first.interface, "net1", "0.12")):
            node.shell(
                f"ip link add link {parent} name {name} netns pod type macvlan; "
                f"ip -n pod addr add 10.77.{address}/24 dev {name}; ip -n pod link set {name} up"
            )
        assert eventually(lambda: node.run(chosen_gids) == ["10.77.0.12", second.address])

        # Soft-RoCE sends only from the host's namespace, so bytes can move only on the host's GID.
        _, reader = connected(reader=pod | {"rdma_devices": [second.port]}, **SMALL)
        assert reader.read().transport == "rdma"


def chosen_gids():
    from kvrail.rdma.ports import read_ports

    mishaps.enter_pod("pod")
    return [str(port.gid().address) for port in read_ports()]


def test_a_further_nic_is_opened_when_the_nearest_is_on_another_rail(nodes, connected):
    near, far = nodes[1].rails
    theirs = nodes[0].rails[1]
    # Nothing routes between the rails.
    nodes[1].shell(f"ip rule add from {near.address} to {theirs.address} unreachable")
    try:
        _, reader = connected(
            server={"rdma_devices": [theirs.port]},
            reader={"prepare": partial(mishaps.be_near, near.device)},
            **SMALL,
        )
    finally:
        nodes[1].shell(f"ip rule del from {near.address} to {theirs.address} unreachable")
    assert list(reader.read().rails) == [f"{far.port}>{theirs.port}"]
    assert reader.status()["counters"]["fallbacks/nearest_nic/rail_unreachable"] == 1


def test_ports_that_were_down_at_the_start_and_nics_that_were_reset_come_back(nodes, connected):
    for node in nodes:
        set_links(node, "down", node.rails)
    pair = _, reader = connected(transport="auto", prepare=look_often, blocks=32)
    assert reader.read().transport == "tcp"

    for count in (1, 2):
        for node in nodes:
            set_links(node, "up", node.rails[count - 1 : count])
        assert eventually(lambda count=count: len(reader.read().rails) == count, 60)

    for side, node in zip(pair, nodes, strict=True):
        side.call(mishaps.reset_nic, node.rails[1].device)
        assert eventually(lambda side=side: "reset or removed" in side.logged("WARNING"))
    assert eventually(lambda: reader.read() and reader.rails()[1]["failures"], 120)
    assert eventually(lambda: len(reader.read().rails) == 2, 120)
    # The former devices went with their last queue pairs.
    assert [side.kernel_objects()["pd"] for side in pair] == [2, 2]


def look_often():
    from kvrail.rdma import watch
    from kvrail.transfer import rank
    from kvrail.transfer.transports import rdma_link

    watch._LOOK_SECONDS = rdma_link._SURVEY_SECONDS = rank._FIRST_BACK_OFF_SECONDS = 0.5


@LONG
def test_two_frozen_lenders_leave_a_buffer_for_a_third(nodes):
    first, second, healthy = (nodes[0].start(Side, nodes[0].host, 1, **STAGED) for _ in range(3))
    reader = nodes[1].start(Side, nodes[1].host, 2, prepare=mishaps.have_a_gpus_buffers, **STAGED)
    reader.connect(healthy.address())
    reader.connect_others(first.address(), second.address())
    first.freeze()
    second.freeze()
    reader.begin_reads_of_others()
    assert reader.read(8).transport == "rdma"
    assert reader.status()["counters"]["bytes/rdma"] == 8 * BLOCK_BYTES
    assert not reader.logged("WARNING")


@LONG
def test_a_reader_that_never_stages_says_why_it_takes_tcp(connected):
    _, reader = connected(STAGED, {"rdma_staging": "never"}, transport="auto", **SMALL)
    assert "[kvrail:invalid_setting] the peer stages" in reader.logged("WARNING")
