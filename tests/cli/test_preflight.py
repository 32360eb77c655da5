import json

import pytest
from typer.testing import CliRunner

from kvrail.cli.main import app
from tests.preflight import trees


@pytest.fixture
def preflight(tmp_path):
    trees.paired(tmp_path, 2, nics={1: {"state": "1: DOWN"}})
    variables = dict.fromkeys(
        ("CUDA_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    )
    runner = CliRunner(env=variables | {"VLLM_HOST_IP": "127.0.0.1"})
    command = ["preflight", "--sysfs-root", str(tmp_path)]
    return lambda *arguments: runner.invoke(app, [*command, *map(str, arguments)])


def test_the_plan_the_findings_and_the_transport_are_printed(preflight):
    result = preflight("--require", "rdma", "--kv-cache-size", "60GiB")

    assert result.exit_code == 0
    words = " ".join(result.stdout.split())
    assert "GPU1 mlx5_0:1 (SYS) PIX mlx5_1" in words
    assert "warning [port_down] mlx5_1:1" in words
    assert "Transport between hosts: rdma" in words


def test_diagnose_reads_what_was_saved(preflight, tmp_path):
    live = preflight("--json", "--save", tmp_path / "node.json", "--html", tmp_path / "node.html")

    later = CliRunner().invoke(app, ["diagnose", str(tmp_path / "node.json"), "--json"])

    assert json.loads(later.stdout) == json.loads(live.stdout) | {"inputs": ["snapshot"]}
    assert "cross_socket_path" in (tmp_path / "node.html").read_text()


@pytest.mark.parametrize(
    ("config", "status"),
    [
        ({"rdma_devices": ["mlx5_1"]}, 1),
        ({"kv_role": "kv_producer", "kv_connector_extra_config": {"rdma_devices": ["mlx5_1"]}}, 1),
        ({"kv_connector": "NixlConnector", "kv_connector_extra_config": {"backends": ["UCX"]}}, 0),
    ],
)
def test_settings_are_taken_as_vllm_takes_them(preflight, config, status):
    assert preflight("--settings", json.dumps(config)).exit_code == status


@pytest.mark.parametrize(
    ("option", "value", "reason"),
    [
        ("--kv-cache-size", "lots", "not the size of a cache"),
        ("--settings", "{a: 1}", "not JSON"),
        ("--settings", "[]", "no object"),
        ("--settings", '{"rdma_device": []}', "Did you mean 'rdma_devices'"),
        ("--save", "/no/such/directory/node.json", "cannot write"),
        ("--sysfs-root", "/no/such/directory", "not a sysfs tree"),
        ("--require", "carrier-pigeon", "rdma"),
    ],
)
def test_bad_usage_exits_with_2_and_names_the_cause(preflight, option, value, reason):
    result = preflight(option, value)

    assert result.exit_code == 2
    assert reason in result.output
