/* core.Operation: how it starts and ends, and the part of waiting for it that needs no Python. */
#include "binding.h"
#include <math.h>
#include <structmember.h>

/* How long a waiting caller polls before it frees the GIL, which another thread may then keep for long. */
#define WITH_THE_GIL 20e-6
#define BETWEEN_SIGNALS 5e-3

_Thread_local double turn_ends;

void operation_init(Operation *self, Lane *lane, PyObject *signature, uint64_t digest) {
    self->lane = (Lane *)Py_NewRef((PyObject *)lane);
    self->record.signature = Py_NewRef(signature);
    self->thread = PyThread_get_thread_ident();
    op_init(&self->op, &lane->lane);
    self->op.digest = digest;
    self->op.buffers = self->few.buffers;
}

static PyObject *operation_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    Lane *lane;
    PyObject *signature;
    unsigned long long digest;
    if (!PyArg_ParseTuple(arguments, "O!OK", shared.lane_type, &lane, &signature, &digest)) return NULL;
    Operation *self = (Operation *)new_object(type);
    if (!self) return NULL;
    operation_init(self, lane, signature, digest);
    if (!find_call_site(&self->record.code, &self->record.offset)) Py_CLEAR(self);
    return (PyObject *)self;
}

static int operation_traverse(Operation *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->lane);
    Py_VISIT(self->value);
    Py_VISIT(self->error);
    Py_VISIT(self->task);
    for (int i = 0; i < 3; i++) Py_VISIT(self->kept[i]);
    return 0;
}

static int operation_clear(Operation *self) {
    Py_CLEAR(self->value);
    Py_CLEAR(self->error);
    Py_CLEAR(self->task);
    return 0;
}

/* Without a GIL, another thread may be reading the member. */
static void clear_member(Operation *self, PyObject **member) {
    (void)self;
    PyObject *old = NULL;
    BEGIN_EXCLUSIVE(self);
    SWAP(old, *member);
    END_EXCLUSIVE();
    Py_XDECREF(old);
}

static void drop_memory(Operation *self) {
    for (int i = 0; i < 3; i++) Py_CLEAR(self->kept[i]);
}

static bool receives(const struct op *op) {
    for (size_t i = 0; i < op->part_count; i++)
        if (!op->parts[i].sending) return true;
    return false;
}

static void operation_dealloc(Operation *self) {
    struct op *op = &self->op;
    PyObject_GC_UnTrack(self);
    if (!receives(op)) {
        op_free(op);
    } else if (enter(self->lane->engine)) {
        op_free(op);
        leave(self->lane->engine);
    }
    if (op->buffers != self->few.buffers) free(op->buffers);
    if (op->parts != &self->few.part) free(op->parts);
    operation_clear(self);
    drop_memory(self);
    Py_XDECREF(self->record.code);
    Py_DECREF(self->record.signature);
    Py_DECREF(self->lane);
    free_object(self);
}

bool operation_take(Operation *self) {
    if (!self->held || !op_ended(&self->op)) return false;
    list_remove(&self->op.event);
    self->held = false;
    return true;
}

void operation_release(Operation *self) {
    bool done = self->op.state == OP_DONE;
    self->record.seq = self->op.seq;
    self->record.tag = self->op.tag;
    self->record.started = self->op.started;
    if (done && !self->op.quiet) lane_remember(self->lane, &self->record);
    if (!done || !receives(&self->op)) drop_memory(self); /* a receive may yet be put back */
    clear_member(self, &self->task);
    Py_DECREF(self);
}

/* Unlocks. If it has ended and has nobody to tell, its event need not go to another thread. */
static void leave_with(Operation *self) {
    bool taken = !self->op.watched && operation_take(self);
    leave(self->lane->engine);
    if (taken) operation_release(self);
}

bool operation_submit(Operation *self, bool ordered, double timeout) {
    if (!number_call(self)) return false;
    if (enter(self->lane->engine)) {
        bool accepted = self->held = op_submit(&self->op, ordered, timeout);
        if (accepted) Py_INCREF((PyObject *)self);
        leave_with(self);
        if (accepted) return true;
    }
    PyObject *outcome = PyObject_CallMethodObjArgs((PyObject *)self, shared.refused, NULL);
    Py_XDECREF(outcome);
    return outcome;
}

