/* What the parts of the binding share. core.pyi describes the module.
 *
 * No Python code runs while an engine's lock is held: nothing is allocated or released under it. So a signal
 * handler, a finaliser or Ctrl-C can never find it taken.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../src/engine.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define HISTORY 8
#define NUMBERED_CALLS 256

#ifdef Py_GIL_DISABLED
#define BEGIN_EXCLUSIVE(object) Py_BEGIN_CRITICAL_SECTION(object)
#define END_EXCLUSIVE() Py_END_CRITICAL_SECTION()
#else
#define BEGIN_EXCLUSIVE(object) {
#define END_EXCLUSIVE() }
#endif

#define NO_ARGUMENTS PyObject *Py_UNUSED(none)
#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

typedef struct {
    PyObject_HEAD struct schedule schedule;
    PyObject *tables;
} Schedule;

struct numbered_call {
    PyObject *signature, *code;
    long offset;
    uint64_t lane, asked_at;
    uint32_t number;
};

typedef struct {
    PyObject_HEAD struct engine engine;
    unsigned forks; /* how many there had been when it was made */
    Py_buffer clock, ring;
    PyObject *numberer;
    struct numbered_call calls[NUMBERED_CALLS]; /* a cache of its answers */
} Engine;

struct caller {
    PyObject *loop, *task; /* the second is a weak reference */
    unsigned long thread;
    uint32_t origin;
};

/* An operation as reports show it. */
struct record {
    PyObject *signature, *code;
    long offset;
    long long tag, seq;
    double started;
};

typedef struct {
    PyObject_HEAD Engine *engine;
    struct lane lane;
    double timeout;
    PyObject *plans;
    struct caller last_caller;
    struct record collectives[HISTORY], messages[HISTORY];
    unsigned message_count;
} Lane;

typedef struct {
    PyObject_HEAD Lane *lane;
    struct op op;
    struct record record;
    PyObject *value, *error, *task;
    PyObject *kept[3];    /* whatever owns the memory that it uses */
    unsigned long thread; /* that made it */
    _Atomic bool held;    /* by the engine, which has a reference for that */
    char delivered, bulky;
    union {
        char *buffers[3];
        struct part part;
    } few;
} Operation;

/* The starts of a dtype and of an array, which the ABI of NumPy 2 fixes. */
typedef struct {
    PyObject_HEAD PyTypeObject *scalar_type;
    char kind, code, byte_order, unused;
    int number;
    uint64_t flags;
    Py_ssize_t itemsize;
} NumpyDtype;

typedef struct {
    PyObject_HEAD char *data;
    int ndim;
    Py_ssize_t *shape, *strides;
    PyObject *base;
    NumpyDtype *dtype;
    int flags;
} NumpyArray;

#define NUMPY_CONTIGUOUS 0x1
#define NUMPY_WRITABLE 0x400

#define NAMES(X)                                                                                             \
    X(f_back)                                                                                                \
    X(f_lasti)                                                                                               \
    X(co_filename)                                                                                           \
    X(prepare) X(prepare_message) X(refuse) X(refused) X(_abandon) X(await_slowly) X(wait_slowly)

extern struct shared {
    PyTypeObject *schedule_type, *engine_type, *lane_type, *operation_type, *ready_type;
    PyObject *libraries;
    /* From `configure`. */
    PyObject *operation_class, *ndarray, *describe, *running_loop, *current_task, *origin_of;
#define X(name) PyObject *name;
    NAMES(X)
#undef X
    unsigned forks;
} shared;

extern PyType_Spec schedule_spec, engine_spec, lane_spec, operation_spec, ready_spec;
extern _Thread_local double turn_ends;

/* Takes the lock. False in a forked child, which must leave its parent's engine alone. */
static inline bool enter(Engine *self) {
    if (self->forks != shared.forks) return false;
    engine_lock(&self->engine);
    return true;
}

static inline void leave(Engine *self) { engine_unlock(&self->engine); }

static inline PyObject *new_object(PyTypeObject *type) {
    return ((allocfunc)PyType_GetSlot(type, Py_tp_alloc))(type, 0);
}

static inline void free_object(void *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static inline PyObject *raise_errno(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

int add_pulse_type(PyObject *module);
extern PyMethodDef delta_functions[];

/* Calls a method with the exception that is being raised, and `more` if there is that. It stays raised. */
static inline void tell_of_error(void *object, PyObject *method, PyObject *more) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallMethodObjArgs(object, method, error, more, NULL));
    PyErr_Restore(type, error, traceback);
}

/* These return false with an exception set. */
bool find_call_site(PyObject **code, long *offset);
bool find_origin(Operation *);
bool number_call(Operation *);
void operation_init(Operation *, Lane *, PyObject *signature, uint64_t digest);
bool operation_submit(Operation *, bool ordered, double timeout);
/* Under the lock: true if it has ended and the engine lets go of it. `operation_release` must follow. */
bool operation_take(Operation *);
void operation_release(Operation *);
PyObject *engine_record_in(Engine *, PyObject *arguments);
void engine_forget_ring(Engine *);
void lane_remember(Lane *, const struct record *);
PyObject *is_plain(PyObject *module, PyObject *arguments);
PyObject *lane_call(Lane *, PyObject *const *arguments, Py_ssize_t count);
PyObject *lane_message(Lane *, PyObject *const *arguments, Py_ssize_t count);
PyObject *operation_load(Operation *, PyObject *arguments);
PyObject *operation_load_messages(Operation *, PyObject *parts);
