"""`kvrail link`: over real verbs between two nodes, and over loopback TCP here."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from typer.testing import CliRunner

from kvrail.cli.main import app
from kvrail.core.address import Address
from kvrail.core.settings import Settings
from kvrail.preflight import link
from kvrail.transfer.engine import TransferEngine
from tests.rdma.sides import PATIENT
from tests.support.guests_agent import limit_locked_memory, run_kvrail

on_nodes = pytest.mark.verbs


def as_ordinary_user(*arguments):
    limit_locked_memory(1 << 20)
    return run_kvrail(*arguments)


def run_link(nodes, *options, listener=run_kvrail, device="cpu", **settings):
    address = f"{nodes[0].host}:7470"
    common = "--device", device, "--settings"
    listening = nodes[0].begin(
        listener, "link", "--listen", address, "--once", *common, json.dumps(PATIENT)
    )
    done = nodes[1].kvrail(
        "link", address, "--wait", "240", *common, json.dumps(PATIENT | settings), *options
    )
    assert listening.result().returncode == 0
    return done


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=on_nodes), pytest.param("cuda", marks=pytest.mark.nic)]
)
def test_every_rail_is_verified(request, device):
    if device == "cuda" and not request.config.getoption("--rdma-hosts"):
        pytest.skip("needs --rdma-hosts with GPUs and NICs")
    nodes = request.getfixturevalue("nodes")
    done = run_link(nodes, "--json", device=device)
    report = json.loads(done.stdout)
    assert (done.returncode, report["faults"], report["leaked_regions"]) == (0, [], 0)
    assert (report["transport"], report["bytes"], report["verified"]) == ("rdma", 32 << 20, True)
    assert len(report["rails"]) >= (2 if device == "cpu" else 1)
    for rail in report["rails"]:
        assert rail["verified"]
        assert min(rail["bytes"], rail["gb_per_s"], rail["rate_gbps"], rail["mtu"]) > 0
        assert (rail["remote_device"], rail["remote_gid"]) in [
            (theirs.port, theirs.address) for theirs in nodes[0].rails
        ]


@on_nodes
@pytest.mark.timeout(1200)
def test_a_rail_that_leads_nowhere_is_named(nodes):
    neighbour = f"{nodes[0].rails[-1].address} dev {nodes[1].rails[-1].interface}"
    nodes[1].shell(f"ip neigh replace {neighbour} lladdr 02:00:00:00:00:01")
    try:
        done = run_link(nodes)
    finally:
        nodes[1].shell(f"ip neigh del {neighbour}")
    assert done.returncode == 1
    assert "[kvrail:rail_unreachable]" in done.stdout
    assert f"rail: {nodes[1].rails[-1].port}>" in done.stdout
    assert "with every byte right" in done.stdout


@on_nodes
@pytest.mark.timeout(1200)
def test_the_listeners_fault_is_named_when_tcp_stands_in(nodes):
    done = run_link(nodes, "--json", listener=as_ordinary_user)
    report = json.loads(done.stdout)
    assert (done.returncode, report["transport"], report["verified"]) == (1, "tcp", True)
    assert [fault["code"] for fault in report["faults"]] == ["memlock_limit"]
    assert "ulimit" in report["faults"][0]["remedy"]


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return Address(*taken.getsockname())


def kvrail_link(*arguments):
    return CliRunner().invoke(app, ["link", *map(str, arguments), "--device", "cpu"])


def against_a_listener(address, *options):
    with ThreadPoolExecutor() as pool:
        settings = Settings(transport="tcp")
        leaked = pool.submit(link.listen, address, settings, "cpu", once=True, ready=lambda: None)
        done = kvrail_link(address, "--wait", 60, *options)
        assert leaked.result(60) == 0
    return done


def test_tcp_passes_where_there_is_no_rdma(address, monkeypatch):
    monkeypatch.setattr(link, "_MAX_ROUNDS", 2)
    done = against_a_listener(address, "--transport", "tcp")
    assert done.exit_code == 0
    assert f"Passed: read 32 MiB from {address} into cpu over tcp" in done.stdout


def test_one_wrong_bit_fails_the_test(address, monkeypatch):
    register = TransferEngine.register

    def register_spoilt(engine, layers):
        next(iter(layers.values()))[77, 0, 0, 5] ^= 1
        register(engine, layers)

    monkeypatch.setattr(TransferEngine, "register", register_spoilt)
    done = against_a_listener(address, "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["verified"]) == (1, False)
    assert [(fault["code"], fault["message"]) for fault in report["faults"]] == [
        ("checksum_mismatch", "1 of 128 pages are wrong")
    ]


def test_a_forced_transport_that_cannot_work_fails_and_still_ends_the_listener(address):
    done = against_a_listener(address, "--transport", "rdma", "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["transport"], len(report["faults"])) == (1, None, 1)


def test_no_listener(address):
    done = kvrail_link(address, "--json")
    assert (done.exit_code, json.loads(done.stdout)["error"]["code"]) == (1, "peer_unreachable")


def test_an_engine_is_not_taken_for_a_listener():
    with TransferEngine({"bind_host": "127.0.0.1"}, allow_pageable=True) as engine:
        engine.register({"layer": torch.zeros(2, 1, 1, 8)})
        done = kvrail_link(engine.address, "--json")
    assert json.loads(done.stdout)["error"]["code"] == "incompatible_peer"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "either listens or tests"),
        (["127.0.0.1:1", "--listen", "127.0.0.1:2"], "either listens or tests"),
        (["127.0.0.1:1", "--once"], "either listens or tests"),
        (["nowhere"], "not an address"),
        (["127.0.0.1:1", "--transport", "pigeon"], "Expected one of"),
        (["127.0.0.1:1", "--settings", "{"], "not JSON"),
        (["127.0.0.1:1", "--settings", "[]"], "no object"),
        (["127.0.0.1:1", "--settings", '{"rdma_device": []}'], "rdma_devices"),
    ],
)
def test_bad_usage(arguments, words):
    done = kvrail_link(*arguments)
    assert done.exit_code == 2
    assert words in done.stderr
