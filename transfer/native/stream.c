#include "stream.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <sys/socket.h>

#define HOST_BATCH_BYTES (2 * MIB)
#define POLL_MILLISECONDS 100

typedef enum { SEND, TRY_SEND, RECEIVE } Direction;

static bool in_time(Stream *stream) {
    return now() < stream->deadline || FAIL(&stream->fault, TOO_LATE, "the deadline passed");
}

static void skip(Buffers *buffers, size_t size) {
    for (; buffers->count && size >= buffers->first->iov_len; buffers->count--)
        size -= buffers->first++->iov_len;
    if (buffers->count) {
        buffers->first->iov_base = (char *)buffers->first->iov_base + size;
        buffers->first->iov_len -= size;
    }
}

static bool move(Stream *stream, Buffers *buffers, Direction direction) {
    while (buffers->count) {
        if (!in_time(stream))
            return false;
        struct msghdr message = {.msg_iov = buffers->first, .msg_iovlen = buffers->count};
        int patience = direction == TRY_SEND ? MSG_DONTWAIT : 0;
        ssize_t moved = direction == RECEIVE
                            ? recvmsg(stream->socket, &message, MSG_WAITALL)
                            : sendmsg(stream->socket, &message, MSG_NOSIGNAL | patience);
        if (!moved)
            return FAIL(&stream->fault, HUNG_UP, "the peer closed the connection");
        if (moved < 0 && errno != EAGAIN && errno != EINTR)
            return fail_with_errno(&stream->fault, errno);
        skip(buffers, (size_t)MAX(moved, 0));
        if (direction == TRY_SEND)
            break;
    }
    return true;
}

static bool move_span(Stream *stream, Span span, Direction direction) {
    return move(stream, &(Buffers){&(struct iovec){span.bytes, (size_t)span.size}, 1}, direction);
}

bool stream_send(Stream *stream, Buffers *buffers) { return move(stream, buffers, SEND); }

bool stream_try_send(Stream *stream, Buffers *buffers) { return move(stream, buffers, TRY_SEND); }

bool stream_receive(Stream *stream, void *bytes, size_t size) {
    return move_span(stream, (Span){bytes, (int64_t)size}, RECEIVE);
}

static bool move_host_batch(Stream *stream, Cursor *cursor, Direction direction, int64_t *size) {
    struct iovec vectors[IOV_MAX];
    Buffers buffers = {vectors, 0};
    for (*size = 0; buffers.count < IOV_MAX && *size < HOST_BATCH_BYTES && !cursor_ended(cursor);) {
        Piece piece = cursor_take(cursor, HOST_BATCH_BYTES - *size);
        vectors[buffers.count++] =
            (struct iovec){pool_pointer(stream->pool, piece.source), (size_t)piece.length};
        *size += piece.length;
    }
    return move(stream, &buffers, direction);
}

static bool hold_stage(Stream *stream) {
    if (!stream->stage)
        stream->stage = staging_take(stream->staging, stream->deadline, &stream->fault);
    return stream->stage;
}

bool stream_send_pool(Stream *stream, Cursor *cursor) {
    Span span;
    if (!stream->staging) {
        while (!cursor_ended(cursor))
            if (!move_host_batch(stream, cursor, SEND, &span.size))
                return false;
        return true;
    }
    if (!hold_stage(stream))
        return false;
    while (stage_gather(stream->stage, cursor, stream->pool, &span, &stream->fault) && span.size)
        if (!move_span(stream, span, SEND))
            break;
    return stream_settle(stream);
}

bool stream_receive_pool(Stream *stream, Cursor *cursor, int64_t *left) {
    Span span = {0};
    bool received = !stream->staging
                        ? move_host_batch(stream, cursor, RECEIVE, &span.size)
                        : hold_stage(stream) &&
                              stage_offer(stream->stage, cursor, &span, &stream->fault) &&
                              move_span(stream, span, RECEIVE) &&
                              stage_scatter(stream->stage, stream->pool, &stream->fault);
    *left -= span.size;
    return received;
}

bool stream_await(Stream *stream) {
    struct pollfd input = {.fd = stream->socket, .events = POLLIN};
    if (!stream->staging)
        return true;
    for (int patience = 0; poll(&input, 1, patience) <= 0; patience = POLL_MILLISECONDS)
        if (!stream_settle(stream) || !in_time(stream))
            return false;
    return true;
}

bool stream_settle(Stream *stream) {
    Fault later = {0};
    if (stream->stage && !staging_give_back(stream->staging, stream->stage, &later) &&
        !stream->fault.kind)
        stream->fault = later;
    stream->stage = NULL;
    return !stream->fault.kind;
}
