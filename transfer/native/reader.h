/* The reading end of a peer's TCP data connections, with a thread for each.
 *
 * A stream claims a slice of the read whenever it is nearly done with its last one. Slices shrink
 * as the read goes on, so the streams finish together even if their speeds differ. */
#pragma once

#include "stream.h"

typedef struct Reader Reader;

/* The sockets stay the caller's, and so does `staging`, which is NULL for host memory. */
Reader *reader_open(const int64_t *sockets, int count, Staging *staging, Fault *fault);
/* No read may be running. */
void reader_close(Reader *reader);

/* The lattice and the pool must live until `reader_wait` has returned true. */
void reader_start(Reader *reader, const Lattice *lattice, Pool pool, double deadline);
/* True when the read has ended, so that nothing writes the pool any more. */
bool reader_wait(Reader *reader, double until);
/* Makes the read end soon. */
void reader_abort(Reader *reader);

/* After a fault the connections are shut down, and every later read has the same one. */
const Fault *reader_fault(const Reader *reader);
/* The peer's words, if the fault is REFUSED. */
Span reader_refusal(const Reader *reader);
