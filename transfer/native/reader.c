#include "reader.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "waiting.h"

#define SLICE_PIECES 16384
/* Below this, waking two more threads costs more than their stream gains. */
#define MIN_SLICE_BYTES (2 * MIB)
/* The next request is sent this far ahead, so that the connection never runs dry. */
#define LEAD_BYTES (2 * MIB)
/* A slice is this fraction of a stream's share of what is left. Whole ones were up to 8% slower. */
#define SLICES_PER_SHARE 3
/* More at once would push each other's bytes out of the cache, and crowd out the engine. */
#define STREAMS_PER_CPU 2

typedef struct {
    uint32_t count;
    int64_t bytes;
    struct iovec frame[3];
    Buffers unsent;
    int64_t theirs[SLICE_PIECES], ours[SLICE_PIECES], lengths[SLICE_PIECES];
} Slice;

typedef struct {
    Reader *reader;
    pthread_t thread;
    Stream stream;
    Slice slices[2];
    uint32_t refusal_size;
    char refusal[MAX_REFUSAL_BYTES];
} Worker;

struct Reader {
    size_t size;
    pthread_mutex_t lock;
    pthread_cond_t invited, ended;
    bool closing;
    Fault fault;
    Span refusal;

    Cursor cursor;
    Pool pool;
    double deadline, unclaimed_bytes;
    int team, invitations, working;

    int count, largest_team;
    Worker workers[];
};

/* With the lock held. */
static void give_up(Reader *reader, const Fault *fault) {
    if (reader->fault.kind)
        return;
    reader->fault = *fault;
    for (int i = 0; i < reader->count; i++)
        shutdown(reader->workers[i].stream.socket, SHUT_RDWR);
}

/* The slice is empty if nothing is left. */
static bool claim(Worker *worker, Slice *slice) {
    Reader *reader = worker->reader;
    uint32_t count = 0;
    int64_t bytes = 0;
    pthread_mutex_lock(&reader->lock);
    double fair = reader->unclaimed_bytes / (SLICES_PER_SHARE * reader->team);
    int64_t wanted = roundup((int64_t)MIN(MAX(fair, MIN_SLICE_BYTES), OFFSET_MASK), MIB);
    for (; count < SLICE_PIECES && bytes < wanted && !cursor_ended(&reader->cursor); count++) {
        Piece piece = cursor_take(&reader->cursor, wanted - bytes);
        if (!pool_check(reader->pool, piece.destination, piece.length, &worker->stream.fault))
            break;
        slice->theirs[count] = piece.source;
        slice->ours[count] = piece.destination;
        slice->lengths[count] = piece.length;
        bytes += piece.length;
    }
    reader->unclaimed_bytes -= (double)bytes;
    pthread_mutex_unlock(&reader->lock);

    slice->count = count;
    slice->bytes = bytes;
    slice->frame[0] = (struct iovec){&slice->count, sizeof count};
    slice->frame[1] = (struct iovec){slice->theirs, sizeof(int64_t) * count};
    slice->frame[2] = (struct iovec){slice->lengths, sizeof(int64_t) * count};
    slice->unsent = (Buffers){slice->frame, count ? 3 : 0};
    return !worker->stream.fault.kind;
}

static bool receive_verdict(Worker *worker) {
    Stream *stream = &worker->stream;
    uint32_t *size = &worker->refusal_size;
    if (!stream_await(stream) || !stream_receive(stream, size, sizeof *size))
        return false;
    if (*size > MAX_REFUSAL_BYTES)
        return FAIL(&stream->fault, BAD_MESSAGE,
                    "a refusal of %" PRIu32 " bytes is over the limit of %d", *size,
                    MAX_REFUSAL_BYTES);
    return !*size || (stream_receive(stream, worker->refusal, *size) &&
                      FAIL(&stream->fault, REFUSED, "the peer refused a request"));
}

static bool fetch(Worker *worker, Slice *slice, Slice *next) {
    Stream *stream = &worker->stream;
    if (!stream_send(stream, &slice->unsent) || !receive_verdict(worker) || !stream_await(stream))
        return false;
    Lattice ours = {.rest = {slice->ours, slice->ours, slice->lengths, slice->count}};
    Cursor cursor = {.lattice = &ours};
    int64_t left = slice->bytes;
    do {
        if (!stream_receive_pool(stream, &cursor, &left))
            return false;
    } while (left > LEAD_BYTES);
    /* The peer reads no request while it sends, so waiting for room could be waiting for ever. */
    if (!claim(worker, next) || !stream_try_send(stream, &next->unsent))
        return false;
    while (left)
        if (!stream_receive_pool(stream, &cursor, &left))
            return false;
    return true;
}

