import socket
from types import SimpleNamespace

import pytest

from kvrail.core import address
from kvrail.core.address import Address, Hosts, candidate_ports
from kvrail.core.errors import InvalidInput, InvalidSetting
from kvrail.core.settings import Settings


@pytest.mark.parametrize(
    ("text", "parts"), [("a.b:80", ("a.b", 80)), ("[fd00::1]:9", ("fd00::1", 9))]
)
def test_an_address_is_written_as_it_is_read(text, parts):
    assert (Address.parse(text), str(Address(*parts))) == (parts, text)


@pytest.mark.parametrize(
    "text", ["", "host", ":80", "h:0", "h:65536", "h:-1", "h:٣", "h:" + "9" * 5000]
)
def test_what_is_not_an_address_is_refused(text):
    with pytest.raises(InvalidInput, match="is not an address"):
        Address.parse(text)


@pytest.mark.parametrize(
    ("given", "hosts"),
    [
        ({}, ("own", "own")),
        ({"bind_host": "bound"}, ("bound", "bound")),
        ({"bind_host": "0.0.0.0"}, ("0.0.0.0", "own")),
        ({"advertise_host": "public"}, ("own", "public")),
    ],
)
def test_each_host_has_a_default(given, hosts):
    assert Hosts.of(Settings(**given), "own") == hosts


def test_a_wildcard_is_not_advertised():
    with pytest.raises(InvalidSetting, match="no address that a peer can dial"):
        Hosts.of(Settings(advertise_host="::"))


def test_a_range_leaves_the_fixed_port_to_its_owner():
    settings = Settings(port=7001, port_range=(7000, 7002))
    assert list(candidate_ports(settings)) == [7000, 7002]
    assert list(candidate_ports(settings, settings.port)) == [7001]
    assert list(candidate_ports(Settings())) == [0]


def test_the_own_address_is_on_the_default_route(tmp_path, monkeypatch):
    hosts = {"side": "192.0.2.1", "main": "192.0.2.2", "spare": "192.0.2.3"}
    interfaces = {k: [SimpleNamespace(family=socket.AF_INET, address=v)] for k, v in hosts.items()}
    monkeypatch.setattr(address.psutil, "net_if_addrs", lambda: interfaces)
    assert address.routed_host(tmp_path) == "127.0.0.1"
    (tmp_path / "route").write_text(
        "Iface Destination Gateway Flags RefCnt Use Metric Mask\n"
        "side 000200C0 00000000 0001 0 0 0 00FFFFFF\n"
        "spare 00000000 FE0200C0 0003 0 0 200 00000000\n"
        "main 00000000 FE0200C0 0003 0 0 100 00000000\n"
    )
    assert address.routed_host(tmp_path) == hosts["main"]
