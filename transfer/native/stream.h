/* A TCP data connection that has passed the gate, and how pool memory gets into and out of it:
 * directly on the host, through a stage on a GPU. The frames are little-endian:
 *
 *   request   uint32 n, then n int64 pool addresses, then n int64 lengths
 *   reply     uint32 0, then the bytes in order; or uint32 m, then a packed Refusal of m bytes
 *
 * The socket blocks, but with timeouts, so that a call returns to look at its deadline. */
#pragma once

#include <sys/uio.h>

#include "staging.h"

#define MAX_REQUEST_PIECES 65536
#define MAX_REFUSAL_BYTES 65536

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are sent as they lie in memory");

typedef struct {
    int socket;
    double deadline;
    Pool pool;
    Staging *staging; /* NULL for host memory */
    Stage *stage;
    Fault fault;
} Stream;

/* The buffers that are still to be moved. */
typedef struct {
    struct iovec *first;
    size_t count;
} Buffers;

bool stream_send(Stream *stream, Buffers *buffers);
/* Only what the socket has room for now. */
bool stream_try_send(Stream *stream, Buffers *buffers);
bool stream_receive(Stream *stream, void *bytes, size_t size);

/* For both, a cursor's `source` addresses are those in the stream's pool, and have been checked. */
bool stream_send_pool(Stream *stream, Cursor *cursor);
/* Receives some of the bytes, and subtracts them from `left`. */
bool stream_receive_pool(Stream *stream, Cursor *cursor, int64_t *left);

/* Call before a reply and before its bytes. A stream that waits for its sender holds no stage: if
 * it did, the two sides could spend their budgets on different streams, and wait for each other. */
bool stream_await(Stream *stream);

/* Gives the stage back. On return nothing writes the pool, and an earlier fault is still there. */
bool stream_settle(Stream *stream);
