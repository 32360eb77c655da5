"""Which of our ports to join to which of a peer's. Pure."""

import ipaddress
from collections.abc import Collection, Sequence
from itertools import product
from typing import Annotated

import msgspec
from msgspec import Meta

from ..core.errors import BadMessage

MAX_PORTS = 64

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
Pair = tuple[int, int]
"""The positions of a local port and a remote one."""


class Endpoint(msgspec.Struct, frozen=True, kw_only=True):
    """A port, as a peer needs to know it."""

    device: Annotated[str, Meta(max_length=64)]
    port: Annotated[int, Meta(ge=0, le=255)]
    gid: Annotated[bytes, Meta(min_length=16, max_length=16)]
    infiniband: bool = False
    prefix_length: Annotated[int, Meta(ge=0, le=128)] = 128
    """How many of the GID's leading bits its subnet shares."""
    rate_gbps: Annotated[float, Meta(ge=0, le=1e6)] = 0

    @property
    def name(self) -> str:
        return f"{self.device}:{self.port}"

    @property
    def address(self) -> IpAddress:
        address = ipaddress.IPv6Address(self.gid)
        return address.ipv4_mapped or address

    def common_bits(self, other: "Endpoint") -> int:
        return 128 - (int.from_bytes(self.gid) ^ int.from_bytes(other.gid)).bit_length()

    def shares_subnet(self, other: "Endpoint") -> bool:
        return self.common_bits(other) >= self.prefix_length

    def can_address(self, other: "Endpoint") -> bool:
        return (self.infiniband, self.address.version) == (other.infiniband, other.address.version)


def next_pairs(
    local: Sequence[Endpoint],
    remote: Sequence[Endpoint],
    working: Collection[Pair] = (),
    failed: Collection[Pair] = (),
) -> list[Pair]:
    """The pairs to try next, so that in the end as many ports as can be have a working rail."""
    if len(remote) > MAX_PORTS:
        raise BadMessage(f"the peer offers {len(remote)} ports, and the limit is {MAX_PORTS}")

    def distance(pair: Pair) -> tuple[int, bool]:
        here, there = local[pair[0]], remote[pair[1]]
        # Routed fabrics tend to give each rail a range of its own.
        apart = 0 if here.shares_subnet(there) else 17 - here.common_bits(there) // 8
        return apart, pair[0] != pair[1]

    untried = [
        (i, j)
        for i, j in product(range(len(local)), range(len(remote)))
        if local[i].can_address(remote[j]) and (i, j) not in working and (i, j) not in failed
    ]
    untried.sort(key=distance)
    chosen: list[Pair] = []

    def uses(pair: Pair) -> tuple[int, int]:
        taken = (*working, *chosen)
        return sum(i == pair[0] for i, _ in taken), sum(j == pair[1] for _, j in taken)

    for pair in untried:
        if uses(pair) == (0, 0):
            chosen.append(pair)
    # When one side has more ports, the spare ones share a partner that is surely in reach.
    spare = [(i, j) for i, j in untried if not failed and local[i].shares_subnet(remote[j])]
    while spare := [pair for pair in spare if 0 in uses(pair)]:
        chosen.append(min(spare, key=lambda pair: sum(uses(pair))))
    return chosen
