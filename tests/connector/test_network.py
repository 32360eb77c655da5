"""Servers in their own network namespaces, with a switch between them that misbehaves."""

import os
import shutil
import tempfile
import time
from contextlib import ExitStack

import httpx
import pytest

from kvrail.core.settings import Settings
from kvrail.transfer.queue import most_streams
from tests.support.faults import (
    CHUNK,
    CONNECT_SECONDS,
    READ_SECONDS,
    Leg,
    Target,
    assert_recovered,
    hand_off,
    new_id,
    new_prompt,
    rising,
)
from tests.support.handoff import assert_nothing_pinned
from tests.support.namespaces import Network, forget_connections
from tests.support.needs import need
from tests.support.servers import running
from tests.support.waiting import eventually

pytestmark = [pytest.mark.vllm, pytest.mark.long, pytest.mark.timeout(900)]


class Isolated(Target):
    """Its HTTP server is on a Unix socket, which no partition touches."""

    def __init__(self, model, log_path, host, folder, policy):
        path, settings = f"{folder}/{policy}", {"bind_host": host.address, "verify": "all"}
        super().__init__(model, log_path, "--uds", path, policy=policy, settings=settings)
        self.host = host
        self._command[:0] = ["ip", "netns", "exec", host.namespace]
        transport = httpx.HTTPTransport(uds=path)
        self.http = httpx.Client(base_url=self.url, timeout=120, transport=transport)


@pytest.fixture(scope="module")
def network():
    need(shutil.which("ip") and shutil.which("tc"), "iproute2")
    need(os.geteuid() == 0, "root for network namespaces, and iproute2")
    with Network() as network:
        yield network.build()


@pytest.fixture(scope="module")
def servers(network, models, logs):
    with ExitStack() as stack:
        # A socket's path must be short.
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        pair = [
            Isolated(models / "dense", logs / policy, host, folder, policy)
            for host, policy in zip(network.hosts, ("recompute", "fail"), strict=True)
        ]
        stack.enter_context(running(*pair))
        hand_off(*pair).assert_loads()
        yield pair


@pytest.fixture
def pair(servers):
    yield servers
    assert_recovered(*servers)


def test_a_partition_in_mid_read_costs_each_side_its_requests_and_nothing_more(network, pair):
    """Both directions at once, and so both policies. One read is under way, one leg is early."""
    directions = [pair, pair[::-1]]
    endpoints = [prefill.early_params(new_id()) for prefill, _ in directions]
    with ExitStack() as stack:
        queues = [
            stack.enter_context(network.congested(decode.host, megabits=4, queue_bytes=1 << 16))
            for _, decode in directions
        ]
        prompts = [new_prompt(4 * CHUNK) for _ in directions]
        params = [p.prefill(tokens) for (p, _), tokens in zip(directions, prompts, strict=True)]
        reading = [Leg(d, *leg) for (_, d), *leg in zip(directions, prompts, params, strict=True)]
        assert eventually(lambda: all(counts()["bytes"] > 100_000 for counts in queues))
        with network.partitioned(), rising(pair[0], "expired_leases"):
            early = [
                Leg(d, new_prompt(), e) for (_, d), e in zip(directions, endpoints, strict=True)
            ]
            for leg in early:
                assert leg.reply.result().status_code == 200
            for leg in reading:
                leg.assert_fails("transfer_timeout", within=READ_SECONDS)
            for server in pair:
                assert server.metric("kvrail_local_prefills_total", reason="prefill_unreachable")
                assert_nothing_pinned(server)
    # A connection that saw the partition takes a moment to notice that it is over.
    assert eventually(lambda: hand_off(*pair).reply.result().status_code == 200)


def test_a_partition_before_the_read_ends_at_the_connect_timeout(network, pair):
    with network.partitioned():
        hand_off(*pair).assert_fails("peer_unreachable", within=CONNECT_SECONDS)


def test_a_short_partition_costs_nothing(network, pair):
    prefill, decode = pair
    tokens = new_prompt()
    params = prefill.prefill(tokens)
    with network.partitioned():
        leg = Leg(decode, tokens, params)
        time.sleep(0.3)
        assert not leg.reply.done()
    leg.assert_loads()


def test_lost_packets_change_no_byte(network, pair):
    with network.congested(pair[1].host, megabits=200, queue_bytes=30_000) as counts:
        hand_off(*pair, length=4 * CHUNK).assert_loads()
        assert counts()["drops"] > 0


def test_half_open_connections_cost_no_request(network, pair):
    prefill, decode = pair
    tokens = new_prompt()
    params = prefill.prefill(tokens)
    with network.partitioned():
        forgotten = sum(forget_connections(each, decode.host) for each in prefill.processes())
    # The scheduler's, the rank's and the claim keeper's control connections, and the streams.
    assert forgotten >= 3 + min(Settings().tcp_streams, most_streams())
    Leg(decode, tokens, params).assert_loads()
