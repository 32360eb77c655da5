#include "server.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

static bool serve_one(Stream *stream, int64_t *words) {
    uint32_t count, accepted = 0;
    if (!stream_receive(stream, &count, sizeof count))
        return false;
    if (!count || count > MAX_REQUEST_PIECES)
        return FAIL(&stream->fault, BAD_MESSAGE,
                    "a request for %" PRIu32 " pieces is outside the limits, 1 to %d", count,
                    MAX_REQUEST_PIECES);
    if (!stream_receive(stream, words, 2 * sizeof *words * count))
        return false;
    Lattice asked = {.rest = {words, words, words + count, count}};
    for (uint32_t i = 0; i < count; i++)
        if (!pool_check(stream->pool, words[i], words[count + i], &stream->fault))
            return false;
    return stream_send(stream, &(Buffers){&(struct iovec){&accepted, sizeof accepted}, 1}) &&
           stream_send_pool(stream, &(Cursor){.lattice = &asked});
}

void serve(Stream *stream, double patience) {
    int64_t *words = malloc(2 * sizeof *words * MAX_REQUEST_PIECES);
    if (!words) {
        fail_with_errno(&stream->fault, ENOMEM);
        return;
    }
    struct pollfd input = {.fd = stream->socket, .events = POLLIN};
    do {
        while (poll(&input, 1, -1) < 0 && errno == EINTR)
            continue;
        stream->deadline = now() + patience;
    } while (serve_one(stream, words));
    free(words);
}
