"""A port of an open NIC, with the address that kvrail chose on it."""

import ipaddress
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import psutil

from ..core.faults import NoUsableGid, PortDown
from . import verbs
from .gids import Gid
from .next_hop import NextHop
from .nic import Nic
from .pairing import Endpoint
from .placement import Placement
from .ports import Port, find_gid

_INFINIBAND_PREFIX_BITS = 64


class PortState(NamedTuple):
    """What can change while a process runs."""

    gid_index: int
    lid: int
    mtu: int


class LocalPort:
    def __init__(self, nic: Nic, port: Port, gid: Gid, torch_index: int | None) -> None:
        """`torch_index` is the GPU whose memory the port carries, if it is not the host's."""
        self.nic, self.number, self.name = nic, port.number, port.name
        self._port, self._gid, self._torch_index = port, gid, torch_index
        self.endpoint = Endpoint(
            device=port.device,
            port=port.number,
            gid=ipaddress.IPv6Address(gid.value).packed,
            infiniband=port.infiniband,
            prefix_length=_INFINIBAND_PREFIX_BITS if port.infiniband else _prefix_length(gid),
            rate_gbps=port.rate_gbps or 0,
        )

    @cached_property
    def placement(self) -> Placement:
        return Placement.read(self._port.describe(), self._port.pci_address, self._torch_index)

    def state(self) -> PortState:
        """Raises if the port cannot carry a rail now."""
        states, nic = verbs.load().enums.ibv_port_state, self._port.describe()
        with verbs.checked("querying the port", nic=nic):
            attributes = self.nic.context.query_port(self.number)
        if attributes.state != states.IBV_PORT_ACTIVE:
            state = states(attributes.state).name.removeprefix("IBV_PORT_")
            raise PortDown(f"{self.name} is {state}", nic=nic)
        gid = find_gid(self._port, self._gid)
        if gid is None:
            raise NoUsableGid(f"{self.name} has lost its GID {self.endpoint.address}", nic=nic)
        self._gid = gid
        return PortState(gid.index, attributes.lid, mtu=128 << attributes.active_mtu)

    def next_hop(self, remote: Endpoint) -> NextHop | None:
        """None where the address is not one that IP routes."""
        if self._port.infiniband or not self._gid.routable:
            return None
        return NextHop(self.endpoint.address, self._gid.interface, remote.address)


def _prefix_length(gid: Gid) -> int:
    """In bits of the GID, where an IPv4 address is the last 32."""
    for entry in psutil.net_if_addrs().get(gid.interface or "", []):
        with suppress(ValueError):  # One entry is the MAC address.
            if ipaddress.ip_address(entry.address) == gid.address:
                mask = ipaddress.ip_address(entry.netmask or "")
                return 128 - mask.max_prefixlen + int(mask).bit_count()
    return 128
