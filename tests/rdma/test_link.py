"""`kvrail link`: over real verbs between two nodes, and over loopback TCP here."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from msgspec.structs import replace
from typer.testing import CliRunner

from kvrail.cli.main import app
from kvrail.core.address import Address
from kvrail.core.settings import Settings
from kvrail.device.pci import PciDevice
from kvrail.preflight import link
from kvrail.preflight.link_causes import Surroundings, likely_cause
from kvrail.preflight.link_report import RailReport
from kvrail.rdma.placement import Placement
from kvrail.transfer.engine import TransferEngine
from tests.rdma.sides import HASTY, PATIENT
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
        "link", address, "--wait", "240", *common, json.dumps(PATIENT | HASTY | settings), *options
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
    assert [size["piece_bytes"] >> 10 for size in report["sizes"]] == [4, 16, 64, 256]
    for size in report["sizes"]:
        assert size["share"] > 0
        assert (size["share"] < 0.85) == bool(size["likely_cause"])
    for rail in report["rails"]:
        assert (rail["verified"], rail["queue_pairs"]) == (True, 4)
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


@on_nodes
@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_listener_refuses_a_named_port_that_is_down(nodes):
    rail = nodes[0].rails[-1]
    nodes[0].shell(f"ip link set {rail.interface} down")
    settings = json.dumps({"rdma_devices": [each.device for each in nodes[0].rails]})
    done = nodes[0].kvrail("link", "--listen", f"{nodes[0].host}:7470", "--settings", settings)
    assert done.returncode
    assert f"[kvrail:port_down] {rail.port}" in done.stdout + done.stderr


@pytest.fixture
def address():
    """The next port is free too."""
    while True:
        with suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", 0)) as taken:
            host, port = taken.getsockname()
            socket.create_server((host, port + 1)).close()
            return Address(host, port)


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(link, "_TIMING_SECONDS", 0.03)


def kvrail_link(*arguments):
    return CliRunner().invoke(app, ["link", "--device", "cpu", *map(str, arguments)])


def against_a_listener(address, *options, devices=("cpu",), cache=0):
    with ThreadPoolExecutor() as pool:
        settings = Settings(transport="tcp")
        leaked = pool.submit(
            link.listen,
            address,
            settings,
            devices,
            link.Cache(cache),
            once=True,
            ready=lambda: None,
        )
        done = kvrail_link(address, "--wait", 60, *options)
        assert leaked.result(60) == 0
    return done


def test_tcp_passes_where_there_is_no_rdma(address):
    done = against_a_listener(address, "--transport", "tcp")
    assert done.exit_code == 0
    assert f"Passed: read 32 MiB from {address} into cpu over tcp" in done.stdout


def test_several_devices_with_caches_of_given_sizes_are_saved_in_one_report(address, tmp_path):
    options = "--device", "cpu,cpu", "--cache-size", "48MiB", "--save", tmp_path / "report"
    done = against_a_listener(address, *options, "--json", devices=["cpu"] * 2, cache=64 << 20)
    first, second = devices = json.loads(done.stdout)["devices"]
    assert (done.exit_code, first["peer"]) == (0, str(address))
    assert second["peer"] == f"{address.host}:{address.port + 1}"
    for report in devices:
        assert (report["verified"], report["cache_bytes"]) == (True, 48 << 20)
        assert min(report["together_gb_per_s"], *(s["gb_per_s"] for s in report["sizes"])) > 0
    saved = json.loads((tmp_path / "report").read_text())
    assert (saved["devices"], saved["settings"]["rdma_queue_pairs"]) == (devices, 4)


def test_a_report_is_saved_even_if_no_listener_answers(address, tmp_path):
    options = "--device", "cpu", "--settings", json.dumps({"connect_timeout_seconds": 0.2})
    arguments = "link", str(address), *options, "--save", str(tmp_path / "report"), "--json"
    done = CliRunner().invoke(app, arguments)
    saved = json.loads((tmp_path / "report").read_text())
    assert (done.exit_code, saved["error"]) == (1, json.loads(done.stdout)["error"])
    assert (saved["error"]["code"], saved["devices"]) == ("peer_unreachable", [])
    assert "kvrail" in saved["versions"]


@pytest.mark.parametrize("name", ["no such folder/report", ""])
def test_a_report_that_cannot_be_saved_is_refused_before_the_test(address, tmp_path, name):
    done = CliRunner().invoke(app, ["link", str(address), "--save", str(tmp_path / name), "--json"])
    assert done.exit_code == 2
    assert json.loads(done.stdout)["error"]["message"].startswith("cannot write")


RAIL = RailReport(
    **dict.fromkeys(("name", "local_device", "remote_device", "local_gid", "remote_gid"), "nic"),
    state="up",
    mtu=4096,
    rate_gbps=400,
    bytes=0,
    queue_pairs=4,
)
PORT = Surroundings(Placement("nic", "gpu", "PIX"), None, {})
GEN4 = PciDevice(address="", host_bridge="", link_width=16, link_speed=16)


@pytest.mark.parametrize(
    ("best", "rail", "port", "words"),
    [
        (0.9, {"mtu": 1024}, {}, "rate of requests"),
        (0.5, {"mtu": 1024}, {"pci": GEN4}, "about 230 Gb/s"),
        (0.5, {"staging": "reader"}, {}, "host memory"),
        (0.5, {"mtu": 1024}, {"counted": {"packet_seq_err": 9}}, "packets are lost"),
        (0.5, {}, {"placement": Placement("nic", "gpu", "SYS")}, "crosses CPU sockets"),
        (0.5, {"remote_traffic_class": 0, "traffic_class": 106}, {}, "106 and 0"),
        (0.5, {"queue_pairs": 1}, {}, "raise rdma_queue_pairs"),
        (0.5, {}, {}, "nothing on this node"),
    ],
)
def test_a_low_share_has_a_likely_cause(best, rail, port, words):
    facts = [replace(RAIL, **rail)], {"nic": PORT._replace(**port)}
    assert words in likely_cause(0.5, best, *facts)
    assert likely_cause(0.85, 0.9, *facts) is None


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
        (["127.0.0.1:1", "--memory", "soft"], "plain or virtual"),
        (["127.0.0.1:1", "--cache-size", "60"], "a number and a unit"),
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
