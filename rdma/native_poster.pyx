# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Cuts a read into work requests, posts them and reaps them, without Python for any of them.

It reaches a queue pair through pyverbs' own declarations, so scripts/install-pyverbs.sh compiles it
against the source of the pyverbs that it is for. rdma/native.py is its only caller.
"""

from libc.errno cimport EINVAL, EIO, errno
from libc.stdint cimport INT64_MAX, int64_t, uint32_t, uint64_t
from libc.stdlib cimport abs
from libc.string cimport memcpy
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from pyverbs.qp cimport QP

cdef extern from "<poll.h>" nogil:
    enum: POLLIN
    struct pollfd:
        int fd
        short events, revents
    int poll(pollfd *descriptors, unsigned long count, int milliseconds)

# pyverbs declares these too, but as needing the GIL.
cdef extern from "<infiniband/verbs.h>" nogil:
    enum: IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, IBV_WC_SUCCESS
    struct ibv_comp_channel:
        int fd
    struct ibv_cq:
        ibv_comp_channel *channel
    struct ibv_qp:
        ibv_cq *send_cq
    struct ibv_sge:
        uint64_t addr
        uint32_t length, lkey
    struct ibv_send_wr:
        uint64_t wr_id
        ibv_send_wr *next
        ibv_sge *sg_list
        int num_sge, opcode, send_flags
        uint64_t remote_addr "wr.rdma.remote_addr"
        uint32_t rkey "wr.rdma.rkey"
    struct ibv_wc:
        int status
        uint32_t vendor_err
    int ibv_post_send(ibv_qp *qp, ibv_send_wr *first, ibv_send_wr **refused)
    int ibv_poll_cq(ibv_cq *cq, int count, ibv_wc *completions)
    int ibv_req_notify_cq(ibv_cq *cq, int solicited_only)
    int ibv_get_cq_event(ibv_comp_channel *channel, ibv_cq **cq, void **context)
    void ibv_ack_cq_events(ibv_cq *cq, unsigned int count)

cdef enum:
    CHAIN_LENGTH = 500
    # 4 GiB at most, which a 400 Gb/s port takes 86 ms over.
    BACKLOG = 512
    MAX_QUEUES = 256

MAX_BATCHES = BACKLOG


cdef struct Pieces:
    const int64_t *source
    const int64_t *destination
    const int64_t *length
    int64_t size


cdef struct Side:
    const int64_t *lengths
    int64_t storages
    int storage_bits
    const int64_t *starts
    int64_t regions
    # The one that `room_at` found last.
    int64_t region


cdef struct Walk:
    # A place in a lattice. The loose pieces are the row after the last.
    Pieces rows, columns, rest
    Side remote, local
    int64_t limit
    int64_t row, column, skip


cdef struct Request:
    int64_t source, destination, length


cdef struct Nic:
    const int64_t *shifts
    const int64_t *keys


cdef struct Batch:
    Walk walk
    Nic remote, local
    int64_t requests, size


cdef inline bint holds(Side *side, int64_t address, int64_t length) noexcept nogil:
    cdef int64_t storage = address >> side.storage_bits
    if not 0 <= storage < side.storages:
        return False
    # Subtracting cannot overflow, whatever length a peer sent.
    return 0 < length <= side.lengths[storage] - (address - (storage << side.storage_bits))


cdef inline int64_t room_at(Side *side, int64_t address) noexcept nogil:
    """Find the region of `address`, and return how much of it is left: 0 if there is none."""
    cdef int64_t storage = address >> side.storage_bits, region = storage, span
    # Unless a storage is split or withdrawn, its region has its number.
    if region >= side.regions or not side.starts[region] <= address < start_after(side, region):
        region, span = 0, side.regions
        while span > 1:
            region += (span >> 1) * (side.starts[region + (span >> 1)] <= address)
            span -= span >> 1
        if not span or side.starts[region] > address:
            return 0
    if side.starts[region] >> side.storage_bits != storage:
        return 0
    side.region = region
    return start_after(side, region) - address


cdef inline int64_t start_after(Side *side, int64_t region) noexcept nogil:
    return side.starts[region + 1] if region + 1 < side.regions else INT64_MAX


cdef inline bint at_end(Walk *walk) noexcept nogil:
    return walk.row == walk.rows.size and walk.column == walk.rest.size


cdef inline bint step(Walk *walk, Request *request, int64_t max_length) noexcept nogil:
    """Take the next request, unless it is over `max_length`. Its length is 0 if out of bounds."""
    cdef bint loose = walk.row == walk.rows.size
    cdef Pieces *pieces = &walk.rest if loose else &walk.columns
    cdef int64_t source = pieces.source[walk.column], destination = pieces.destination[walk.column]
    cdef int64_t length = pieces.length[walk.column]
    if not loose:
        source += walk.rows.source[walk.row]
        destination += walk.rows.destination[walk.row]
    request.length = 0
    if not (holds(&walk.remote, source, length) and holds(&walk.local, destination, length)):
        return False
    request.source, request.destination = source + walk.skip, destination + walk.skip
    request.length = min(
        length - walk.skip,
        walk.limit,
        room_at(&walk.remote, request.source),
        room_at(&walk.local, request.destination),
    )
    if not 0 < request.length <= max_length:
        return False
    walk.skip += request.length
    if walk.skip == length:
        walk.skip, walk.column = 0, walk.column + 1
        if not loose and walk.column == pieces.size:
            walk.row, walk.column = walk.row + 1, 0
    return True


cdef class Requests:
    """The work requests of one lattice. They are worked out as they are posted, and not stored."""

    cdef Walk walk
    cdef list arrays
    # Means nothing unless the pieces are within bounds.
    cdef readonly int64_t total_bytes

    def __init__(self, lattice, remote, local, int storage_bits):
        """Each side is its storages' lengths and its regions' starts. All arrays are contiguous."""
        self.arrays = []
        rows, columns, rest = lattice
        self.walk.rows = self.keep_pieces(rows)
        self.walk.columns = self.keep_pieces(columns)
        self.walk.rest = self.keep_pieces(rest)
        if not self.walk.columns.size:
            self.walk.rows.size = 0
        self.keep_side(&self.walk.remote, remote, storage_bits)
        self.keep_side(&self.walk.local, local, storage_bits)
        self.total_bytes = (
            self.walk.rows.size * sum_of_lengths(self.walk.columns) + sum_of_lengths(self.walk.rest)
        )

    def cut(self, int64_t max_bytes, int64_t max_count):
        """Each batch's (place, requests, bytes), or None if any piece is out of bounds."""
        if max_bytes < 1 or not 0 < max_count <= CHAIN_LENGTH:
            raise ValueError("no batch can keep these limits")
        self.walk.limit = max_bytes
        cdef Walk walk = self.walk
        cdef Request request
        cdef int64_t count, size
        # With the GIL: this takes nanoseconds a piece, and winning the GIL back can take 5 ms.
        batches = []
        while not at_end(&walk):
            place = walk.row, walk.column, walk.skip
            count = size = 0
            while count < max_count and not at_end(&walk):
                if not step(&walk, &request, max_bytes - size):
                    break
                count, size = count + 1, size + request.length
            if not request.length:
                return None
            batches.append((place, count, size))
        return batches

    def copy(self, const int64_t[::1] from_shifts, const int64_t[::1] to_shifts):
        """Copy the pieces within this process, up to any that is out of bounds: then False."""
        cdef Walk walk = self.walk
        cdef Request request
        if len(from_shifts) != walk.remote.regions or len(to_shifts) != walk.local.regions:
            raise ValueError("the shifts are not those of these regions")
        walk.limit = INT64_MAX
        with nogil:
            while not at_end(&walk) and step(&walk, &request, walk.limit):
                memcpy(
                    <void *>(request.destination + to_shifts[walk.local.region]),
                    <void *>(request.source + from_shifts[walk.remote.region]),
                    request.length,
                )
        return at_end(&walk)

    cdef const int64_t *keep(self, const int64_t[::1] array) except? NULL:
        self.arrays.append(array)
        return &array[0]

    cdef Pieces keep_pieces(self, pieces) except *:
        source, destination, length = pieces
        if not len(source) == len(destination) == len(length):
            raise ValueError("the arrays of the pieces differ in length")
        return Pieces(self.keep(source), self.keep(destination), self.keep(length), len(length))

    cdef keep_side(self, Side *side, arrays, int storage_bits):
        lengths, starts = arrays
        side.lengths, side.storages = self.keep(lengths), len(lengths)
        side.starts, side.regions = self.keep(starts), len(starts)
        side.storage_bits = storage_bits


