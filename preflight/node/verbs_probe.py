"""The probe that loads pyverbs and opens each NIC, as an engine does."""

from collections.abc import Iterator
from contextlib import closing

import msgspec

from ...core.errors import KVRailError
from ...rdma import verbs
from ...rdma.nic import Nic
from ...rdma.ports import Port
from ..findings import Finding, finding_from
from . import child


class Loaded(msgspec.Struct, tag=True):
    problem: Finding | None = None


class Opened(msgspec.Struct, tag=True):
    device: str
    problem: Finding | None = None
    max_region_bytes: int | None = None
    mtus: dict[str, tuple[int, int]] = {}
    """Each port's active and largest MTU."""


def probe(ports: list[Port]) -> Iterator[Loaded | Opened]:
    try:
        verbs.load()
    except KVRailError as error:
        # Only a warning: TCP works without it, and other connectors do not need it.
        yield Loaded(finding_from(error, "warning", "pyverbs"))
        return
    yield Loaded()
    for device in dict.fromkeys(port.device for port in ports):
        try:
            yield _open([port for port in ports if port.device == device])
        except KVRailError as error:
            yield Opened(device, finding_from(error, "error", device))


def _open(ports: list[Port]) -> Opened:
    with closing(Nic(ports)) as nic, verbs.checked("querying a port", nic=nic.description):
        found = {port.name: nic.context.query_port(port.number) for port in ports}
        mtus = {name: (128 << at.active_mtu, 128 << at.max_mtu) for name, at in found.items()}
        return Opened(nic.name, max_region_bytes=nic.limits.max_mr_size, mtus=mtus)


if __name__ == "__main__":
    child.answer(list[Port], probe)
