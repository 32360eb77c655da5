"""The transport between hosts: RDMA over the nearest rails, through staging where it must."""

import ctypes
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Annotated, Any

import msgspec
import torch

from ...core import faults, wire
from ...core.errors import (
    BadMessage,
    ChecksumMismatch,
    InvalidSetting,
    KVRailError,
    RegistrationError,
)
from ...core.log import Throttle, logger, printable
from ...core.memory import AddressMap, Pieces
from ...device import gpudirect
from ...device.storage import Storage
from ...handshake.messages import Refusal
from ...rdma.fabric import Fabric
from ...rdma.keys import KeyMap, Keys
from ...rdma.local_port import LocalPort
from ...rdma.pairing import MAX_PORTS, Endpoint
from ...rdma.queue_pair import QueuePair
from ...rdma.rail import Rail, Staging, Survey, Target
from ...rdma.rails import Rails
from ...rdma.responder import Join, Joined, Loan, Responder
from ..queue import CompletionQueue, Fault, Kind, Share
from ..storages import Storages
from .base import NOWHERE, Context, Link, Remote, Session, Transport
from .rdma_link import RdmaLink, Reading, probe

# A NIC will not take GPU memory, or takes it and then does not reach it.
_NO_GPUDIRECT = (
    faults.NoGpuDirect,
    faults.SmallBar1,
    faults.TranslatingIommu,
    faults.CrossSocketPath,
    faults.AcsRedirect,
)
_MISSES = (*_NO_GPUDIRECT, ChecksumMismatch, faults.RemoteAccessDenied, faults.CompletionFailed)
# The question for the metadata as it is now. Any other is a `Join`.
_SURVEY = b""


class _Metadata(msgspec.Struct, frozen=True):
    ports: Annotated[list[Endpoint], msgspec.Meta(min_length=1, max_length=MAX_PORTS)]
    scratch: Keys
    staging: str = "never"
    """Its rdma_staging, or "always" if it has turned out to need that."""
    reason: Refusal | None = None
    """Why it needs that."""
    expects_more: bool = False


