/* core.Engine */
#include "binding.h"
#include <sys/eventfd.h>

#define EVENTS_AT_A_TIME 128 /* so that the thread that takes them gets round to its heartbeats */

static PyObject *engine_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    Py_buffer clock = {0};
    if (!PyArg_ParseTuple(arguments, "|w*", &clock)) return NULL;
    Engine *self = (Engine *)new_object(type);
    if (!self) return PyBuffer_Release(&clock), NULL;
    self->forks = shared.forks;
    self->clock = clock;
    int error = engine_init(&self->engine, clock.len == sizeof(double) ? clock.buf : NULL);
    if (!error) return (PyObject *)self;
    Py_DECREF(self);
    return raise_errno(error);
}

static PyObject *start(Engine *self, NO_ARGUMENTS) {
    int error = engine_start(&self->engine);
    return error ? raise_errno(error) : Py_NewRef(Py_None);
}

static PyObject *stop(Engine *self, NO_ARGUMENTS) {
    if (self->forks == shared.forks) engine_stop(&self->engine);
    return Py_NewRef(Py_None);
}

static void engine_dealloc(Engine *self) {
    if (self->forks == shared.forks) engine_stop(&self->engine);
    PyBuffer_Release(&self->clock);
    engine_forget_ring(self);
    free_object(self);
}

static PyObject *act(Engine *self, void (*action)(struct engine *)) {
    if (enter(self)) {
        self->engine.now = engine_time(&self->engine);
        action(&self->engine);
        leave(self);
    }
    return Py_NewRef(Py_None);
}

static void serve_once(struct engine *engine) { engine_serve(engine); }
static PyObject *serve(Engine *self, NO_ARGUMENTS) { return act(self, serve_once); }
static PyObject *halt(Engine *self, NO_ARGUMENTS) { return act(self, engine_halt); }
static PyObject *hand_over(Engine *self, NO_ARGUMENTS) { return act(self, engine_hand_over); }
static PyObject *announce(Engine *self, NO_ARGUMENTS) { return act(self, engine_announce); }
static PyObject *file_number(Engine *self, NO_ARGUMENTS) { return PyLong_FromLong(self->engine.event_fd); }

/* Takes over the references in `operations`. */
static PyObject *list_of(Operation **operations, size_t count) {
    PyObject *list = PyList_New(count);
    for (size_t i = 0; i < count; i++)
        if (list) PyList_SetItem(list, i, (PyObject *)operations[i]);
        else Py_DECREF(operations[i]);
    return list;
}

static PyObject *events(Engine *self, NO_ARGUMENTS) {
    struct engine *engine = &self->engine;
    Operation *told[EVENTS_AT_A_TIME], *ended[EVENTS_AT_A_TIME];
    size_t told_count = 0, ended_count = 0;
    if (enter(self)) {
        eventfd_t count;
        eventfd_read(engine->event_fd, &count);
        engine->announced = false;
        for (int i = 0; i < EVENTS_AT_A_TIME && !list_empty(&engine->events); i++) {
            Operation *operation = CONTAINER(engine->events.next, Operation, op.event);
            list_remove(&operation->op.event);
            if (operation_take(operation)) ended[ended_count++] = operation;
            if (operation->held || operation->op.watched)
                told[told_count++] = (Operation *)Py_NewRef((PyObject *)operation);
        }
        if (!list_empty(&engine->events)) engine_announce(engine);
        leave(self);
    }
    for (size_t i = 0; i < ended_count; i++) operation_release(ended[i]);
    return list_of(told, told_count);
}

static PyObject *list_pending(Engine *self, bool only_slow) {
    struct engine *engine = &self->engine;
    if (!enter(self)) return PyList_New(0);
    size_t count = 0;
    FOR_EACH(struct op, op, &engine->pending, pending) count++;
    Operation **found = malloc((count + 1) * sizeof *found);
    count = 0;
    FOR_EACH(struct op, op, &engine->pending, pending)
    if (found && (op->slow || !only_slow))
        found[count++] = (Operation *)Py_NewRef((PyObject *)CONTAINER(op, Operation, op));
    leave(self);
    PyObject *list = found ? list_of(found, count) : PyErr_NoMemory();
    free(found);
    return list;
}

static PyObject *pending(Engine *self, NO_ARGUMENTS) { return list_pending(self, false); }

static PyObject *slow(Engine *self, NO_ARGUMENTS) {
    if (!enter(self)) return Py_NewRef(Py_None);
    bool changed = self->engine.slow_changed;
    self->engine.slow_changed = false;
    leave(self);
    return changed ? list_pending(self, true) : Py_NewRef(Py_None);
}

static PyObject *idle(Engine *self, NO_ARGUMENTS) {
    if (!enter(self)) return Py_NewRef(Py_True);
    bool empty = list_empty(&self->engine.pending) && list_empty(&self->engine.events);
    leave(self);
    return PyBool_FromLong(empty);
}

static PyObject *next_wanted(Engine *self, NO_ARGUMENTS) {
    if (!enter(self)) return Py_NewRef(Py_None);
    struct link *link = FIRST(struct link, &self->engine.wanted, wanted);
    if (!link) return leave(self), Py_NewRef(Py_None);
    list_remove(&link->wanted);
    unsigned long long lane = link->task->lane->id, peer = link->entry.key;
    bool messages = link->task != &link->task->lane->task;
    leave(self);
    return Py_BuildValue("KOK", lane, messages ? Py_True : Py_False, peer);
}

static PyMethodDef methods[] = {
    METHOD("record_in", engine_record_in, METH_VARARGS),
    METHOD("start", start, METH_NOARGS),
    METHOD("stop", stop, METH_NOARGS),
    METHOD("serve", serve, METH_NOARGS),
    METHOD("halt", halt, METH_NOARGS),
    METHOD("hand_over", hand_over, METH_NOARGS),
    METHOD("announce", announce, METH_NOARGS),
    METHOD("fileno", file_number, METH_NOARGS),
    METHOD("events", events, METH_NOARGS),
    METHOD("pending", pending, METH_NOARGS),
    METHOD("idle", idle, METH_NOARGS),
    METHOD("slow", slow, METH_NOARGS),
    METHOD("next_wanted", next_wanted, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, engine_new}, {Py_tp_dealloc, engine_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec engine_spec = {"pgcomm._native.core.Engine", sizeof(Engine), 0, Py_TPFLAGS_DEFAULT, slots};
