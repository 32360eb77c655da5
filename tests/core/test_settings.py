import pytest

from kvrail.core.errors import InvalidSetting
from kvrail.core.settings import NIXL_SETTINGS, Settings


def test_text_from_a_command_line_or_a_chart_is_converted():
    given = {"overlap": "true", "lease_seconds": "2.5", "port_range": ["7000", 7010]}
    assert Settings.parse(given) == Settings(
        overlap=True, lease_seconds=2.5, port_range=(7000, 7010)
    )


@pytest.mark.parametrize(("typo", "meant"), [("lease_secs", "lease_seconds"), ("VERIFY", "verify")])
def test_an_unknown_key_suggests_the_nearest(typo, meant):
    with pytest.raises(InvalidSetting, match=f"unknown setting '{typo}'.*Did you mean '{meant}'"):
        Settings.parse({typo: 1})


@pytest.mark.parametrize("key", ["enforce_compat", "kv_port", "x", "timeout"])
def test_nothing_is_suggested_if_nothing_is_near(key):
    with pytest.raises(InvalidSetting, match="Remedy: The settings are"):
        Settings.parse({key: 1})


def test_all_of_nixls_settings_are_translated_at_once():
    given = {"verify": "all", "kv_lease_duration": 60, "enforce_handshake_compat": False}
    with pytest.raises(InvalidSetting) as refusal:
        Settings.parse(given)
    assert refusal.value.message.endswith(
        "NixlConnector's: kv_lease_duration, enforce_handshake_compat"
    )
    assert "kv_lease_duration: set lease_seconds." in refusal.value.remedy
    assert "enforce_handshake_compat: none is needed" in refusal.value.remedy
    assert NIXL_SETTINGS.keys().isdisjoint(Settings.__struct_fields__)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"transport": "ucx"}, "transport cannot be 'ucx': Expected one of auto, cuda_ipc"),
        ({"lease_seconds": 0}, "lease_seconds cannot be 0"),
        ({"read_timeout_seconds": float("nan")}, "read_timeout_seconds cannot be nan"),
        ({"port": 70_000}, "port cannot be 70000"),
        ({"port_range": [1, "x"]}, "port_range cannot be"),
        ({"rdma_devices": "mlx5_0"}, "rdma_devices cannot be 'mlx5_0'"),
        ({"port_range": [9, 8]}, r"must be \[first, last\]"),
        ({"lease_seconds": 700}, r"max_lease_seconds \(600\) is below"),
        ({"ignore_differences": ["attention_backend"]}, "Did you mean 'attention backend'"),
        ({"ignore_differences": ["config.rope_theta", "packing"]}, "cannot name 'packing'"),
    ],
)
def test_a_bad_value_is_named(given, said):
    with pytest.raises(InvalidSetting, match=said):
        Settings.parse(given)


def test_an_instance_is_checked_too():
    with pytest.raises(InvalidSetting, match="tcp_streams"):
        Settings(tcp_streams=0).checked()