class RdmaTransport(Transport):
    name = "rdma"

    def __init__(self, context: Context, storages: Storages, queue: CompletionQueue) -> None:
        super().__init__(context, storages, queue)
        settings, device = context.settings, context.device
        self._throttle = Throttle(burst=1, interval=60)
        self._staging = _staging_memory(queue)
        self._unreached: dict[Storage, KVRailError] = {}
        self._needs_flush = device.type == "cuda" and gpudirect.read_support(device).needs_flush
        self._fabric = Fabric(settings, device, serves=context.serves, reads=context.reads)

    @property
    def _is_staged(self) -> bool:
        return bool(self._unreached) or self.context.settings.rdma_staging == "always"

    @property
    def _reason(self) -> KVRailError | None:
        return next(iter(list(self._unreached.values())), None)

    def expose(self, storage: Storage) -> bytes:
        if self._is_staged:
            self._fabric.add_staging(self._staging)
            if reason := self._reason:
                self._unreached[storage] = reason
            return b""
        try:
            self._fabric.add(storage)
        except _NO_GPUDIRECT as error:
            if self.context.settings.rdma_staging == "never":
                raise
            self._fabric.add_staging(self._staging)
            self._unreached[storage] = error
            logger.warning("%s", printable(f"kvrail's RDMA goes through host memory: {error}"))
        keys = self.context.serves and self._fabric.keys(storage, remote=True)
        return wire.pack(keys) if keys else b""

    def withdraw(self, storage: Storage) -> None:
        self._unreached.pop(storage, None)
        self._fabric.remove(storage)

    def metadata(self) -> bytes:
        fabric, scratch, reason = self._fabric, self.storages.scratch, self._reason
        ports, expects_more = fabric.offer()
        keys = not self._is_staged and fabric.keys(scratch and scratch.storage, remote=True)
        return wire.pack(
            _Metadata(
                [port.endpoint for port in ports],
                keys or Keys([], {}),
                "always" if self._is_staged else self.context.settings.rdma_staging,
                reason and Refusal.of(reason),
                expects_more,
            )
        )

    def connect(self, remote: Remote) -> Link:
        peer = _Peer(remote)
        theirs, may_stage = peer.metadata, self.context.settings.rdma_staging != "never"
        reason = theirs.reason.as_error(remote.address) if theirs.reason else self._reason
        if theirs.staging == "always" and not may_stage:
            raise InvalidSetting(
                'the peer stages its RDMA, and rdma_staging is "never" here',
                remedy='Set rdma_staging to "auto" here.',
                peer=remote.address,
            )
        staging = "both" if theirs.staging == "always" else "reader" if self._is_staged else "none"
        try:
            link = self._connect(peer, staging)
        except _MISSES as error:
            if staging == "both" or theirs.staging == "never" or not may_stage:
                raise
            # Nothing tells which of the two NICs misses.
            link, reason = self._connect(peer, "both"), error
            text = f"kvrail's RDMA from {remote.address} goes through host memory: {error}"
            self._throttle.log(logging.WARNING, "missed", text)
        if reason:
            link.passed_over["gpudirect"] = reason
        return link

    def open_session(self) -> Session:
        responder = Responder(self._fabric.find, self.context.settings, self._lend)
        return _RdmaSession(responder, self.metadata)

    def regions(self) -> list[dict[str, Any]]:
        return self._fabric.regions()

    def close(self) -> None:
        self._fabric.close()

    # Reading.

    def _connect(self, peer: "_Peer", staging: Staging) -> Link:
        fabric, scratch, storages = (
            self._fabric,
            self.storages.scratch,
            list(self.storages.by_index),
        )
        assert scratch
        if staging != "none":
            fabric.add_staging(self._staging)

        def ours(rail: Rail, memory: Sequence[Storage | None]) -> Pieces | None:
            nic = rail.queue_pairs[0].nic
            keys = [fabric.keys(each, remote=False, nic=nic) for each in memory]
            return _regions(dict(enumerate(keys)), nic.name) if staging == "none" else None

        reading = Reading(
            self.queue,
            self.context.settings,
            staging,
            cache_regions=lambda rail: (peer.cache_regions(rail), ours(rail, storages)),
            scratch_regions=lambda rail: (
                peer.scratch_regions(rail),
                ours(rail, [scratch.storage]),
            ),
            flush=self._flush if staging == "none" else lambda: None,
            may_cover=self._may_cover,
        )

        def link_over(ports: Callable[[], tuple[Sequence[LocalPort], bool]]) -> Link:
            def survey(*, anew: bool = True) -> Survey:
                (here, expects_more), there = ports(), peer.survey() if anew else peer.metadata
                return Survey(here, there.ports, expects_more or there.expects_more)

            target = Target(
                peer.remote.address,
                self.context.settings,
                ask=lambda join: wire.unpack(peer.remote.call(wire.pack(join)), Joined),
                probe=partial(probe, reading, scratch, peer.remote.proof),
                survey=survey,
                staging=staging,
                first_release=not peer.remote.proof,
            )
            rails = Rails(survey(anew=False), target)
            return RdmaLink(reading, rails, peer.extents(staging), self.storages.map)

        try:
            return link_over(fabric.offer)
        except faults.RailUnreachable as error:
            if not (names := [port.name for port in fabric.open_further(peer.metadata.ports)]):
                raise
            try:
                link = link_over(lambda: (list(filter(None, map(fabric.find, names))), False))
            except faults.RailUnreachable as second:
                error.context["further_nics"] = f"{', '.join(names)} failed too: {second.message}"
                raise error from error.__cause__
            text = f"kvrail reads over {', '.join(names)}, as no nearer NIC works: {error}"
            self._throttle.log(logging.WARNING, "further", text)
            link.passed_over["nearest_nic"] = error
            return link

    def _flush(self) -> None:
        if self._needs_flush:
            gpudirect.flush_writes(self.context.device)

    def _may_cover(self) -> bool:
        """Only when it is first needed, as it counts against the limit on locked memory."""
        try:
            self._fabric.add_staging(self._staging)
        except RegistrationError as error:
            text = f"kvrail reads tiny pieces one by one, for want of a buffer: {error}"
            self._throttle.log(logging.WARNING, "staging", text)
            return False
        return True

    # Lending.

    def _lend(self, join: Join, queue_pairs: list[QueuePair], resources: ExitStack) -> Loan:
        scratch, nic = self.storages.scratch, queue_pairs[0].nic
        memory = [*self.storages.by_index, scratch and scratch.storage]
        if not join.wants_loan and nic.name in self._fabric.reopened:
            # Such a key could by now be another region's.
            raise faults.PortDown(f"{nic.name} was reset, and the reader has its former keys")
        if not join.handle.mailbox:
            return Loan([self._fabric.keys(each, remote=True, nic=nic) for each in memory])
        if self.context.settings.rdma_staging == "never":
            raise BadMessage('rdma_staging is "never" here')
        self._fabric.add_staging(self._staging)
        extents = [(each.base, each.length) if each else (0, 0) for each in memory]
        link = self.queue.link(AddressMap(extents, "this engine's memory"), NOWHERE)
        resources.enter_context(closing(link))
        for queue_pair in queue_pairs:
            link.add_gathering(self._end_gathering, queue_pair.for_native_code())
        return Loan([None] * len(memory))

    def _end_gathering(self, fault: Fault, _: list[Share]) -> None:
        """A reader that leaves reports that itself."""
        if fault.kind in (Kind.BAD_MESSAGE, Kind.OUT_OF_BOUNDS, Kind.CUDA_FAILURE):
            text = f"kvrail could not gather a peer's read: {fault.text.decode()}"
            self._throttle.log(logging.ERROR, "gather", text)


