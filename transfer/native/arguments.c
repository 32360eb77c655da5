#include "arguments.h"

#include <errno.h>
#include <string.h>

static bool is_int64s(const Py_buffer *view) {
    const char *format = view->format + strspn(view->format, "@=<");
    return view->ndim == 1 && view->itemsize == sizeof(int64_t) &&
           (!strcmp(format, "l") || !strcmp(format, "q"));
}

bool borrow(Borrowed *borrowed, PyObject *array, const int64_t **words, int64_t *count) {
    Py_buffer *view = &borrowed->views[borrowed->count];
    if (PyObject_GetBuffer(array, view, PyBUF_RECORDS_RO))
        return false;
    borrowed->count++;
    if (!is_int64s(view)) {
        PyErr_SetString(PyExc_TypeError, "expected a one-dimensional array of int64");
        return false;
    }
    *count = view->shape[0];
    if (!PyBuffer_IsContiguous(view, 'C')) {
        PyObject *packed = PyBytes_FromObject(array);
        PyBuffer_Release(view);
        bool viewed = packed && !PyObject_GetBuffer(packed, view, PyBUF_SIMPLE);
        Py_XDECREF(packed);
        if (!viewed) {
            borrowed->count--;
            return false;
        }
    }
    *words = view->buf;
    return true;
}

void release(Borrowed *borrowed) {
    while (borrowed->count)
        PyBuffer_Release(&borrowed->views[--borrowed->count]);
}

static bool unpack_three(PyObject *tuple, PyObject *parts[3]) {
    if (PyTuple_Check(tuple))
        return PyArg_UnpackTuple(tuple, "a lattice", 3, 3, &parts[0], &parts[1], &parts[2]);
    PyErr_SetString(PyExc_TypeError, "expected a Lattice of Pieces");
    return false;
}

static bool borrow_pieces(Borrowed *borrowed, PyObject *tuple, Pieces *pieces) {
    PyObject *arrays[3];
    int64_t sources, destinations;
    if (!unpack_three(tuple, arrays) || !borrow(borrowed, arrays[0], &pieces->source, &sources) ||
        !borrow(borrowed, arrays[1], &pieces->destination, &destinations) ||
        !borrow(borrowed, arrays[2], &pieces->length, &pieces->count))
        return false;
    if (sources == pieces->count && destinations == pieces->count)
        return true;
    PyErr_SetString(PyExc_ValueError, "the arrays of Pieces differ in length");
    return false;
}

int as_lattice(PyObject *object, void *address) {
    LatticeArgument *argument = address;
    Lattice *lattice = &argument->lattice;
    PyObject *parts[3];
    return unpack_three(object, parts) &&
           borrow_pieces(&argument->arrays, parts[0], &lattice->rows) &&
           borrow_pieces(&argument->arrays, parts[1], &lattice->columns) &&
           borrow_pieces(&argument->arrays, parts[2], &lattice->rest);
}

int as_pool(PyObject *address_map, void *address) {
    PoolArgument *argument = address;
    PyObject *table = PyObject_GetAttrString(address_map, "table");
    int64_t words = 0;
    bool borrowed = table && borrow(&argument->arrays, table, &argument->pool.table, &words);
    Py_XDECREF(table);
    /* A peer may claim more. Pieces of those are then out of bounds. */
    argument->pool.storages = MIN(words / 2, MAX_STORAGES);
    return borrowed;
}

int as_gpu(PyObject *kernel, void *address) {
    Gpu *gpu = address;
    const char *library;
    unsigned long long context, function;
    if (!PyArg_ParseTuple(kernel, "sKKII", &library, &context, &function, &gpu->threads,
                          &gpu->shared_bytes))
        return false;
    gpu->context = (void *)context;
    gpu->kernel = (void *)function;
    Fault fault;
    return driver_load(&gpu->driver, library, &fault) || raise_fault(&fault);
}

static PyObject *raise_ours(const char *name, const char *text, const char *remedy) {
    PyObject *errors = PyImport_ImportModule("kvrail.core.errors");
    PyObject *error = errors ? PyObject_CallMethod(errors, name, "s", text) : NULL;
    PyObject *advice = error && remedy ? PyUnicode_FromString(remedy) : NULL;
    if (advice)
        PyObject_SetAttrString(error, "remedy", advice);
    if (!PyErr_Occurred())
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(advice);
    Py_XDECREF(error);
    Py_XDECREF(errors);
    return NULL;
}

PyObject *raise_fault(const Fault *fault) {
    switch (fault->kind) {
    case SYSTEM_ERROR:
        errno = fault->number;
        return PyErr_SetFromErrno(PyExc_OSError);
    case HUNG_UP:
        return PyErr_Format(PyExc_ConnectionError, "%s", fault->text);
    case TOO_LATE:
        return PyErr_Format(PyExc_TimeoutError, "%s", fault->text);
    case BAD_MESSAGE:
        return raise_ours("BadMessage", fault->text, NULL);
    case OUT_OF_BOUNDS:
        return raise_ours("OutOfBounds", fault->text, NULL);
    case CUDA_FAILURE:
        return raise_ours("CudaFailure", fault->text, NULL);
    case NO_STAGE:
        return raise_ours("TransferTimeout", fault->text, "Raise staging_bytes.");
    default:
        return raise_ours("KVRailError", fault->text, NULL);
    }
}