cdef int64_t sum_of_lengths(Pieces pieces) noexcept:
    cdef int64_t total = 0, index
    for index in range(pieces.size):
        total += pieces.length[index]
    return total


cdef Nic nic_of(const int64_t[::1] shifts, const int64_t[::1] keys, Side *side) except *:
    if not shifts.shape[0] == keys.shape[0] == side.regions:
        raise ValueError("the keys are not those of these regions")
    return Nic(&shifts[0], &keys[0])


cdef struct Lane:
    ibv_qp *qp
    int64_t free_requests, free_bytes
    # Counts of batches since the start. The backlog is a ring, and each trails the one before.
    uint64_t added, posted, finished, reported
    Batch backlog[BACKLOG]
    ibv_send_wr chain[CHAIN_LENGTH]
    ibv_sge entries[CHAIN_LENGTH]
    # The first failure: a completion's, or that of a call. Nothing is done after it.
    int status, error
    uint32_t vendor_code
    const char *failed_call


cdef inline bint has_failed(Lane *lane) noexcept nogil:
    return lane.status != IBV_WC_SUCCESS or lane.error != 0


cdef void fail(Lane *lane, const char *call, int error) noexcept nogil:
    lane.failed_call, lane.error = call, abs(error) or EIO


cdef bint post_one(Lane *lane) noexcept nogil:
    """Post the next batch, if there is one and the send queue has room for it."""
    cdef Batch *batch = &lane.backlog[lane.posted % BACKLOG]
    if has_failed(lane) or lane.posted == lane.added:
        return False
    if batch.requests > lane.free_requests or lane.free_bytes <= 0:
        return False
    cdef Walk walk = batch.walk
    cdef Request request
    cdef ibv_send_wr *refused
    # A short batch uses the tail of the chain, whose last request alone is signalled.
    cdef int64_t first = CHAIN_LENGTH - batch.requests, index
    for index in range(first, CHAIN_LENGTH):
        if at_end(&walk) or not step(&walk, &request, walk.limit):
            fail(lane, "walk pieces that changed after they were checked", EINVAL)
            return False
        lane.chain[index].remote_addr = request.source + batch.remote.shifts[walk.remote.region]
        lane.chain[index].rkey = batch.remote.keys[walk.remote.region]
        lane.entries[index].addr = request.destination + batch.local.shifts[walk.local.region]
        lane.entries[index].lkey = batch.local.keys[walk.local.region]
        lane.entries[index].length = request.length
    lane.posted += 1
    lane.free_requests -= batch.requests
    lane.free_bytes -= batch.size
    cdef int error = ibv_post_send(lane.qp, &lane.chain[first], &refused)
    if error:
        fail(lane, "post send", error)
    return True