static PyObject *submit(Operation *self, PyObject *arguments) {
    int ordered, scripted, quiet, by_task;
    double timeout;
    if (!PyArg_ParseTuple(arguments, "dpppp", &timeout, &ordered, &scripted, &quiet, &by_task)) return NULL;
    struct op *op = &self->op;
    if (op->state != OP_NEW || (op->schedule && !ordered) || (op->parts && (ordered || scripted)))
        return PyErr_Format(PyExc_ValueError, "it cannot be submitted like this");
    op->scripted = scripted;
    op->quiet = quiet;
    return (!by_task || find_origin(self)) && operation_submit(self, ordered, timeout) ? Py_NewRef(Py_None)
                                                                                       : NULL;
}

static PyObject *park(Operation *self, PyObject *arguments) {
    Schedule *compiled;
    long long time;
    double timeout;
    int by_task;
    if (!PyArg_ParseTuple(arguments, "O!Ldp", shared.schedule_type, &compiled, &time, &timeout, &by_task))
        return NULL;
    struct op *op = &self->op;
    const struct schedule *schedule = &compiled->schedule;
    if (op->state != OP_NEW || op->schedule || op->parts || time == TIME_FOLLOWS ||
        schedule->ranks > op->lane->size || schedule->buffer_count != 3 ||
        MAX(schedule->extents[1], schedule->extents[2]) > sizeof(struct notes))
        return PyErr_Format(PyExc_ValueError, "it cannot be parked like this");
    self->kept[2] = Py_NewRef((PyObject *)compiled);
    op->schedule = schedule;
    op->parks = true;
    op->time = time;
    op->buffers[1] = op->buffers[2] = (char *)&op->lane->notes;
    return (!by_task || find_origin(self)) && operation_submit(self, true, timeout) ? Py_NewRef(Py_None)
                                                                                    : NULL;
}

static PyObject *end(Operation *self, enum op_state state, PyObject **field, PyObject *outcome) {
    bool ended = false;
    Py_INCREF(outcome);
    if (self->op.state == OP_NEW) { /* no other thread knows it */
        SWAP(*field, outcome);
        ended = op_end(&self->op, state);
        drop_memory(self);
    } else if (enter(self->lane->engine)) {
        self->op.lane->engine->now = engine_time(self->op.lane->engine);
        if ((ended = op_can_end(&self->op))) {
            SWAP(*field, outcome);
            op_end(&self->op, state);
            engine_alert(self->op.lane->engine);
        }
        leave_with(self);
    }
    Py_XDECREF(outcome);
    if (ended && state == OP_FAILED) clear_member(self, &self->value);
    return PyBool_FromLong(ended);
}

static PyObject *finish(Operation *self, PyObject *value) { return end(self, OP_DONE, &self->value, value); }

static PyObject *fail(Operation *self, PyObject *error) { return end(self, OP_FAILED, &self->error, error); }

/* True if only the time ran out. */
static bool drive_until(Operation *self, double until) {
    Engine *engine = self->lane->engine;
    if ((self->bulky && until < INFINITY) || !enter(engine)) return false;
    double now = engine->engine.now = engine_time(&engine->engine);
    bool out_of_time = engine_drive(&self->op, MIN(until, now + WITH_THE_GIL), true);
    if (op_awaits_engine(&self->op)) {
        leave(engine);
        Py_BEGIN_ALLOW_THREADS enter(engine);
        out_of_time = engine_drive(&self->op, MIN(until, now + BETWEEN_SIGNALS), false);
        leave(engine);
        Py_END_ALLOW_THREADS enter(engine);
    }
    leave_with(self);
    return out_of_time;
}

static PyObject *drive(Operation *self, PyObject *argument) {
    double until = PyFloat_AsDouble(argument);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(drive_until(self, until));
}

/* A reference to its value if it succeeds by `until`. Otherwise NULL, and Python takes it from there. */
static PyObject *try_for_value(Operation *self, double until) {
    if (self->held && !self->op.scripted) drive_until(self, until);
    if (self->op.state != OP_DONE || self->error) return NULL;
    self->delivered = true;
    return Py_NewRef(self->value ? self->value : Py_None);
}

/* A signal that came during the poll is raised on entry to the Python that follows, before any handler of
 * its own. The caller must not get that exception while the buffers are in use. */
static PyObject *abandon(Operation *self) {
    if (!op_ended(&self->op)) tell_of_error(self, shared._abandon, NULL);
    return NULL;
}

static PyObject *wait_for_value(Operation *self, NO_ARGUMENTS) {
    PyObject *value = try_for_value(self, INFINITY);
    if (!value) value = PyObject_CallMethodObjArgs((PyObject *)self, shared.wait_slowly, NULL);
    return value ? value : abandon(self);
}

/* What `await` iterates over when the value is there already. */
typedef struct {
    PyObject_HEAD PyObject *value;
} Ready;

