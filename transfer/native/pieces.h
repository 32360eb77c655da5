/* Views of core/memory.py's Pieces, Lattice and AddressMap, and a way to walk them. */
#pragma once

#include <inttypes.h>
#include <stdint.h>
#include <sys/param.h>

#include "fault.h"

#define STORAGE_BITS 44
#define OFFSET_MASK ((INT64_C(1) << STORAGE_BITS) - 1)
#define MAX_STORAGES 4096
#define MIB (INT64_C(1) << 20)

typedef struct {
    int64_t source, destination, length;
} Piece;

typedef struct {
    const int64_t *source, *destination, *length;
    int64_t count;
} Pieces;

typedef struct {
    Pieces rows, columns, rest;
} Lattice;

/* `table` has each storage's base, then its length. */
typedef struct {
    const int64_t *table;
    int64_t storages;
} Pool;

static inline int64_t lattice_size(const Lattice *lattice) {
    return lattice->rows.count * lattice->columns.count + lattice->rest.count;
}

/* Not an integer, which lengths that have not been checked yet could overflow. */
static inline double lattice_bytes(const Lattice *lattice) {
    double in_columns = 0, in_rest = 0;
    for (int64_t i = 0; i < lattice->columns.count; i++)
        in_columns += (double)lattice->columns.length[i];
    for (int64_t i = 0; i < lattice->rest.count; i++)
        in_rest += (double)lattice->rest.length[i];
    return (double)lattice->rows.count * in_columns + in_rest;
}

static inline Piece lattice_piece(const Lattice *lattice, int64_t index) {
    const Pieces *rows = &lattice->rows, *columns = &lattice->columns, *rest = &lattice->rest;
    int64_t other = index - rows->count * columns->count;
    if (other >= 0)
        return (Piece){rest->source[other], rest->destination[other], rest->length[other]};
    int64_t row = index / columns->count, column = index % columns->count;
    return (Piece){rows->source[row] + columns->source[column],
                   rows->destination[row] + columns->destination[column], columns->length[column]};
}

/* A place among a lattice's bytes. */
typedef struct {
    const Lattice *lattice;
    int64_t index, skipped;
} Cursor;

static inline bool cursor_ended(const Cursor *cursor) {
    return cursor->index == lattice_size(cursor->lattice);
}

/* Moves past what is left of the current piece, or past `limit` bytes of it. */
static inline Piece cursor_take(Cursor *cursor, int64_t limit) {
    Piece piece = lattice_piece(cursor->lattice, cursor->index);
    int64_t skipped = cursor->skipped, left = piece.length - skipped;
    cursor->skipped = left > limit ? skipped + limit : 0;
    cursor->index += left <= limit;
    return (Piece){piece.source + skipped, piece.destination + skipped, MIN(left, limit)};
}

static inline bool pool_holds(Pool pool, int64_t address, int64_t length) {
    int64_t storage = address >> STORAGE_BITS;
    return storage >= 0 && storage < pool.storages && length > 0 &&
           length <= pool.table[2 * storage + 1] - (address & OFFSET_MASK);
}

static inline bool pool_check(Pool pool, int64_t address, int64_t length, Fault *fault) {
    return pool_holds(pool, address, length) ||
           FAIL(fault, OUT_OF_BOUNDS,
                "%" PRId64 " bytes at offset %" PRId64 " of storage %" PRId64
                " lie outside this engine's registered memory",
                length, address & OFFSET_MASK, address >> STORAGE_BITS);
}

/* The address must have been checked. */
static inline char *pool_pointer(Pool pool, int64_t address) {
    return (char *)(pool.table[2 * (address >> STORAGE_BITS)] + (address & OFFSET_MASK));
}
