/* core.Schedule */
#include "binding.h"

static PyObject *schedule_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    PyObject *steps, *strands, *rounds;
    Py_ssize_t buffers;
    if (!PyArg_ParseTuple(arguments, "SSSn", &steps, &strands, &rounds, &buffers)) return NULL;
    Schedule *self = (Schedule *)new_object(type);
    if (!self) return NULL;
    self->tables = Py_NewRef(arguments);
    self->schedule = (struct schedule){
        .steps = (void *)PyBytes_AsString(steps),
        .strand_ends = (void *)PyBytes_AsString(strands),
        .rounds = (void *)PyBytes_AsString(rounds),
        .step_count = PyBytes_Size(steps) / sizeof(struct step),
        .strand_count = PyBytes_Size(strands) / sizeof(int64_t),
        .round_count = PyBytes_Size(rounds) / sizeof(struct round),
        .buffer_count = buffers,
        .extents = calloc(buffers, sizeof(size_t)),
    };
    if (self->schedule.extents && schedule_check(&self->schedule)) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_Format(PyExc_ValueError, "this schedule is malformed");
}

static void schedule_dealloc(Schedule *self) {
    free(self->schedule.extents);
    Py_DECREF(self->tables);
    free_object(self);
}

PyType_Spec schedule_spec = {
    "pgcomm._native.core.Schedule", sizeof(Schedule), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, schedule_new}, {Py_tp_dealloc, schedule_dealloc}, {0}}};
