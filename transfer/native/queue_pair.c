/* What the lanes over a queue pair share. verbs.h declares it. */
#include "verbs.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>

Lane *pair_lane(size_t size, Lane lane, const QueuePair *pair, Fault *fault) {
    lane.descriptor = pair->qp->send_cq->channel->fd;
    lane.events = EPOLLIN;
    if (fcntl(lane.descriptor, F_SETFL, O_NONBLOCK)) {
        fail_with_errno(fault, errno, "fcntl");
        return NULL;
    }
    if (!pair_rearm(pair, fault))
        return NULL;
    Lane *made = calloc(1, size);
    if (made)
        *made = lane;
    else
        fail_with_errno(fault, ENOMEM, "calloc");
    return made;
}

bool pair_rearm(const QueuePair *pair, Fault *fault) {
    IbvCq *cq = pair->qp->send_cq, *rung;
    void *unused;
    while (!pair->get_cq_event(cq->channel, &rung, &unused))
        pair->ack_cq_events(rung, 1);
    if (errno != EAGAIN)
        return fail_with_errno(fault, errno, "ibv_get_cq_event");
    int error = cq->context->req_notify_cq(cq, 0);
    return !error || fail_with_errno(fault, abs(error), "ibv_req_notify_cq");
}

int pair_poll(const QueuePair *pair, IbvWc *completion, Fault *fault) {
    IbvCq *cq = pair->qp->send_cq;
    int count = cq->context->poll_cq(cq, 1, completion);
    if (count <= 0)
        completion->wr_id = 0;
    if (count < 0)
        fail_with_errno(fault, EIO, "ibv_poll_cq");
    else if (count && completion->status)
        *fault = (Fault){BAD_COMPLETION, completion->status, completion->vendor_err, ""};
    else
        return count;
    return -1;
}

void pair_stop(const QueuePair *pair) {
    pair->modify_qp(pair->qp, &(IbvQpAttr){.qp_state = QP_STATE_ERROR}, QP_ATTRIBUTE_STATE);
}

IbvSge pair_entry(const QueuePair *pair, const Ends *ends, const Buffer *buffer, int64_t size) {
    int64_t offset = pool_pointer(buffer_pool(buffer), 0) - staging_memory(ends->staging).bytes;
    return (IbvSge){(uint64_t)(offset + pair->staging_key[0]), (uint32_t)size,
                    (uint32_t)pair->staging_key[1]};
}

static int most_buffers(const Ends *ends) {
    return (int)MAX(staging_memory(ends->staging).size / BUFFER_BYTES / 2, 1);
}

Window staged_window(const QueuePair *pair, const Ends *ends, int slices) {
    int64_t bytes = MIN(MAX(pair->window_bytes, MIN_SLICE_BYTES), BUFFER_BYTES);
    /* With no more slices than buffers, no lane of a link waits while its siblings overtake it. */
    return (Window){
        .min_bytes = MIN_SLICE_BYTES,
        .max_bytes = bytes,
        .max_pieces = MAILBOX_PIECES,
        .slices = slices,
        .lead_bytes = MAX(pair->window_bytes, 2 * bytes),
        .stall_seconds = pair->stall_seconds,
        .link_slices = most_buffers(ends),
    };
}

bool hold_for_nic(Ends *ends, Buffer **buffer, bool waits_for_peer) {
    int held = ++ends->buffers_in_flight;
    if (held <= most_buffers(ends))
        *buffer = waits_for_peer ? staging_take_to_wait(ends->staging, held == 1)
                                 : staging_take(ends->staging, NULL);
    ends->buffers_in_flight -= !*buffer;
    return *buffer;
}

bool drop_from_nic(Ends *ends, Buffer **buffer, Fault *fault) {
    Buffer *held = *buffer;
    *buffer = NULL;
    bool sound = !held || staging_give_back(ends->staging, held, NULL, fault);
    ends->buffers_in_flight -= held != NULL;
    return sound;
}