static void take_part(Worker *worker) {
    Slice *slices = worker->slices;
    bool going = claim(worker, &slices[0]);
    for (int turn = 0; going && slices[turn].count; turn = !turn)
        going = fetch(worker, &slices[turn], &slices[!turn]);
    stream_settle(&worker->stream);
}

static void *work(void *argument) {
    Worker *worker = argument;
    Reader *reader = worker->reader;
    Stream *stream = &worker->stream;
    pthread_setname_np(pthread_self(), "kvrail-tcp-read");
    pthread_mutex_lock(&reader->lock);
    while (!reader->closing) {
        if (!reader->invitations) {
            pthread_cond_wait(&reader->invited, &reader->lock);
            continue;
        }
        reader->invitations--;
        reader->working++;
        stream->pool = reader->pool;
        stream->deadline = reader->deadline;
        pthread_mutex_unlock(&reader->lock);
        take_part(worker);
        pthread_mutex_lock(&reader->lock);
        if (stream->fault.kind == REFUSED && !reader->fault.kind)
            reader->refusal = (Span){worker->refusal, worker->refusal_size};
        if (stream->fault.kind)
            give_up(reader, &stream->fault);
        /* Nothing is left for a thread that has yet to wake. */
        reader->invitations = 0;
        if (!--reader->working)
            pthread_cond_signal(&reader->ended);
    }
    pthread_mutex_unlock(&reader->lock);
    return NULL;
}

Reader *reader_open(const int64_t *sockets, int count, Staging *staging, Fault *fault) {
    /* Most of it is room that few reads need, and calloc might make all of that resident. */
    size_t size = sizeof(Reader) + sizeof(Worker) * (size_t)count;
    Reader *reader = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reader == MAP_FAILED) {
        fail_with_errno(fault, errno);
        return NULL;
    }
    reader->size = size;
    pthread_mutex_init(&reader->lock, NULL);
    condition_init(&reader->invited);
    condition_init(&reader->ended);
    cpu_set_t cpus;
    bool known = !sched_getaffinity(0, sizeof cpus, &cpus);
    reader->largest_team = known ? MIN(count, STREAMS_PER_CPU * CPU_COUNT(&cpus)) : count;
    /* The threads inherit this mask, and so leave signals to the interpreter's. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = 0;
    while (reader->count < count && !error) {
        Worker *worker = &reader->workers[reader->count];
        worker->reader = reader;
        worker->stream = (Stream){.socket = (int)sockets[reader->count], .staging = staging};
        error = pthread_create(&worker->thread, NULL, work, worker);
        reader->count += !error;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        return reader;
    reader_close(reader);
    fail_with_errno(fault, error);
    return NULL;
}

void reader_close(Reader *reader) {
    pthread_mutex_lock(&reader->lock);
    reader->closing = true;
    pthread_cond_broadcast(&reader->invited);
    pthread_mutex_unlock(&reader->lock);
    for (int i = 0; i < reader->count; i++)
        pthread_join(reader->workers[i].thread, NULL);
    pthread_cond_destroy(&reader->invited);
    pthread_cond_destroy(&reader->ended);
    pthread_mutex_destroy(&reader->lock);
    munmap(reader, reader->size);
}

void reader_start(Reader *reader, const Lattice *lattice, Pool pool, double deadline) {
    double bytes = lattice_bytes(lattice);
    int team = (int)MIN(MAX(bytes / MIN_SLICE_BYTES, 1), reader->largest_team);
    pthread_mutex_lock(&reader->lock);
    reader->cursor = (Cursor){.lattice = lattice};
    reader->pool = pool;
    reader->deadline = deadline;
    reader->unclaimed_bytes = bytes;
    reader->team = team;
    reader->invitations = reader->fault.kind ? 0 : team;
    pthread_mutex_unlock(&reader->lock);
    for (int i = 0; i < team; i++)
        pthread_cond_signal(&reader->invited);
}

bool reader_wait(Reader *reader, double until) {
    pthread_mutex_lock(&reader->lock);
    while (reader->invitations + reader->working)
        if (!condition_wait(&reader->ended, &reader->lock, until))
            break;
    bool ended = !(reader->invitations + reader->working);
    pthread_mutex_unlock(&reader->lock);
    return ended;
}

void reader_abort(Reader *reader) {
    pthread_mutex_lock(&reader->lock);
    give_up(reader, &(Fault){.kind = SYSTEM_ERROR, .number = ECONNABORTED});
    pthread_mutex_unlock(&reader->lock);
}

const Fault *reader_fault(const Reader *reader) { return &reader->fault; }

Span reader_refusal(const Reader *reader) { return reader->refusal; }
