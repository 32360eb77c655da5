/* Why a call failed. A function that takes a Fault returns false when it has filled it in. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <time.h>

typedef enum {
    NO_FAULT,
    SYSTEM_ERROR, /* `number` is the errno */
    HUNG_UP,
    TOO_LATE,
    BAD_MESSAGE,
    OUT_OF_BOUNDS,
    CUDA_FAILURE,
    NO_STAGE,
    REFUSED,
} FaultKind;

typedef struct {
    FaultKind kind;
    int number;
    char text[200];
} Fault;

#define FAIL(fault, what, ...) \
    ((fault)->kind = (what), snprintf((fault)->text, sizeof(fault)->text, __VA_ARGS__), false)

static inline bool fail_with_errno(Fault *fault, int number) {
    *fault = (Fault){.kind = SYSTEM_ERROR, .number = number};
    return false;
}

/* Deadlines are on this clock, which is Python's time.monotonic. */
static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}
