/* Gives each kind of call a number, under which the ring records it. Python hands the numbers out. */
#include "binding.h"

static void forget(struct numbered_call *call) {
    Py_XDECREF(call->signature);
    Py_XDECREF(call->code);
}

bool number_call(Operation *self) {
    Engine *engine = self->lane->engine;
    const struct ring *ring = &engine->engine.ring;
    if (!ring->memory || self->op.quiet) return true;
    struct record *record = &self->record;
    uint64_t lane = self->lane->lane.id, count = ring->memory->count;
    uint64_t mixed =
        (uintptr_t)record->signature + 31 * (uintptr_t)record->code + 257 * record->offset + lane;
    struct numbered_call *slot = &engine->calls[(mixed * 0x9E3779B97F4A7C15 >> 32) % NUMBERED_CALLS];
    bool known;
    BEGIN_EXCLUSIVE(engine);
    /* Python forgets the numbers that it has not been asked for in two turns of the ring. */
    known = slot->signature == record->signature && slot->code == record->code &&
            slot->offset == record->offset && slot->lane == lane && count - slot->asked_at < ring->capacity;
    self->op.call = slot->number;
    END_EXCLUSIVE();
    if (known) return true;

    PyObject *number = PyObject_CallFunction(engine->numberer, "OOOl", self->lane, record->signature,
                                             record->code, record->offset);
    if (!number) return false;
    self->op.call = PyLong_AsUnsignedLongMask(number);
    Py_DECREF(number);
    struct numbered_call call = {
        Py_NewRef(record->signature), Py_NewRef(record->code), record->offset, lane, count, self->op.call};
    BEGIN_EXCLUSIVE(engine);
    SWAP(call, *slot);
    END_EXCLUSIVE();
    forget(&call);
    return true;
}

PyObject *engine_record_in(Engine *self, PyObject *arguments) {
    Py_buffer memory;
    PyObject *numberer;
    if (!PyArg_ParseTuple(arguments, "w*O", &memory, &numberer)) return NULL;
    bool accepted = false;
    if (enter(self)) {
        accepted = !self->numberer && ring_init(&self->engine.ring, memory.buf, memory.len);
        leave(self);
    }
    if (!accepted)
        return PyBuffer_Release(&memory), PyErr_Format(PyExc_ValueError, "it cannot record in that");
    self->ring = memory;
    self->numberer = Py_NewRef(numberer);
    return Py_NewRef(Py_None);
}

void engine_forget_ring(Engine *self) {
    for (size_t i = 0; i < NUMBERED_CALLS; i++) forget(&self->calls[i]);
    PyBuffer_Release(&self->ring);
    Py_XDECREF(self->numberer);
}
