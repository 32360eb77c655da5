"""`python -m tests.support.soak 100000` is the long version."""

import resource
import time
from contextlib import ExitStack

import pytest

from tests.support.bare import Consumer, Producer
from tests.support.engines import assert_moved
from tests.support.soak import Soak, assert_flat
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_nothing_grows_while_peers_come_and_go():
    with Consumer(tcp_streams=2) as consumer:
        soak = Soak(consumer)
        assert_flat(soak.round(300), soak.round(2000))
    assert soak.outcomes["loaded"] > 2000
    assert "internal_error" not in soak.outcomes


def test_one_decoder_serves_64_prefillers():
    # All 65 engines share this process's limit, which vLLM would raise too.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        consumer = stack.enter_context(Consumer(64, connect_timeout_seconds=60))
        peers = [stack.enter_context(Producer(seed, blocks=2)) for seed in range(64)]
        names = [consumer.start(peer.lease([1]), [n]) for n, peer in enumerate(peers)]
        assert all(consumer.outcome(name, 90).loaded for name in names)
        assert len(consumer.loader.status()["peers"]) == 64
        for n, peer in enumerate(peers):
            block = {name: layer[n : n + 1] for name, layer in consumer.layers.items()}
            assert_moved(peer.layers, [1], block, [0])
        assert eventually(lambda: not any(peer.pinned() for peer in peers))


def test_connected_engines_that_are_idle_use_under_one_percent_of_a_core():
    with Producer() as producer, Consumer() as consumer:
        assert consumer.load(producer.lease([1]), [1]).loaded
        assert eventually(lambda: producer.pinned() == 0)
        used = time.process_time()
        time.sleep(4)
        assert (time.process_time() - used) / 4 < 0.01
