"""What `kvrail link` found. The fields are those of its JSON."""

from typing import Self

import msgspec

from ..core.errors import KVRailError


class Fault(msgspec.Struct, frozen=True):
    code: str
    message: str
    remedy: str
    context: dict[str, str]

    @classmethod
    def of(cls, error: KVRailError) -> Self:
        return cls(error.code, error.message, error.remedy, error.context)


class RailReport(msgspec.Struct, kw_only=True):
    name: str
    state: str
    local_device: str
    remote_device: str
    local_gid: str
    remote_gid: str
    mtu: int | None
    rate_gbps: float
    """What the slower of its two ports claims."""
    bytes: int
    """Its share of the reads over all rails together."""
    gb_per_s: float | None = None
    """Measured with this rail alone."""
    verified: bool = False
    fault: Fault | None = None


class LinkReport(msgspec.Struct, kw_only=True):
    peer: str
    device: str
    transport: str | None = None
    bytes: int = 0
    """Of one read."""
    gb_per_s: float | None = None
    verified: bool = False
    """Every byte was right, on all rails together and on each that is up."""
    leaked_regions: int = 0
    rails: list[RailReport] = []
    idle_ports: dict[str, str] = {}
    passed_over: dict[str, str] = {}
    """Why each faster transport was not used."""
    faults: list[Fault] = []

    @property
    def passed(self) -> bool:
        return self.verified and not self.faults and not self.leaked_regions
