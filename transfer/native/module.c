/* kvrail.transfer._native, which _native.pyi describes. Only this and arguments.c know of Python.
 */
#include "arguments.h"
#include "reader.h"
#include "server.h"

#include <errno.h>

#define SIGNAL_CHECK_SECONDS 0.1

#define WITHOUT_GIL(statement)                      \
    do {                                            \
        PyThreadState *state = PyEval_SaveThread(); \
        statement;                                  \
        PyEval_RestoreThread(state);                \
    } while (0)

/* Each class wraps one C object, which is NULL once it is closed. */
typedef struct {
    PyObject_HEAD
    void *object;
    void (*close)(void *);
    PyObject *needs;
    bool in_use;
} Handle;

static PyObject *staging_type;

static PyObject *wrap(PyTypeObject *type, void *object, void (*close)(void *), PyObject *needs,
                      const Fault *fault) {
    if (!object)
        return raise_fault(fault);
    Handle *handle = (Handle *)PyType_GenericAlloc(type, 0);
    if (!handle) {
        close(object);
        return NULL;
    }
    handle->object = object;
    handle->close = close;
    handle->needs = Py_XNewRef(needs);
    return (PyObject *)handle;
}

/* Misuse from Python must raise, not corrupt memory. */
static void *begin_use(Handle *handle) {
    if (handle->in_use || !handle->object) {
        PyErr_SetString(PyExc_RuntimeError,
                        handle->in_use ? "another thread is using it" : "it is closed");
        return NULL;
    }
    handle->in_use = true;
    return handle->object;
}

static PyObject *handle_close(Handle *handle, PyObject *Py_UNUSED(none)) {
    if (handle->object) {
        void *object = begin_use(handle);
        if (!object)
            return NULL;
        WITHOUT_GIL(handle->close(object));
        handle->object = NULL;
        handle->in_use = false;
    }
    return Py_NewRef(Py_None);
}

static void handle_dealloc(Handle *handle) {
    PyTypeObject *type = Py_TYPE((PyObject *)handle);
    if (handle->object)
        WITHOUT_GIL(handle->close(handle->object));
    Py_XDECREF(handle->needs);
    PyObject_Free(handle);
    Py_DECREF(type);
}

static void close_copier(void *copier) { copier_close(copier); }

static PyObject *copier_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(named)) {
    Gpu gpu;
    int capacity;
    if (!PyArg_ParseTuple(arguments, "O&i", as_gpu, &gpu, &capacity))
        return NULL;
    Fault fault;
    Copier *copier;
    WITHOUT_GIL(copier = copier_open(&gpu, MAX(capacity, 1), PINNED_LISTS, &fault));
    return wrap(type, copier, close_copier, NULL, &fault);
}

static bool start_copy(Copier *copier, const Lattice *lattice, Pool source, Pool destination,
                       bool to_the_end, Fault *fault) {
    bool started = copier_start(copier, lattice, source, destination, fault);
    if (!to_the_end)
        return started;
    return copier_drain(copier, started ? fault : &(Fault){0}) && started;
}

static PyObject *copier_start_method(Handle *handle, PyObject *arguments) {
    LatticeArgument pieces = {0};
    PoolArgument source = {0}, destination = {0};
    int to_the_end;
    Copier *copier;
    PyObject *mark = NULL;
    if (PyArg_ParseTuple(arguments, "O&O&O&p", as_lattice, &pieces, as_pool, &source, as_pool,
                         &destination, &to_the_end) &&
        (copier = begin_use(handle))) {
        Fault fault;
        bool started;
        WITHOUT_GIL(started = start_copy(copier, &pieces.lattice, source.pool, destination.pool,
                                         to_the_end, &fault));
        handle->in_use = false;
        mark =
            started ? PyLong_FromUnsignedLongLong(copier_last_mark(copier)) : raise_fault(&fault);
    }
    release(&pieces.arrays);
    release(&source.arrays);
    release(&destination.arrays);
    return mark;
}

static bool spin(Copier *copier, Mark mark, double until, bool *finished, Fault *fault) {
    while (copier_poll(copier, mark, finished, fault))
        if (*finished || now() >= until)
            return true;
    return false;
}

static PyObject *copier_reached_method(Handle *handle, PyObject *arguments) {
    unsigned long long mark;
    double seconds;
    Copier *copier;
    if (!PyArg_ParseTuple(arguments, "Kd", &mark, &seconds) || !(copier = begin_use(handle)))
        return NULL;
    Fault fault;
    mark = MIN(mark, copier_last_mark(copier));
    /* A look keeps the GIL, which another thread might not hand back for 5 ms. */
    bool finished, sound = copier_poll(copier, mark, &finished, &fault);
    if (sound && !finished && seconds > 0)
        WITHOUT_GIL(sound = spin(copier, mark, now() + seconds, &finished, &fault));
    handle->in_use = false;
    return sound ? PyBool_FromLong(finished) : raise_fault(&fault);
}

static PyObject *copier_drain_method(Handle *handle, PyObject *Py_UNUSED(none)) {
    Copier *copier = begin_use(handle);
    if (!copier)
        return NULL;
    Fault fault;
    bool sound;
    WITHOUT_GIL(sound = copier_drain(copier, &fault));
    handle->in_use = false;
    return sound ? Py_NewRef(Py_None) : raise_fault(&fault);
}

static void free_staging(void *staging) { staging_free(staging); }

