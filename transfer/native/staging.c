#include "staging.h"

#include <errno.h>
#include <stdlib.h>

#include "waiting.h"

/* With smaller slots the driver's calls cost too much. Two are quickest while the GPU keeps up, as
 * they stay in the CPU's cache, so the others are used only when it falls behind. */
#define SLOT_BYTES MIB
#define SLOTS 4
#define USUAL_SLOTS 2
#define STAGE_BYTES (SLOTS * SLOT_BYTES)
#define SLOT_PIECES 4096
/* The copy engines leave the SMs to the model, but cost the CPU some microseconds a piece. They
 * take a slot of up to so many. With as many on the receiving side, reads were a tenth slower. */
#define ENGINE_PIECES_OUT 16
#define ENGINE_PIECES_IN 2

_Static_assert(ENGINE_PIECES_OUT <= MAX_ENGINE_PIECES, "a slot is one batch");

typedef struct {
    Span span;
    Mark mark;
    bool unsent;
} Slot;

struct Stage {
    Stage *next_free;
    Copier *copier;
    bool has_engines;
    char *buffer;
    Slot slots[SLOTS];
    /* The slot that is next for the GPU, and its pieces. */
    Slot *planned;
    int64_t count, in_pool[SLOT_PIECES], in_stage[SLOT_PIECES], lengths[SLOT_PIECES];
};

struct Staging {
    Gpu gpu;
    pthread_mutex_t lock;
    pthread_cond_t returned;
    Stage *free;
    int64_t made, limit;
};

static void stage_close(const Gpu *gpu, Stage *stage) {
    if (stage->copier)
        copier_close(stage->copier);
    if (stage->buffer && gpu_enter(gpu, &(Fault){0})) {
        gpu->driver.free_pinned(stage->buffer);
        gpu_leave(gpu);
    }
    free(stage);
}

static Stage *stage_open(const Gpu *gpu, Fault *fault) {
    Stage *stage = calloc(1, sizeof *stage);
    if (!stage) {
        fail_with_errno(fault, ENOMEM);
        return NULL;
    }
    stage->has_engines = gpu->driver.copy_batch;
    if ((stage->copier = copier_open(gpu, 4 * SLOT_PIECES, PAGEABLE_LISTS, fault)) &&
        gpu_enter(gpu, fault)) {
        int status = gpu->driver.allocate_pinned((void **)&stage->buffer, STAGE_BYTES,
                                                 CUDA_HOST_PORTABLE_AND_MAPPED);
        gpu_leave(gpu);
        if (gpu_check(gpu, status, "pinning a staging buffer", fault))
            return stage;
    }
    stage_close(gpu, stage);
    return NULL;
}

Staging *staging_open(const Gpu *gpu, int64_t budget_bytes, int64_t ready, Fault *fault) {
    Staging *staging = calloc(1, sizeof *staging);
    if (!staging) {
        fail_with_errno(fault, ENOMEM);
        return NULL;
    }
    staging->gpu = *gpu;
    staging->limit = MAX(budget_bytes / STAGE_BYTES, 1);
    pthread_mutex_init(&staging->lock, NULL);
    condition_init(&staging->returned);
    for (; staging->made < MIN(ready, staging->limit); staging->made++) {
        Stage *stage = stage_open(gpu, fault);
        if (!stage) {
            staging_free(staging);
            return NULL;
        }
        stage->next_free = staging->free;
        staging->free = stage;
    }
    return staging;
}

/* With the lock held. */
static void close_surplus(Staging *staging) {
    for (Stage *stage; staging->made > staging->limit && (stage = staging->free); staging->made--) {
        staging->free = stage->next_free;
        stage_close(&staging->gpu, stage);
    }
}

void staging_close(Staging *staging) {
    pthread_mutex_lock(&staging->lock);
    staging->limit = 0;
    close_surplus(staging);
    pthread_mutex_unlock(&staging->lock);
}

void staging_free(Staging *staging) {
    staging_close(staging);
    pthread_cond_destroy(&staging->returned);
    pthread_mutex_destroy(&staging->lock);
    free(staging);
}

int64_t staging_pinned_bytes(Staging *staging) {
    pthread_mutex_lock(&staging->lock);
    int64_t made = staging->made;
    pthread_mutex_unlock(&staging->lock);
    return made * STAGE_BYTES;
}

