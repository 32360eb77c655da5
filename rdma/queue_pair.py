"""One end of a reliable connection."""

import secrets
import select
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from ..core.errors import KVRailError
from ..core.log import logger
from ..core.settings import Settings
from . import verbs
from .local_port import LocalPort
from .pairing import Endpoint
from .posting import Reads, borrowed_chain

# At 16 KiB a piece, this feeds a 400 Gb/s port for 2.7 ms while another thread has the GIL.
_SEND_DEPTH = 8192
# Enough for 400 Gb/s through the 5 ms that a busy thread keeps the GIL. More would only leave
# more behind a rail that turns out slow.
MAX_BYTES_IN_FLIGHT = 256 << 20
# Seven tries, 4.096 µs << 16 apart, give up on a silent peer after 1.9 s. A count of 7 would
# mean "for ever" to Soft-RoCE.
_ACK_TIMEOUT, _RETRIES = 16, 6
# Soft-RoCE answers "receiver not ready" when its transmit queue is full. Code 20 is 10 ms.
_NOT_READY_TIMER = 20
_HOP_LIMIT = 255
_POLL_BATCH = 32

_Number = Annotated[int, Meta(ge=0, lt=1 << 24)]


class Handle(msgspec.Struct, frozen=True, kw_only=True):
    """What the other end needs to know of a queue pair."""

    number: _Number
    first_packet: _Number
    lid: Annotated[int, Meta(ge=0, le=0xFFFF)]
    mtu: Literal[256, 512, 1024, 2048, 4096]
    concurrent_reads: Annotated[int, Meta(ge=1, le=255)]


class Failure(NamedTuple):
    status: str
    vendor_code: int


