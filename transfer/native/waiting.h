/* Condition variables that wait until a deadline on the clock of `now`. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <time.h>

static inline void condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* False if the deadline has passed. */
static inline bool condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, double until) {
    time_t seconds = (time_t)until;
    struct timespec time = {seconds, (long)((until - (double)seconds) * 1e9)};
    return pthread_cond_timedwait(condition, lock, &time) == 0;
}