static PyObject *operation_await(Operation *self) {
    double until = turn_ends;
    PyObject *value = system_time() < until ? try_for_value(self, until) : NULL;
    if (!value) {
        PyObject *steps = PyObject_CallMethodObjArgs((PyObject *)self, shared.await_slowly, Py_True, NULL);
        PyObject *primed = steps ? PyIter_Next(steps) : NULL;
        Py_XDECREF(primed ? primed : steps);
        return primed ? steps : abandon(self);
    }
    Ready *ready = PyObject_New(Ready, shared.ready_type);
    if (ready) ready->value = value;
    else Py_DECREF(value);
    return (PyObject *)ready;
}

static PySendResult ready_send(Ready *self, PyObject *Py_UNUSED(sent), PyObject **result) {
    *result = Py_NewRef(self->value);
    return PYGEN_RETURN;
}

static PyObject *ready_next(Ready *self) {
    if (self->value == Py_None) return NULL;
    PyObject *stop = PyObject_CallFunctionObjArgs(PyExc_StopIteration, self->value, NULL);
    if (stop) PyErr_SetObject(PyExc_StopIteration, stop);
    Py_XDECREF(stop);
    return NULL;
}

static void ready_dealloc(Ready *self) {
    Py_DECREF(self->value);
    free_object(self);
}

static PyType_Slot ready_slots[] = {
    {Py_am_send, ready_send},
    {Py_tp_iter, PyObject_SelfIter},
    {Py_tp_iternext, ready_next},
    {Py_tp_dealloc, ready_dealloc},
    {0},
};

PyType_Spec ready_spec = {"pgcomm._native.core.Ready", sizeof(Ready), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, ready_slots};

static PyObject *watch(Operation *self, NO_ARGUMENTS) {
    if (!enter(self->lane->engine)) return Py_NewRef(Py_None);
    self->op.watched = true;
    if (!list_empty(&self->op.event)) engine_announce(self->op.lane->engine);
    leave(self->lane->engine);
    return Py_NewRef(Py_None);
}

static PyObject *leave_lane(Operation *self, NO_ARGUMENTS) {
    if (!enter(self->lane->engine)) return Py_NewRef(Py_None);
    if (self->op.state == OP_PAUSED) op_leave_lane(&self->op);
    engine_hand_over(self->op.lane->engine);
    leave(self->lane->engine);
    return Py_NewRef(Py_None);
}

static PyObject *withdraw(Operation *self, PyObject *error) {
    if (self->delivered || !enter(self->lane->engine)) return PyBool_FromLong(self->delivered);
    enum withdrawal outcome = mailbox_withdraw(&self->op);
    Py_INCREF(error);
    if (outcome == WITHDRAWN) {
        SWAP(self->error, error);
        self->op.lane->engine->now = engine_time(self->op.lane->engine);
        op_end(&self->op, OP_FAILED);
        engine_alert(self->op.lane->engine);
    }
    leave_with(self);
    Py_XDECREF(error);
    return PyBool_FromLong(outcome != TOO_LATE);
}

static PyObject *waits_for(Operation *self, NO_ARGUMENTS) {
    struct op *op = &self->op;
    if (!enter(self->lane->engine)) return PyList_New(0);
    size_t strands = op->state == OP_RUNNING && op->schedule ? op->lane->strands : 0, count = 0;
    int *peers = malloc((op->part_count + strands + 1) * sizeof *peers);
    for (size_t i = 0; peers && i < op->part_count; i++)
        if (!op->parts[i].done) peers[count++] = op->parts[i].peer;
    for (size_t i = 0; peers && i < strands; i++)
        if (op->lane->cursors[i].link) peers[count++] = op->lane->cursors[i].step->peer;
    leave(self->lane->engine);
    PyObject *list = peers ? PyList_New(count) : PyErr_NoMemory();
    for (size_t i = 0; list && i < count; i++) {
        PyObject *peer = PyLong_FromLong(peers[i]);
        if (!peer || PyList_SetItem(list, i, peer)) Py_CLEAR(list);
    }
    free(peers);
    return list;
}

static PyObject *get_trouble(Operation *self, void *Py_UNUSED(closure)) {
    if (!enter(self->lane->engine)) return Py_NewRef(Py_None);
    __typeof__(self->op.trouble) trouble = self->op.trouble;
    struct part part = trouble.part ? *trouble.part : (struct part){0};
    bool troubled = trouble.kind && !op_ended(&self->op);
    /* One of these has the description of our end, and another thread may be about to end the operation. */
    PyObject *kept[] = {troubled ? Py_XNewRef(self->kept[0]) : NULL,
                        troubled ? Py_XNewRef(self->kept[2]) : NULL};
    leave(self->lane->engine);
    if (!troubled) return Py_NewRef(Py_None);
    PyObject *result =
        Py_BuildValue("iiiLy#y#", trouble.kind, trouble.peer, trouble.error, (long long)part.tag,
                      part.description.iov_base, (Py_ssize_t)part.description.iov_len,
                      trouble.description.iov_base, (Py_ssize_t)trouble.description.iov_len);
    Py_XDECREF(kept[0]);
    Py_XDECREF(kept[1]);
    return result;
}