cdef void reap(Lane *lane) noexcept nogil:
    cdef ibv_wc completion
    cdef Batch *batch
    cdef int count
    while not has_failed(lane):
        count = ibv_poll_cq(lane.qp.send_cq, 1, &completion)
        if count == 0:
            return
        if count < 0:
            fail(lane, "poll CQ", count)
        elif completion.status != IBV_WC_SUCCESS:
            lane.status, lane.vendor_code = completion.status, completion.vendor_err
        else:
            batch = &lane.backlog[lane.finished % BACKLOG]
            lane.free_requests += batch.requests
            lane.free_bytes += batch.size
            lane.finished += 1


cdef void rearm(Lane *lane) noexcept nogil:
    cdef ibv_cq *cq
    cdef void *context
    if ibv_get_cq_event(lane.qp.send_cq.channel, &cq, &context):
        fail(lane, "get CQ event", errno)
        return
    ibv_ack_cq_events(cq, 1)
    cdef int error = ibv_req_notify_cq(cq, 0)
    if error:
        fail(lane, "request CQ notification", error)


cdef class Queue:
    """The batches that one queue pair has been given, from then until they are reported."""

    cdef Lane lane
    cdef QP owner
    cdef list arrays

    def __init__(self, QP owner not None, int64_t max_requests, int64_t max_bytes):
        """The limits are on what is in flight. The completion queue must have been armed."""
        self.owner, self.arrays = owner, [None] * BACKLOG
        self.lane.free_requests, self.lane.free_bytes = max_requests, max_bytes
        cdef int index
        for index in range(CHAIN_LENGTH):
            self.lane.chain[index].opcode = IBV_WR_RDMA_READ
            self.lane.chain[index].sg_list = &self.lane.entries[index]
            self.lane.chain[index].num_sge = 1
            if index:
                self.lane.chain[index - 1].next = &self.lane.chain[index]
        self.lane.chain[CHAIN_LENGTH - 1].send_flags = IBV_SEND_SIGNALED

    def add(self, Requests requests not None, batch, remote_nic, local_nic):
        """`batch` is from `cut`. Each NIC is its regions' shifts and keys. `run` posts it."""
        if self.lane.added - self.lane.reported == BACKLOG:
            raise OverflowError("the backlog is full")
        cdef Batch *slot = &self.lane.backlog[self.lane.added % BACKLOG]
        slot.walk = requests.walk
        (slot.walk.row, slot.walk.column, slot.walk.skip), slot.requests, slot.size = batch
        slot.remote = nic_of(remote_nic[0], remote_nic[1], &slot.walk.remote)
        slot.local = nic_of(local_nic[0], local_nic[1], &slot.walk.local)
        self.arrays[self.lane.added % BACKLOG] = requests, remote_nic, local_nic
        self.lane.added += 1

    def take_back(self):
        """Forget the batches that are not posted yet, which are the last, and return how many."""
        count = self.lane.added - self.lane.posted
        self.release(self.lane.posted, self.lane.added)
        self.lane.added = self.lane.posted
        return count

    def take_finished(self):
        """How many more batches have arrived. They all did so before any failure."""
        reap(self.open_lane())
        count = self.lane.finished - self.lane.reported
        self.release(self.lane.reported, self.lane.finished)
        self.lane.reported = self.lane.finished
        return count

    @property
    def failed_completion(self):
        """Its status and vendor code, or None."""
        return (self.lane.status, self.lane.vendor_code) if self.lane.status else None

    @property
    def failed_call(self):
        """What could not be done and its errno, or None."""
        return (self.lane.failed_call.decode(), self.lane.error) if self.lane.error else None

    cdef release(self, uint64_t start, uint64_t stop):
        cdef uint64_t number
        for number in range(start, stop):
            self.arrays[number % BACKLOG] = None

    cdef Lane *open_lane(self) except NULL:
        if self.owner.qp == NULL:
            raise ValueError("the queue pair is closed")
        self.lane.qp = <ibv_qp *>self.owner.qp
        return &self.lane