class _Peer:
    """What a reader knows of a lender's ports and keys."""

    def __init__(self, remote: Remote) -> None:
        self.remote, self.metadata = remote, wire.unpack(remote.metadata, _Metadata)
        self.survey()

    def survey(self) -> _Metadata:
        # Release 0.1 does not know the question.
        if self.remote.proof:
            self.metadata = wire.unpack(self.remote.call(_SURVEY), _Metadata)
        return self.metadata

    def extents(self, staging: Staging) -> AddressMap:
        lengths = (
            desc.length if desc.reach.get("rdma") or staging == "both" else 0
            for desc in self.remote.memory
        )
        return AddressMap([(0, length) for length in lengths], str(self.remote.address))

    def cache_regions(self, rail: Rail) -> Pieces:
        if rail.loan:
            return _regions(dict(enumerate(rail.loan.keys[:-1])), rail.remote.device)
        reach = enumerate(desc.reach.get("rdma") for desc in self.remote.memory)
        keys = {index: wire.unpack(packed, Keys) for index, packed in reach if packed}
        return _regions(keys, rail.remote.device)

    def scratch_regions(self, rail: Rail) -> Pieces:
        keys = rail.loan.keys[-1:] if rail.loan else [self.metadata.scratch]
        return _regions(dict(enumerate(keys)), rail.remote.device)


class _RdmaSession(Session):
    def __init__(self, responder: Responder, metadata: Callable[[], bytes]) -> None:
        self._responder, self._metadata = responder, metadata

    def answer(self, question: bytes) -> bytes:
        if question == _SURVEY:
            return self._metadata()
        return wire.pack(self._responder.answer(wire.unpack(question, Join)))

    def close(self) -> None:
        self._responder.close()


def _regions(storages: Mapping[int, Keys | None], nic: str) -> Pieces:
    return KeyMap({index: keys for index, keys in storages.items() if keys}, [nic]).of(nic)


def own_storage(index: int, tensor: torch.Tensor, label: str) -> Storage:
    """Memory that the transport registers for itself."""
    return Storage(index, tensor.data_ptr(), tensor.nbytes, tensor, label, call_site="kvrail")


def _staging_memory(queue: CompletionQueue) -> Storage:
    address, size = queue.staging()
    tensor = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    return own_storage(0, tensor, "the staging buffers")