static PyObject *staging_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(named)) {
    Gpu gpu;
    long long budget_bytes, ready;
    if (!PyArg_ParseTuple(arguments, "O&LL", as_gpu, &gpu, &budget_bytes, &ready))
        return NULL;
    Fault fault;
    Staging *staging;
    WITHOUT_GIL(staging = staging_open(&gpu, budget_bytes, ready, &fault));
    return wrap(type, staging, free_staging, NULL, &fault);
}

/* Many threads share it, so the object itself lives for as long as any of them refers to it. */
static PyObject *staging_close_method(Handle *handle, PyObject *Py_UNUSED(none)) {
    WITHOUT_GIL(staging_close(handle->object));
    return Py_NewRef(Py_None);
}

static PyObject *staging_pinned_method(Handle *handle, PyObject *Py_UNUSED(none)) {
    return PyLong_FromLongLong(staging_pinned_bytes(handle->object));
}

static bool unwrap_staging(PyObject *object, Staging **staging) {
    if (object != Py_None && (PyObject *)Py_TYPE(object) != staging_type) {
        PyErr_SetString(PyExc_TypeError, "expected a Staging or None");
        return false;
    }
    *staging = object == Py_None ? NULL : ((Handle *)object)->object;
    return true;
}

static void close_reader(void *reader) { reader_close(reader); }

static PyObject *reader_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(named)) {
    PyObject *array, *stages, *result = NULL;
    Borrowed borrowed = {0};
    const int64_t *sockets;
    int64_t count;
    Staging *staging;
    if (PyArg_ParseTuple(arguments, "OO", &array, &stages) && unwrap_staging(stages, &staging) &&
        borrow(&borrowed, array, &sockets, &count)) {
        Fault fault = {.kind = SYSTEM_ERROR, .number = EINVAL};
        Reader *reader = count ? reader_open(sockets, (int)count, staging, &fault) : NULL;
        result = wrap(type, reader, close_reader, stages, &fault);
    }
    release(&borrowed);
    return result;
}

static PyObject *read_to_the_end(Reader *reader, const Lattice *lattice, Pool pool,
                                 double deadline) {
    bool ended, interrupted = false;
    WITHOUT_GIL(reader_start(reader, lattice, pool, deadline);
                ended = reader_wait(reader, now() + SIGNAL_CHECK_SECONDS));
    while (!ended) {
        if (!interrupted && (interrupted = PyErr_CheckSignals()))
            reader_abort(reader);
        WITHOUT_GIL(ended = reader_wait(reader, now() + SIGNAL_CHECK_SECONDS));
    }
    const Fault *fault = reader_fault(reader);
    if (interrupted)
        return NULL;
    if (fault->kind && fault->kind != REFUSED)
        return raise_fault(fault);
    Span refusal = reader_refusal(reader);
    return PyBytes_FromStringAndSize(refusal.bytes, refusal.size);
}

static PyObject *reader_read_method(Handle *handle, PyObject *arguments) {
    LatticeArgument pieces = {0};
    PoolArgument pool = {0};
    double deadline;
    Reader *reader;
    PyObject *refusal = NULL;
    if (PyArg_ParseTuple(arguments, "O&O&d", as_lattice, &pieces, as_pool, &pool, &deadline) &&
        (reader = begin_use(handle))) {
        refusal = read_to_the_end(reader, &pieces.lattice, pool.pool, deadline);
        handle->in_use = false;
    }
    release(&pieces.arrays);
    release(&pool.arrays);
    return refusal;
}

static PyObject *serve_function(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Stream stream = {0};
    PoolArgument pool = {0};
    PyObject *stages;
    double patience;
    if (PyArg_ParseTuple(arguments, "iO&Od", &stream.socket, as_pool, &pool, &stages, &patience) &&
        unwrap_staging(stages, &stream.staging)) {
        stream.pool = pool.pool;
        WITHOUT_GIL(serve(&stream, patience));
        raise_fault(&stream.fault);
    }
    release(&pool.arrays);
    return NULL;
}

#define METHOD(name, function, flags) {name, (PyCFunction)function, flags, NULL}

static PyMethodDef copier_methods[] = {
    METHOD("start", copier_start_method, METH_VARARGS),
    METHOD("reached", copier_reached_method, METH_VARARGS),
    METHOD("drain", copier_drain_method, METH_NOARGS),
    METHOD("close", handle_close, METH_NOARGS),
    {0},
};
static PyMethodDef staging_methods[] = {
    METHOD("pinned_bytes", staging_pinned_method, METH_NOARGS),
    METHOD("close", staging_close_method, METH_NOARGS),
    {0},
};
static PyMethodDef reader_methods[] = {
    METHOD("read", reader_read_method, METH_VARARGS),
    METHOD("close", handle_close, METH_NOARGS),
    {0},
};
static PyMethodDef functions[] = {METHOD("serve", serve_function, METH_VARARGS), {0}};

/* Returns a reference that the module keeps alive. */
static PyObject *add_class(PyObject *module, const char *name, newfunc new, PyMethodDef *methods) {
    PyType_Slot slots[] = {
        {Py_tp_new, new}, {Py_tp_dealloc, handle_dealloc}, {Py_tp_methods, methods}, {0}};
    PyType_Spec spec = {name, sizeof(Handle), 0, Py_TPFLAGS_DEFAULT, slots};
    PyObject *type = PyType_FromSpec(&spec);
    bool added = type && !PyModule_AddType(module, (PyTypeObject *)type);
    Py_XDECREF(type);
    return added ? type : NULL;
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && add_class(module, "_native.Copier", copier_new, copier_methods) &&
        add_class(module, "_native.Reader", reader_new, reader_methods) &&
        (staging_type = add_class(module, "_native.Staging", staging_new, staging_methods)))
        return module;
    Py_XDECREF(module);
    return NULL;
}
