/* Python's values as C's, and faults as exceptions. Converters are for PyArg_ParseTuple's "O&". */
#pragma once

#include <Python.h>

#include "driver.h"
#include "pieces.h"

#define MAX_ARRAYS 9

/* Arrays that stay alive and in place until `release`, which is safe on a zeroed one. */
typedef struct {
    Py_buffer views[MAX_ARRAYS];
    int count;
} Borrowed;

typedef struct {
    Borrowed arrays;
    Lattice lattice;
} LatticeArgument;

typedef struct {
    Borrowed arrays;
    Pool pool;
} PoolArgument;

/* A one-dimensional array of int64, of any stride. */
bool borrow(Borrowed *borrowed, PyObject *array, const int64_t **words, int64_t *count);
void release(Borrowed *borrowed);

int as_lattice(PyObject *lattice, void *argument);
int as_pool(PyObject *address_map, void *argument);
int as_gpu(PyObject *kernel, void *gpu);

/* Returns NULL. */
PyObject *raise_fault(const Fault *fault);
