"""Preflight on the machine that runs the tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvrail.core.settings import Settings
from kvrail.handshake.secret import Secret
from kvrail.preflight import snapshot
from kvrail.preflight.assess import assess
from kvrail.preflight.node import child, loopback, process
from kvrail.preflight.node.loopback import Job, Route, Tried
from kvrail.preflight.node.survey import survey
from tests.preflight.reports import diagnosed, only

SCRIPT = Path(__file__).parents[2] / "scripts/preflight.py"


def run_script(*arguments, **variables):
    command = [sys.executable, SCRIPT, "--json", "--timeout", "280", *arguments]
    environment = os.environ | {"VLLM_HOST_IP": "127.0.0.1"} | variables
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_host_memory_is_read_back_without_vllm(tmp_path):
    (tmp_path / "vllm.py").write_text("raise SystemExit('preflight imported vLLM')")

    status, report = run_script(
        *("--settings", '{"transport": "tcp"}', "--save", tmp_path / "node.json"),
        CUDA_VISIBLE_DEVICES="",
        PYTHONPATH=str(tmp_path),
    )

    assert (status, report["transport"]) == (0, "tcp")
    assert report["trials"] == [
        {"memory": "host memory", "transport": "tcp", "port": None, "verified": True}
    ]
    saved = (tmp_path / "node.json").read_text()
    assert os.environ["KVRAIL_SECRET"] not in saved
    assert diagnosed(saved).checks["loopback"].detail == report["checks"]["loopback"]["detail"]


@pytest.mark.gpu
@pytest.mark.timeout(300)
def test_every_gpu_is_described_and_read_back(tmp_path):
    import torch

    _, report = run_script(
        *("--kv-cache-size", "4TiB", "--save", tmp_path / "node.json"),
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
    )

    assert len(report["gpus"]) == torch.cuda.device_count()
    over_tcp = [trial for trial in report["trials"] if trial["transport"] == "tcp"]
    assert {trial["memory"]: trial["verified"] for trial in over_tcp} == dict.fromkeys(
        report["gpus"], True
    ), report["findings"]
    errors = {finding["code"] for finding in report["findings"] if finding["severity"] == "error"}
    assert errors >= {"engine_capacity", "memory_remappable"}
    for gpu in snapshot.decode((tmp_path / "node.json").read_text()).visible_gpus:
        assert gpu.details.memory > 1 << 30
        assert None not in (gpu.details.name, gpu.gpudirect, gpu.dma_buf)


@pytest.mark.gpu
@pytest.mark.nic
@pytest.mark.timeout(300)
def test_every_gpu_is_read_over_its_rails():
    if not any(Path("/sys/class/infiniband").glob("*")):
        pytest.skip("needs an RDMA NIC")

    status, report = run_script("--require", "rdma")

    assert (status, report["transport"]) == (0, "rdma"), report["findings"]


def test_a_read_that_moves_the_wrong_bytes_is_caught(monkeypatch):
    from kvrail.transfer.engine import TransferEngine

    job, read = Job("cpu", [Route("tcp")], Settings(tcp_streams=1)), TransferEngine.read
    assert list(loopback.probe(job)) == [Tried()]

    monkeypatch.setattr(TransferEngine, "read", lambda e, p, s, d: read(e, p, s[::-1], d))
    assert [tried.failure.code for tried in loopback.probe(job)] == ["checksum_mismatch"]


def test_a_probe_that_hangs_costs_only_its_own_result(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    settings = Settings(transport="tcp", bind_host="127.0.0.1")

    report = assess(survey(settings, timeout=0))

    assert "did not finish in 0 s" in only(report, "trial_crashed").message
    assert (report.transport, report.checks["secret"].status) == (None, "ok")


def test_what_a_probe_said_before_it_crashed_is_kept(tmp_path):
    (tmp_path / "crashing.py").write_text(
        "import os\n"
        "from kvrail.preflight.node import child\n"
        "def probe(job):\n"
        "    os.write(1, b'{from a driver}\\n')\n"
        "    yield {'job': job}\n"
        "    os.kill(os.getpid(), 9)\n"
        "child.answer(int, probe)\n"
    )

    answers = child.ask("crashing", 7, dict, 100, os.environ | {"PYTHONPATH": str(tmp_path)})

    assert answers.messages == [{"job": 7}]
    assert answers.crash.message == "its process died of signal 9 (Killed): {from a driver}"


@pytest.fixture
def no_secret(monkeypatch, tmp_path):
    for name in ("KVRAIL_SECRET", "KVRAIL_SECRET_FILE", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


def test_the_secret_is_shown_by_its_key_id():
    assert process.secret() == (f"key id {Secret.load().key_id.hex()}, from KVRAIL_SECRET", None)


@pytest.mark.usefixtures("no_secret")
def test_one_host_needs_no_secret_and_none_is_made(tmp_path):
    assert process.secret()[1].severity == "info"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("no_secret")
@pytest.mark.parametrize(
    ("name", "value"),
    [("KVRAIL_SECRET", ""), ("KVRAIL_SECRET_FILE", "/none"), ("KUBERNETES_SERVICE_HOST", "x")],
)
def test_a_secret_that_would_stop_an_engine_is_an_error(monkeypatch, name, value):
    monkeypatch.setenv(name, value)

    assert process.secret()[1].severity == "error"


@pytest.mark.parametrize(
    ("bind", "advertise", "code"),
    [
        ("127.0.0.1", "192.0.2.1", None),
        ("127.0.0.1", None, "address_not_dialable"),
        ("127.0.0.1", "localhost", "address_not_dialable"),
        ("127.0.0.1", "a..b", "address_not_dialable"),
        ("127.0.0.1", "0.0.0.0", "invalid_setting"),
        ("203.0.113.77", None, "cannot_listen"),
    ],
)
def test_the_advertised_address_must_serve_other_hosts(bind, advertise, code):
    _, problem = process.address(Settings(bind_host=bind, advertise_host=advertise))

    assert (problem and problem.code) == code
