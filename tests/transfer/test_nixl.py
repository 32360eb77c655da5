"""The nixl transport, over real NIXL and UCX on loopback. test_contract.py tests its link."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvrail.core import faults
from kvrail.core.errors import PeerRestarted, TransportUnavailable
from kvrail.rdma import fabric
from kvrail.transfer.engine import TransferEngine
from kvrail.transfer.transports import nixl_agent
from tests.support.servers import free_port

# vLLM's environment is the one that has NIXL.
pytestmark = [pytest.mark.slow, pytest.mark.vllm]


def engine(**settings):
    return TransferEngine({"bind_host": "127.0.0.1", **settings}, allow_pageable=True)


def cache(seed):
    return torch.randint(256, (8, 2, 16, 64), dtype=torch.uint8, generator=torch.manual_seed(seed))


@pytest.mark.parametrize(
    ("fault", "transport"),
    [(faults.UnsupportedFabric, "nixl"), (faults.NoRdmaDevice, "tcp"), (faults.PortDown, "tcp")],
)
def test_auto_takes_it_only_for_a_sound_fabric_that_verbs_cannot_use(monkeypatch, fault, transport):
    def refuse(*_):
        raise fault("made up")

    monkeypatch.setattr(fabric, "select_ports", refuse)
    with engine() as lender, engine() as reader:
        lender.register({"layer": cache(1)})
        reader.register({"layer": (ours := cache(2))})
        receipt = reader.read(reader.connect(lender.address), [5, 1], [0, 7])
        assert receipt.transport == transport
        assert set(reader.status()["transports"]) == {transport, "tcp"}
        assert torch.equal(ours[[0, 7]], cache(1)[[5, 1]])


def test_a_new_cache_is_read_and_the_old_is_not():
    with engine(transport="nixl") as lender, engine(transport="nixl") as reader:
        lender.register({"layer": cache(1)})
        reader.register({"layer": (ours := cache(2))})
        peer = reader.connect(lender.address)
        lender._agent.unregister()
        lender.register({"layer": cache(3)})
        with pytest.raises(PeerRestarted):
            reader.read(peer, [0], [0])
        reader.read(reader.connect(lender.address), range(8), range(8))
        assert torch.equal(ours, cache(3))


def test_a_back_end_that_nixl_lacks_is_named():
    with pytest.raises(TransportUnavailable, match=r"no back end PIGEON, but .*UCX"):
        engine(transport="nixl", nixl_backends=["PIGEON"])


def test_a_peer_on_auto_is_told_to_name_it():
    with engine() as lender, engine(transport="nixl") as reader:
        lender.register({"layer": cache(1)})
        reader.register({"layer": cache(2)})
        with pytest.raises(TransportUnavailable, match='to "nixl" on both sides'):
            reader.connect(lender.address)


def test_the_link_test_ends_with_its_own_status(monkeypatch):
    monkeypatch.delenv("UCX_MODULES")
    address = f"127.0.0.1:{free_port()}"
    link = [
        Path(sys.executable).with_name("kvrail"),
        "link",
        "--transport",
        "nixl",
        "--device",
        "cpu",
    ]
    with subprocess.Popen([*link, "--listen", address, "--once"]) as listener:
        try:
            done = subprocess.run(
                [*link, address, "--wait", "60", "--json"], stdout=subprocess.PIPE
            )
            assert (done.returncode, listener.wait(60)) == (0, 0)
        finally:
            listener.kill()
    assert json.loads(done.stdout)["transport"] == "nixl"


@pytest.mark.parametrize(("back_end", "kept"), [("LIBFABRIC", 0), ("UCX", 2)])
def test_a_few_idle_peers_are_kept_only_for_a_back_end_that_greets_once(
    monkeypatch, back_end, kept
):
    """UCX stands in for libfabric, which needs a GPU's driver."""
    monkeypatch.setattr(nixl_agent, "_GREETS_ONCE", back_end)
    monkeypatch.setattr(nixl_agent, "_IDLE_PEERS_KEPT", 2)
    with engine(transport="nixl") as reader:
        reader.register({"layer": (ours := cache(0))})
        for seed in (1, 2, 3):
            with engine(transport="nixl") as lender:
                lender.register({"layer": cache(seed)})
                peer = reader.connect(lender.address)
                peer.close()
                reader.read(peer, [1], [2])
                peer.close()
            assert torch.equal(ours[2], cache(seed)[1])
        assert len(reader._agent.transports["nixl"]._agents["reader"]._peers) == kept
