"""What an operator sees of a running engine."""

import json
import re

import pytest
from typer.testing import CliRunner

from kvrail.cli.main import app
from tests.support import deploy
from tests.support.faults import Leg, hand_off, in_background, new_id, new_prompt, rising
from tests.support.prometheus import Prometheus
from tests.support.servers import running
from tests.support.waiting import eventually

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

# Of 69 tokens, in pages of 32 that cannot be cut: 4 layers, 4 heads, K and V of 64 floats.
BYTES = 3 * 32 * 4 * 4 * 128 * 4


@pytest.fixture
def engines(servers):
    return servers["recompute"], servers["fail"]


def show_status(server):
    return CliRunner().invoke(app, ["status", str(server.address)], env={"COLUMNS": "200"})


def test_metrics_and_the_periodic_log_line_count_a_load(engines):
    prefill, decode = engines
    timed = decode.metric("kvrail_transfer_seconds_count", transport="tcp")
    logged = len(decode.log)
    with rising(decode, "bytes", BYTES, transport="tcp"), rising(decode, "loads", transport="tcp"):
        hand_off(prefill, decode).assert_loads()
    assert decode.metric("kvrail_transfer_seconds_count", transport="tcp") == timed + 1
    assert decode.metric("kvrail_pieces_total", transport="tcp") > 0
    assert decode.metric("kvrail_registered_bytes") == pytest.approx(256 << 20, rel=0.01)
    assert eventually(lambda: re.search(r"kvrail_bytes\.tcp=\d+.*median_ms", decode.log[logged:]))


def test_the_alerts_and_the_dashboard_name_only_metrics_that_a_server_has(engines):
    prefill, decode = engines
    hand_off(prefill, decode).assert_loads()
    declared = set(re.findall(r"^# TYPE (\S+)", decode.http.get("/metrics").text, re.MULTILINE))
    named = {re.sub(r"_(bucket|count|sum)$", "", name) for name in deploy.metrics_named()}
    assert "vllm:kvrail_failures_total" in named
    assert named - declared == set()


def test_a_real_prometheus_answers_the_dashboard_and_names_the_bad_peer(engines, tmp_path):
    prefill, decode = engines
    peer = prefill.status()["address"]

    def cause_trouble():
        hand_off(prefill, decode).assert_loads()
        tokens = new_prompt()
        params = prefill.prefill(tokens)
        assert eventually(lambda: not prefill.status()["leases"])
        Leg(decode, tokens, params).assert_fails("lease_gone")
        Leg(decode, new_prompt(), params).assert_prefills_locally()

    # A rate needs two samples of a series.
    cause_trouble()
    with running(Prometheus(engines, tmp_path)) as (prometheus,):
        assert eventually(lambda: len(prometheus.query("up == 1")) == 2, 60)
        cause_trouble()
        # The two engines are scraped at different times.
        expected = {
            "KVRailPeerFailing",
            "KVRailLoadsFailing",
            "KVRailOnTcp",
            "KVRailLeasesExpiring",
        }
        assert eventually(lambda: prometheus.alerts().keys() >= expected, 60), prometheus.alerts()
        rules, alerts = prometheus.rules(), prometheus.alerts()
        empty = {
            panel["title"]
            for panel in deploy.dashboard()["panels"]
            if not [
                sample for each in panel["targets"] for sample in prometheus.query(each["expr"])
            ]
        }
    assert {rule["name"]: rule["health"] for rule in rules} == {
        rule["alert"]: "ok" for rule in deploy.alerts()
    }
    assert peer in alerts["KVRailPeerFailing"]["annotations"]["summary"]
    assert alerts.keys().isdisjoint({"KVRailCorruption", "KVRailEnginesDisagree", "KVRailRailIdle"})
    # These engines use no RDMA, and had nothing to try again.
    assert all(re.search("rail|Retries", title) for title in empty), empty
    assert re.search(rf"{peer} +\d+ +[\d.]+ \w+ +[\d.]+ ms +[1-9]", show_status(decode).stdout)


def test_status_finds_this_hosts_engines_and_shows_what_they_hold(engines):
    prefill, decode = engines
    hand_off(prefill, decode).assert_loads()
    refused = Leg(decode, new_prompt(), {"do_remote_prefill": True})
    refused.reply.result()
    tokens, name = new_prompt(), new_id()
    with decode.paused():
        leg = Leg(decode, tokens, prefill.prefill(tokens, request_id=name))
        assert eventually(lambda: decode.status()["claims"])
        assert eventually(lambda: prefill.metric("kvrail_pinned_blocks") == 3)
        listed = json.loads(CliRunner().invoke(app, ["status", "--json"]).stdout)["engines"]
        shown = [show_status(server) for server in engines]
    leg.assert_loads()

    by_port = {int(engine["address"].rpartition(":")[2]): engine for engine in listed}
    ours = by_port[prefill.address.port]
    (lease,), peers = ours["leases"], by_port[decode.address.port]["ranks"][0]["peers"]
    assert (lease["blocks"], lease["tokens"], name in lease["request_id"]) == (3, 70, True)
    assert [peer["transport"] for peer in peers if peer["engine"] == ours["address"]] == ["tcp"]
    assert [result.exit_code for result in shown] == [0, 0]
    assert "Pinned blocks: 3" in shown[0].stdout
    assert re.search(rf"{refused.id}\S*: \[kvrail:ticket_malformed\]", shown[1].stdout)


def test_a_long_wait_for_a_peer_is_logged_and_shown(engines):
    prefill, decode = engines
    tokens, name = new_prompt(), new_id()
    params = prefill.early_params(name)
    with prefill.paused():
        in_background(prefill.prefill, tokens, request_id=name)
        leg = Leg(decode, tokens, params, name)
        told = rf"request \S*{name}\S* has waited \d+ s for a prefill on \S+\. Of this engine's"
        assert eventually(lambda: re.search(told, decode.log), 60)
        (wait,) = decode.status()["waits"]
        shown = [show_status(server).stdout for server in engines]
    leg.assert_loads()
    assert (wait["for"], wait["peer"]) == ("prefill", prefill.status()["address"])
    assert "Paused" in shown[0]
    assert re.search(rf"{name}\S* +prefill +\d+ s +{wait['peer']}", shown[1]), shown[1]
