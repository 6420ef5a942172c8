/* core.Lane */
#include "binding.h"
#include <structmember.h>

static PyObject *lane_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    Engine *engine;
    unsigned long long id;
    int size, rank;
    double timeout;
    if (!PyArg_ParseTuple(arguments, "O!Kiid", shared.engine_type, &engine, &id, &size, &rank, &timeout))
        return NULL;
    Lane *self = (Lane *)new_object(type);
    if (!self) return NULL;
    self->engine = (Engine *)Py_NewRef((PyObject *)engine);
    self->timeout = timeout;
    if (enter(engine)) {
        lane_init(&self->lane, &engine->engine, id, size, rank);
        leave(engine);
    }
    if (!(self->plans = PyDict_New())) Py_CLEAR(self);
    return (PyObject *)self;
}

static int lane_traverse(Lane *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->plans);
    Py_VISIT(self->last_caller.loop);
    return 0;
}

static void forget(struct record *record) {
    Py_XDECREF(record->signature);
    Py_XDECREF(record->code);
}

static void lane_dealloc(Lane *self) {
    PyObject_GC_UnTrack(self);
    if (enter(self->engine)) {
        lane_free(&self->lane);
        leave(self->engine);
    }
    for (int i = 0; i < HISTORY; i++) forget(&self->collectives[i]), forget(&self->messages[i]);
    Py_XDECREF(self->plans);
    Py_XDECREF(self->last_caller.loop);
    Py_XDECREF(self->last_caller.task);
    Py_DECREF(self->engine);
    free_object(self);
}

void lane_remember(Lane *self, const struct record *record) {
    struct record dropped = {0};
    BEGIN_EXCLUSIVE(self);
    struct record *slot = record->seq < 0 ? &self->messages[self->message_count++ % HISTORY]
                                          : &self->collectives[record->seq % HISTORY];
    if (record->seq >= slot->seq || record->seq < 0) { /* they may be awaited in any order */
        dropped = *slot;
        *slot = *record;
        Py_INCREF(record->signature);
        Py_INCREF(record->code);
    }
    END_EXCLUSIVE();
    forget(&dropped);
}

static PyObject *history(Lane *self, NO_ARGUMENTS) {
    struct record records[2 * HISTORY];
    BEGIN_EXCLUSIVE(self);
    for (int i = 0; i < 2 * HISTORY; i++) {
        records[i] = i < HISTORY ? self->collectives[i] : self->messages[i - HISTORY];
        Py_XINCREF(records[i].signature);
        Py_XINCREF(records[i].code);
    }
    END_EXCLUSIVE();
    PyObject *list = PyList_New(0);
    for (struct record *each = records; each < records + 2 * HISTORY; forget(each++)) {
        if (!list || !each->signature) continue;
        PyObject *item = Py_BuildValue("dLLO(Ol)", each->started, each->seq, each->tag, each->signature,
                                       each->code, each->offset);
        if (!item || PyList_Append(list, item)) Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

static PyObject *attach(Lane *self, PyObject *arguments) {
    int messages, peer, fd, segment, side, error = 0;
    if (!PyArg_ParseTuple(arguments, "piiip", &messages, &peer, &fd, &segment, &side)) return NULL;
    if (peer < 0 || peer >= self->lane.size) return raise_errno(EINVAL);
    if (enter(self->engine)) {
        error = lane_attach(&self->lane, peer, messages, fd, segment, side);
        leave(self->engine);
    }
    return error ? raise_errno(error) : Py_NewRef(Py_None);
}

static PyObject *trust(Lane *self, PyObject *argument) {
    uint64_t origins = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    if (!enter(self->engine)) return Py_NewRef(Py_None);
    bool trusted = lane_trust(&self->lane, origins);
    leave(self->engine);
    return trusted ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *close_lane(Lane *self, NO_ARGUMENTS) {
    if (!enter(self->engine)) return Py_NewRef(Py_None);
    self->lane.closed = true;
    leave(self->engine);
    return Py_NewRef(Py_None);
}

static PyObject *free_lane(Lane *self, NO_ARGUMENTS) {
    if (!enter(self->engine)) return Py_NewRef(Py_None);
    lane_free(&self->lane);
    leave(self->engine);
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    METHOD("call", lane_call, METH_FASTCALL), METHOD("message", lane_message, METH_FASTCALL),
    METHOD("history", history, METH_NOARGS),  METHOD("attach", attach, METH_VARARGS),
    METHOD("trust", trust, METH_O),           METHOD("close", close_lane, METH_NOARGS),
    METHOD("free", free_lane, METH_NOARGS),   {0},
};

static PyMemberDef members[] = {
    {"plans", T_OBJECT, offsetof(Lane, plans), READONLY, NULL},
    {"timeout", T_DOUBLE, offsetof(Lane, timeout), READONLY, NULL},
    {"size", T_INT, offsetof(Lane, lane.size), READONLY, NULL},
    {"rank", T_INT, offsetof(Lane, lane.rank), READONLY, NULL},
    {"id", T_ULONGLONG, offsetof(Lane, lane.id), READONLY, NULL},
    {"closed", T_BOOL, offsetof(Lane, lane.closed), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, lane_new},    {Py_tp_dealloc, lane_dealloc}, {Py_tp_traverse, lane_traverse},
    {Py_tp_methods, methods}, {Py_tp_members, members},      {0},
};

PyType_Spec lane_spec = {"pgcomm._native.core.Lane", sizeof(Lane), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
