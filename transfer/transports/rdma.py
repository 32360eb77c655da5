"""The transport between hosts: RDMA READs straight into the cache, over the nearest rails."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Annotated, Any

import msgspec
import numpy as np

from ...core import wire
from ...core.errors import CudaFailure, FabricError, RegistrationError
from ...core.log import Throttle, logger
from ...core.memory import AddressMap, Lattice, Pieces
from ...device import gpudirect
from ...device.gpus import find_gpu, read_gpus
from ...device.storage import Storage
from ...rdma import native, posters
from ...rdma.covering import Covering, may_be_covered
from ...rdma.keys import KeyMap, Keys, Pool
from ...rdma.local_port import LocalPort
from ...rdma.nic import Nic
from ...rdma.pairing import MAX_PORTS, Endpoint
from ...rdma.ports import Port
from ...rdma.rail import Target
from ...rdma.registry import Registry
from ...rdma.responder import Join, Joined, Responder
from ...rdma.selection import select_ports
from ...rdma.stripe import Stripe
from ..pool import Storages
from .base import Context, Link, Remote, Session, Transport
from .rdma_buffers import Bounces, scratch_memory

# A new rail reads this much, which is two packets at the largest MTU, from the peer's scratch
# memory into ours. Both are on the engines' devices, so that it also proves GPUDirect.
_PROBE_BYTES = 8192


class _Card(msgspec.Struct, frozen=True):
    ports: Annotated[list[Endpoint], msgspec.Meta(min_length=1, max_length=MAX_PORTS)]
    scratch: Keys


class RdmaTransport(Transport):
    name = "rdma"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._storages = Storages()
        self._local_keys: dict[int, Keys] = {}
        self.throttle = Throttle(burst=1, interval=60)
        with ExitStack() as resources:
            self.ports = self._open_ports(resources)
            nics = list({port.nic.name: port.nic for port in self.ports}.values())
            self._scratch = resources.enter_context(scratch_memory(context.device, _PROBE_BYTES))
            self._registry = Registry(nics, remote_read=context.serves, local_write=context.reads)
            resources.callback(self._registry.close)
            self._registry.add(self._scratch)
            resources.callback(self._registry.remove, self._scratch)
            # The other half is left to TCP, which stands by.
            self.bounces = Bounces(nics, context.device, context.settings.staging_bytes // 2)
            resources.callback(self.bounces.close)
            on_gpu = context.device.type == "cuda"
            self.needs_flush = on_gpu and gpudirect.read_support(context.device).needs_flush
            self._resources = resources.pop_all()
        self.pool = self._pool()
        if context.reads:
            native.load()  # So that its absence is logged at start-up.

    def expose(self, storage: Storage) -> bytes:
        self._registry.add(storage)
        self._storages.add(storage)
        self._local_keys[storage.index] = self._registry.keys(storage, remote=False)
        self.pool = self._pool()
        return wire.pack(self._registry.keys(storage, remote=True)) if self.context.serves else b""

    def withdraw(self, storage: Storage) -> None:
        self._storages.remove(storage)
        del self._local_keys[storage.index]
        self.pool = self._pool()
        self._registry.remove(storage)

    def card(self) -> bytes:
        endpoints = [port.endpoint for port in self.ports]
        return wire.pack(_Card(endpoints, self._registry.keys(self._scratch, remote=True)))

    def connect(self, remote: Remote) -> Link:
        card = wire.unpack(remote.card, _Card)
        nics = {endpoint.device for endpoint in card.ports}
        reach = [desc.reach.get(self.name) for desc in remote.memory]
        keys = {index: wire.unpack(packed, Keys) for index, packed in enumerate(reach) if packed}
        extents = [(0, desc.length if i in keys else 0) for i, desc in enumerate(remote.memory)]
        theirs = Pool(AddressMap(extents, f"the memory of {remote.address}"), KeyMap(keys, nics))

        ours = self._registry.keys(self._scratch, remote=False)
        bounds = AddressMap([(0, _PROBE_BYTES)], "the scratch memory")
        scratches = (
            Pool(bounds, KeyMap({0: card.scratch}, nics)),
            Pool(bounds, KeyMap({0: ours}, ours.nics)),
        )
        small, full = (
            posters.plan(Lattice.of(Pieces(*np.array([[0], [0], [size]]))), *scratches)
            for size in (1, _PROBE_BYTES)
        )
        target = Target(
            remote.address,
            self.context.settings,
            ask=lambda join: wire.unpack(remote.call(wire.pack(join)), Joined),
            probes=(small, full),
        )
        return RdmaLink(self, Stripe(self.ports, card.ports, target), theirs)

    def open_session(self) -> Session:
        return _RdmaSession(Responder(self.ports, self.context.settings))

    def regions(self) -> list[dict[str, Any]]:
        registries = [self._registry, *(bounce.registry for bounce in list(self.bounces.made))]
        return [region for registry in registries for region in registry.snapshot()]

    def close(self) -> None:
        self._resources.close()

    def _open_ports(self, resources: ExitStack) -> list[LocalPort]:
        settings, device = self.context.settings, self.context.device
        torch_index = device.index if device.type == "cuda" else None
        gpus = [] if torch_index is None else read_gpus()
        gpu = None if torch_index is None else find_gpu(torch_index, gpus)
        selection = select_ports(settings, gpu, gpus)
        # Ports that nobody asked for are often down, or another pod's.
        level = logging.WARNING if settings.rdma_devices else logging.DEBUG
        for fault in selection.faults.values():
            logger.log(level, "kvrail leaves out a port: %s", fault)
        by_device: dict[str, list[Port]] = defaultdict(list)
        for port in selection.ports[:MAX_PORTS]:
            by_device[port.device].append(port)
        opened: list[LocalPort] = []
        refusals: list[FabricError] = []
        for ports in by_device.values():
            try:
                nic = resources.enter_context(closing(Nic(ports)))
            except FabricError as refusal:
                refusals.append(refusal)
                continue
            for port in ports:
                gid = port.gid(settings.rdma_gid_index)
                assert gid is not None
                opened.append(LocalPort(nic, port, gid, torch_index))
        if not opened:
            raise refusals[0]
        for refusal in refusals:
            logger.warning("kvrail leaves out a NIC: %s", refusal)
        return opened

    def _pool(self) -> Pool:
        nics = {port.nic.name for port in self.ports}
        return Pool(self._storages.map, KeyMap(self._local_keys, nics))


class RdmaLink(Link):
    def __init__(self, transport: RdmaTransport, stripe: Stripe, theirs: Pool) -> None:
        self._transport, self._stripe, self._theirs = transport, stripe, theirs

    def read_lattice(self, lattice: Lattice, deadline: float) -> Mapping[str, int]:
        moved: Counter[str] = Counter()
        if may_be_covered(lattice) and not posters.beats_covering(self._stripe.slowest_gbps):
            covering = Covering(lattice)
            if covering.covers_any and self._read_covering(covering, deadline, moved):
                lattice = Lattice.of(covering.rest)
        if lattice.size:
            moved.update(self._read_into_cache(lattice, deadline))
        return moved

    def read_directly(
        self, pieces: Pieces, deadline: float, *, only: str | None = None
    ) -> Mapping[str, int]:
        """One work request for each piece. `only` names a rail, in order to test it alone."""
        return self._read_into_cache(Lattice.of(pieces), deadline, only)

    def take_effort(self) -> Mapping[str, tuple[int, float]]:
        return self._stripe.take_effort()

    def rails(self) -> list[dict[str, Any]]:
        return self._stripe.snapshot()

    def close(self) -> None:
        self._stripe.close()

    def _read_into_cache(
        self, lattice: Lattice, deadline: float, only: str | None = None
    ) -> Mapping[str, int]:
        moved = self._stripe.read(lattice, self._theirs, self._transport.pool, deadline, only=only)
        if self._transport.needs_flush:
            gpudirect.flush_writes(self._transport.context.device)
        return moved

    def _read_covering(self, covering: Covering, deadline: float, moved: Counter[str]) -> bool:
        """False if there is no memory for a buffer, which leaves the slow way."""
        with ExitStack() as stack:
            try:
                bounce = stack.enter_context(self._transport.bounces.lend(deadline))
            except (RegistrationError, CudaFailure) as error:
                message = f"kvrail reads tiny pieces one by one, for want of a buffer: {error}"
                self._transport.throttle.log(logging.WARNING, "bounce", message)
                return False
            for reads, scatter in covering.rounds(bounce.size):
                moved.update(self._stripe.read(reads, self._theirs, bounce.pool, deadline))
                bounce.scatter(scatter, self._transport.pool.bounds)
        return True


class _RdmaSession(Session):
    def __init__(self, responder: Responder) -> None:
        self._responder = responder

    def answer(self, question: bytes) -> bytes:
        return wire.pack(self._responder.answer(wire.unpack(question, Join)))

    def close(self) -> None:
        self._responder.close()
