/* The type `Pulse`. core.pyi describes it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../src/pulse.h"

typedef struct {
    PyObject_HEAD Pulse *pulse; /* NULL once it is closed */
} PulseObject;

static int add_targets(Pulse *pulse, PyObject *targets) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(targets); i++) {
        const char *host, *port, *message;
        Py_ssize_t size;
        if (!PyArg_Parse(PyTuple_GetItem(targets, i), "(ssy#)", &host, &port, &message, &size)) return -1;
        if (pulse_add_target(pulse, host, port, message, (size_t)size) < 0) return -1;
    }
    return 0;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"period", "targets", NULL};
    double period;
    PyObject *targets;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "dO!", names, &period, &PyTuple_Type, &targets))
        return NULL;
    PulseObject *self = (PulseObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->pulse = pulse_new(period);
    if (!self->pulse || add_targets(self->pulse, targets) < 0 || pulse_start(self->pulse) < 0) {
        if (!PyErr_Occurred()) PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(self);
        return NULL;
    }
    return (PyObject *)self;
}

static PyObject *beat(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    PulseObject *self = (PulseObject *)object;
    if (self->pulse) pulse_beat(self->pulse);
    return Py_NewRef(Py_None);
}

static PyObject *stop(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    PulseObject *self = (PulseObject *)object;
    Pulse *pulse = self->pulse;
    self->pulse = NULL;
    if (pulse) {
        Py_BEGIN_ALLOW_THREADS pulse_free(pulse);
        Py_END_ALLOW_THREADS
    }
    return Py_NewRef(Py_None);
}

static void destroy(PyObject *object) {
    PulseObject *self = (PulseObject *)object;
    PyTypeObject *type = Py_TYPE(object);
    if (self->pulse) pulse_free(self->pulse);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {{"beat", beat, METH_NOARGS, NULL}, {"close", stop, METH_NOARGS, NULL}, {0}};
static PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"pgcomm._native.core.Pulse", sizeof(PulseObject), 0, Py_TPFLAGS_DEFAULT, slots};

int add_pulse_type(PyObject *module) {
    PyObject *type = PyType_FromSpec(&spec);
    if (!type) return -1;
    int result = PyModule_AddObjectRef(module, "Pulse", type);
    Py_DECREF(type);
    return result;
}