Stage *staging_take(Staging *staging, double deadline, Fault *fault) {
    pthread_mutex_lock(&staging->lock);
    while (!staging->free && staging->made >= staging->limit)
        if (!condition_wait(&staging->returned, &staging->lock, deadline))
            break;
    Stage *stage = staging->free;
    bool may_make = !stage && staging->made < staging->limit;
    if (stage)
        staging->free = stage->next_free;
    staging->made += may_make;
    pthread_mutex_unlock(&staging->lock);

    if (!stage && !may_make)
        (void)FAIL(fault, NO_STAGE, "no staging buffer came free in time");
    if (may_make && !(stage = stage_open(&staging->gpu, fault))) {
        pthread_mutex_lock(&staging->lock);
        staging->made--;
        pthread_cond_signal(&staging->returned);
        pthread_mutex_unlock(&staging->lock);
    }
    return stage;
}

bool staging_give_back(Staging *staging, Stage *stage, Fault *fault) {
    bool sound = copier_drain(stage->copier, fault);
    for (int i = 0; i < SLOTS; i++)
        stage->slots[i] = (Slot){0};
    pthread_mutex_lock(&staging->lock);
    stage->next_free = staging->free;
    staging->free = stage;
    close_surplus(staging);
    pthread_cond_signal(&staging->returned);
    pthread_mutex_unlock(&staging->lock);
    return sound;
}

static void plan(Stage *stage, Slot *slot, Cursor *cursor) {
    int64_t start = (slot - stage->slots) * SLOT_BYTES, size = 0, count = 0;
    for (; count < SLOT_PIECES && size < SLOT_BYTES && !cursor_ended(cursor); count++) {
        Piece piece = cursor_take(cursor, SLOT_BYTES - size);
        stage->in_pool[count] = piece.source;
        stage->in_stage[count] = start + size;
        stage->lengths[count] = piece.length;
        size += piece.length;
    }
    stage->planned = slot;
    stage->count = count;
    slot->span = (Span){stage->buffer + start, size};
}

static bool copy_planned(Stage *stage, Pool pool, bool into_pool, Fault *fault) {
    Pool buffer = {(int64_t[]){(int64_t)stage->buffer, STAGE_BYTES}, 1};
    Pool source = into_pool ? buffer : pool, destination = into_pool ? pool : buffer;
    Pieces pieces = {into_pool ? stage->in_stage : stage->in_pool,
                     into_pool ? stage->in_pool : stage->in_stage, stage->lengths, stage->count};
    bool started =
        stage->has_engines && pieces.count <= (into_pool ? ENGINE_PIECES_IN : ENGINE_PIECES_OUT)
            ? copier_start_on_engines(stage->copier, pieces, source, destination, fault)
            : copier_start(stage->copier, &(Lattice){.rest = pieces}, source, destination, fault);
    stage->planned->mark = copier_last_mark(stage->copier);
    return started;
}

static Slot *oldest_unsent(Stage *stage) {
    Slot *oldest = NULL;
    for (Slot *slot = stage->slots; slot < stage->slots + SLOTS; slot++)
        if (slot->unsent && (!oldest || slot->mark < oldest->mark))
            oldest = slot;
    return oldest;
}

bool stage_gather(Stage *stage, Cursor *cursor, Pool pool, Span *filled, Fault *fault) {
    int ahead = 0;
    for (int i = 0; i < SLOTS; i++)
        ahead += stage->slots[i].unsent;
    for (Slot *slot = stage->slots; slot < stage->slots + SLOTS && !cursor_ended(cursor); slot++) {
        bool keeps_up = false;
        if (slot->unsent)
            continue;
        if (ahead++ >= USUAL_SLOTS &&
            !copier_poll(stage->copier, oldest_unsent(stage)->mark, &keeps_up, fault))
            return false;
        if (keeps_up)
            break;
        plan(stage, slot, cursor);
        slot->unsent = true;
        if (!copy_planned(stage, pool, false, fault))
            return false;
    }
    Slot *next = oldest_unsent(stage);
    *filled = next ? next->span : (Span){0};
    if (!next)
        return true;
    next->unsent = false;
    return copier_wait(stage->copier, next->mark, fault);
}

bool stage_offer(Stage *stage, Cursor *cursor, Span *room, Fault *fault) {
    Slot *oldest = stage->slots;
    bool idle = false;
    for (int i = 1; i < SLOTS && !idle; i++) {
        if (i >= USUAL_SLOTS && !copier_poll(stage->copier, oldest->mark, &idle, fault))
            return false;
        if (!idle && stage->slots[i].mark < oldest->mark)
            oldest = &stage->slots[i];
    }
    plan(stage, oldest, cursor);
    *room = oldest->span;
    return copier_wait(stage->copier, oldest->mark, fault);
}

bool stage_scatter(Stage *stage, Pool pool, Fault *fault) {
    return copy_planned(stage, pool, true, fault);
}
