/* Pinned buffers through which GPU memory reaches the host, within a fixed budget.
 *
 * A stage serves one TCP stream at a time. It has several slots, so that the GPU works on some
 * while the socket works on another. */
#pragma once

#include "copier.h"

typedef struct Staging Staging;
typedef struct Stage Stage;

typedef struct {
    char *bytes;
    int64_t size;
} Span;

/* Pinning takes milliseconds, so `ready` stages are made now. The rest wait until all are lent. */
Staging *staging_open(const Gpu *gpu, int64_t budget_bytes, int64_t ready, Fault *fault);
/* Frees the stages. One that is lent is freed when it comes back. */
void staging_close(Staging *staging);
void staging_free(Staging *staging);
int64_t staging_pinned_bytes(Staging *staging);

Stage *staging_take(Staging *staging, double deadline, Fault *fault);
/* Waits for the stage's copies, and fails if one did. The stage is back either way. */
bool staging_give_back(Staging *staging, Stage *stage, Fault *fault);

/* In both directions, a cursor's `source` addresses are those in `pool`, and have been checked. */

/* The next bytes of `cursor`, which are empty at its end. Later ones are fetched meanwhile. */
bool stage_gather(Stage *stage, Cursor *cursor, Pool pool, Span *filled, Fault *fault);

/* Room for the next bytes of `cursor`. Fill it, then call `stage_scatter`. */
bool stage_offer(Stage *stage, Cursor *cursor, Span *room, Fault *fault);
bool stage_scatter(Stage *stage, Pool pool, Fault *fault);