class QueuePair:
    """An initiator posts READs, and a responder only lets them in. One thread uses each."""

    poster = "pyverbs"

    def __init__(self, port: LocalPort, *, initiator: bool) -> None:
        api, nic, limits = verbs.load(), port.nic, port.nic.limits
        self._port, self._initiator, self._state = port, initiator, port.state()
        # An error flushes every request, signalled or not, so both queues are as deep.
        self.depth = min(_SEND_DEPTH, limits.max_qp_wr, limits.max_cqe) if initiator else 1
        self.descriptor = -1
        """Readable when an initiator has something to reap."""
        with ExitStack() as stack, self._checked("creating a queue pair"):
            self._channel = None
            if initiator:
                channel, self.descriptor = verbs.completion_channel(nic.context)
                self._channel = stack.enter_context(channel)
            self._cq = stack.enter_context(api.cq.CQ(nic.context, self.depth, None, self._channel))
            if initiator:
                self._cq.req_notify()
            attributes = api.qp.QPInitAttr(
                qp_type=api.enums.ibv_qp_type.IBV_QPT_RC,
                scq=self._cq,
                rcq=self._cq,
                cap=api.qp.QPCap(max_send_wr=self.depth, max_recv_wr=1),
                sq_sig_all=0,
            )
            self._qp = stack.enter_context(api.qp.QP(nic.domain, attributes))
            self._resources: ExitStack | None = stack.pop_all()
        self.handle = Handle(
            number=self._qp.qp_num,
            first_packet=secrets.randbits(24),
            lid=self._state.lid,
            mtu=self._state.mtu,  # pyright: ignore[reportArgumentType]
            concurrent_reads=min(
                limits.max_qp_init_rd_atom if initiator else limits.max_qp_rd_atom, 255
            ),
        )

    def connect(self, remote: Endpoint, theirs: Handle, settings: Settings) -> None:
        """The next hop must be resolved, or this waits for it with the GIL held."""
        api, ours = verbs.load(), self.handle
        route = api.addr.GlobalRoute(
            dgid=api.addr.GID(remote.gid.hex(":", 2)),
            sgid_index=self._state.gid_index,
            hop_limit=_HOP_LIMIT,
            traffic_class=settings.rdma_traffic_class,
        )
        mtu_code = min(ours.mtu, theirs.mtu).bit_length() - 8
        attributes = api.qp.QPAttr(port_num=self._port.number, path_mtu=mtu_code)
        # InfiniBand needs the global route only across subnets and on virtual functions, but
        # takes it everywhere.
        attributes.ah_attr = api.addr.AHAttr(
            dlid=theirs.lid,
            sl=settings.rdma_service_level,
            is_global=1,
            port_num=self._port.number,
            gr=route,
        )
        remote_read = api.enums.ibv_access_flags.IBV_ACCESS_REMOTE_READ
        attributes.qp_access_flags = 0 if self._initiator else remote_read
        attributes.dest_qp_num = theirs.number
        attributes.sq_psn, attributes.rq_psn = ours.first_packet, theirs.first_packet
        reads = min(ours.concurrent_reads, theirs.concurrent_reads)
        attributes.max_rd_atomic = reads if self._initiator else 1
        attributes.max_dest_rd_atomic = 1 if self._initiator else reads
        attributes.timeout, attributes.retry_cnt = _ACK_TIMEOUT, _RETRIES
        attributes.min_rnr_timer, attributes.rnr_retry = _NOT_READY_TIMER, _RETRIES
        with self._checked(f"connecting to {remote.address}"):
            self._qp.to_rts(attributes)

    def has_room(self, batches: int, requests: int, bytes_before: int) -> bool:
        """Whether one more batch may be posted, which would make so many unfinished."""
        return requests <= self.depth and bytes_before < MAX_BYTES_IN_FLIGHT

    def post(self, reads: Reads) -> None:
        """Post one batch, which will have one completion. The caller asks `has_room` first."""
        with borrowed_chain() as chain, self._checked("posting reads"):
            self._qp.post_send(chain.fill(reads))

    def take_back(self) -> int:
        """Forget the last batches, if they have not reached the NIC yet, and return how many."""
        return 0

    def reap(self) -> Iterator[Failure | None]:
        """None for each finished batch, in order. After a failure, only flushes can follow."""
        statuses = verbs.load().enums.ibv_wc_status
        count = _POLL_BATCH
        while count == _POLL_BATCH:
            with self._checked("polling for completions"):
                count, completions = self._cq.poll(_POLL_BATCH)
            for completion in completions:
                if completion.status != statuses.IBV_WC_SUCCESS:
                    yield Failure(verbs.status_name(completion.status), completion.vendor_err)
                    return
                yield None

    def rearm(self) -> None:
        """Take the event that made `descriptor` readable, and ask for the next. Then reap."""
        assert self._channel is not None
        with self._checked("taking a completion event"):
            self._channel.get_cq_event(self._cq)
            self._cq.ack_events(1)
            self._cq.req_notify()

    def close(self) -> None:
        """Fence: on return the NIC reads and writes nothing more for this queue pair."""
        resources, self._resources = self._resources, None
        if resources is None:
            return
        api = verbs.load()
        # Either step stops the NIC. Both fail only on a device that is already gone.
        with suppress(api.Error):
            stopped = api.qp.QPAttr(qp_state=api.enums.ibv_qp_state.IBV_QPS_ERR)
            self._qp.modify(stopped, api.enums.ibv_qp_attr_mask.IBV_QP_STATE)
        try:
            with self._checked("destroying a queue pair"):
                resources.close()
        except KVRailError as error:
            logger.error("%s", error)

    def _checked(self, doing: str) -> AbstractContextManager[None]:
        return verbs.checked(doing, nic=self._port.name)


def wait_for_completions(initiators: Iterable[QueuePair], seconds: float) -> list[QueuePair]:
    """Sleep without the GIL, and return those that must be rearmed."""
    by_descriptor = {queue_pair.descriptor: queue_pair for queue_pair in initiators}
    poller = select.poll()
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(max(seconds, 0) * 1000)]