def run(list queues, double seconds):
    """Post, reap and sleep without the GIL, until one queue fails or has finished all it has."""
    cdef Lane *lanes[MAX_QUEUES]
    cdef int count = len(queues), index
    if count > MAX_QUEUES:
        raise ValueError("too many queues")
    for index in range(count):
        lanes[index] = (<Queue?>queues[index]).open_lane()
    with nogil:
        carry(lanes, count, now() + seconds)


cdef void carry(Lane **lanes, int count, double until) noexcept nogil:
    cdef pollfd descriptors[MAX_QUEUES]
    cdef Lane *lane
    cdef bint posted, has_news
    cdef double left
    cdef int index
    for index in range(count):
        descriptors[index] = pollfd(lanes[index].qp.send_cq.channel.fd, POLLIN, 0)
    while True:
        posted = has_news = False
        # One batch each in turn, so that no rail waits for another's queue to be filled.
        for index in range(count):
            lane = lanes[index]
            reap(lane)
            posted |= post_one(lane)
            has_news |= has_failed(lane) or lane.reported < lane.finished == lane.added
        left = until - now()
        if has_news or left <= 0:
            return
        if posted:
            continue
        if poll(descriptors, count, <int>(left * 1000) + 1) < 0:
            return  # A signal, whose handler needs Python.
        for index in range(count):
            if descriptors[index].revents:
                rearm(lanes[index])


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9