#define GETTER(name, expression)                                                                             \
    static PyObject *get_##name(Operation *self, void *Py_UNUSED(closure)) { return expression; }

GETTER(done, PyBool_FromLong(op_ended(&self->op)))
GETTER(paused, PyBool_FromLong(self->op.state == OP_PAUSED))
GETTER(begun, PyBool_FromLong(self->op.state > OP_QUEUED))
GETTER(left_lane, PyBool_FromLong(self->op.left_lane))
GETTER(receives, PyBool_FromLong(receives(&self->op)))
GETTER(site, Py_BuildValue("Ol", self->record.code, self->record.offset))
GETTER(sender, PyLong_FromLong(self->op.part_count ? self->op.parts[0].peer : ANY_PEER))
GETTER(doubtful_origins,
       PyLong_FromUnsignedLongLong(self->op.state == OP_PAUSED && self->op.doubtful ? self->op.origins : 0))

static PyGetSetDef getters[] = {
    {"_done", (getter)get_done, NULL, NULL, NULL},
    {"paused", (getter)get_paused, NULL, NULL, NULL},
    {"begun", (getter)get_begun, NULL, NULL, NULL},
    {"left_lane", (getter)get_left_lane, NULL, NULL, NULL},
    {"receives", (getter)get_receives, NULL, NULL, NULL},
    {"site", (getter)get_site, NULL, NULL, NULL},
    {"sender", (getter)get_sender, NULL, NULL, NULL},
    {"trouble", (getter)get_trouble, NULL, NULL, NULL},
    {"doubtful_origins", (getter)get_doubtful_origins, NULL, NULL, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"_value", T_OBJECT, offsetof(Operation, value), 0, NULL},
    {"_error", T_OBJECT, offsetof(Operation, error), 0, NULL},
    {"_delivered", T_BOOL, offsetof(Operation, delivered), 0, NULL},
    {"bulky", T_BOOL, offsetof(Operation, bulky), 0, NULL},
    {"time", T_LONGLONG, offsetof(Operation, op.time), READONLY, NULL},
    {"halfway", T_BOOL, offsetof(Operation, op.halfway), 0, NULL},
    {"lane", T_OBJECT, offsetof(Operation, lane), READONLY, NULL},
    {"signature", T_OBJECT, offsetof(Operation, record.signature), READONLY, NULL},
    {"task", T_OBJECT, offsetof(Operation, task), READONLY, NULL},
    {"tag", T_LONGLONG, offsetof(Operation, op.tag), 0, NULL},
    {"nbytes", T_ULONGLONG, offsetof(Operation, op.stated_bytes), 0, NULL},
    {"seq", T_LONGLONG, offsetof(Operation, op.seq), READONLY, NULL},
    {"quiet", T_BOOL, offsetof(Operation, op.quiet), READONLY, NULL},
    {"thread", T_ULONG, offsetof(Operation, thread), READONLY, NULL},
    {"started", T_DOUBLE, offsetof(Operation, op.started), READONLY, NULL},
    {"deadline", T_DOUBLE, offsetof(Operation, op.deadline), READONLY, NULL},
    {0},
};

static PyMethodDef methods[] = {
    METHOD("load", operation_load, METH_VARARGS),
    METHOD("load_messages", operation_load_messages, METH_O),
    METHOD("submit", submit, METH_VARARGS),
    METHOD("park", park, METH_VARARGS),
    METHOD("finish", finish, METH_O),
    METHOD("fail", fail, METH_O),
    METHOD("drive", drive, METH_O),
    METHOD("wait", wait_for_value, METH_NOARGS),
    METHOD("watch", watch, METH_NOARGS),
    METHOD("leave_lane", leave_lane, METH_NOARGS),
    METHOD("withdraw", withdraw, METH_O),
    METHOD("waits_for", waits_for, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, operation_new},
    {Py_tp_dealloc, operation_dealloc},
    {Py_tp_traverse, operation_traverse},
    {Py_tp_clear, operation_clear},
    {Py_am_await, operation_await},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_tp_getset, getters},
    {0},
};

PyType_Spec operation_spec = {"pgcomm._native.core.Operation", sizeof(Operation), 0,
                              Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
