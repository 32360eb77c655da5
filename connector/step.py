"""What passes between an engine's scheduler and its workers."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

from ..core.address import Address
from ..handshake.messages import Endpoint
from ..transfer.loads import Load


@dataclass
class StepWork(KVConnectorMetadata):
    loads: list[Load] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    frees: list[str] = field(default_factory=list)
    """vLLM frees a request's blocks only on its workers' word, so they repeat these."""
    settle: bool = False
    """The step computes a hand-off, and a drafter writes KV after the step's output is taken."""
    idle: bool = False
    """No request is running, so a worker that waits a moment for its copies delays nothing."""


@dataclass
class RankAddress(KVConnectorHandshakeMetadata):
    """Plain fields, as vLLM may serialise it with msgpack."""

    host: str
    port: int
    incarnation: bytes

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(Address(self.host, self.port), self.incarnation)
