/* The serving end of a TCP data connection. */
#pragma once

#include "stream.h"

/* Answers requests, each within `patience` seconds, until the stream has a fault. After a
 * BAD_MESSAGE or OUT_OF_BOUNDS the reader is still waiting for its reply. */
void serve(Stream *stream, double patience);
