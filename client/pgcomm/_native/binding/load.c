/* Gives an operation that Python has prepared its schedule or its messages. */
#include "binding.h"

static NumpyArray *numpy_array(PyObject *value) {
    if (PyObject_TypeCheck(value, (PyTypeObject *)shared.ndarray)) return (NumpyArray *)value;
    return (NumpyArray *)PyErr_Format(PyExc_TypeError, "expected a NumPy array");
}

static bool add_copies(struct copy **chain, PyObject *copies) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(copies); i++) {
        PyObject *first, *second;
        NumpyArray *from, *to;
        int swap;
        if (!PyArg_ParseTuple(PyTuple_GetItem(copies, i), "OOp", &first, &second, &swap) ||
            !(from = numpy_array(first)) || !(to = numpy_array(second)))
            return false;
        if (from->ndim != to->ndim || from->dtype->itemsize != to->dtype->itemsize ||
            (to->ndim && memcmp(from->shape, to->shape, to->ndim * sizeof *to->shape)))
            return PyErr_Format(PyExc_ValueError, "the two sides of a copy differ");
        if (to->dtype->itemsize && !copy_add(chain, (struct strided){from->data, from->strides},
                                             (struct strided){to->data, to->strides}, to->ndim, to->shape,
                                             to->dtype->itemsize, swap))
            return PyErr_NoMemory();
    }
    return true;
}

/* Of a contiguous NumPy array, of bytes, or of a bytearray that nobody resizes. None is empty. */
static bool find_memory(PyObject *value, char **data, size_t *size) {
    Py_buffer view = {0};
    if (value != Py_None && ((!PyBytes_Check(value) && !PyByteArray_Check(value) && !numpy_array(value)) ||
                             PyObject_GetBuffer(value, &view, PyBUF_SIMPLE)))
        return false;
    *data = view.buf;
    *size = view.len;
    PyBuffer_Release(&view);
    return true;
}

static char **find_buffers(const struct schedule *schedule, PyObject *arrays) {
    size_t count = schedule->buffer_count, size;
    char **buffers = calloc(count, sizeof *buffers);
    bool fine = buffers || PyErr_NoMemory();
    for (size_t i = SCRATCH + 1; fine && i < count; i++) {
        PyObject *array = PyTuple_GetItem(arrays, i - 1);
        fine = array && find_memory(array, &buffers[i], &size);
        if (fine && size < schedule->extents[i])
            fine = PyErr_Format(PyExc_ValueError, "a buffer is too small");
    }
    if (!fine) free(buffers);
    return fine ? buffers : NULL;
}

PyObject *operation_load(Operation *self, PyObject *arguments) {
    Schedule *compiled;
    PyObject *arrays, *packing, *unpacking;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O!", shared.schedule_type, &compiled, &PyTuple_Type, &arrays,
                          &PyTuple_Type, &packing, &PyTuple_Type, &unpacking))
        return NULL;
    struct op *op = &self->op;
    if (compiled->schedule.ranks > op->lane->size) return PyErr_Format(PyExc_ValueError, "a peer is missing");
    struct copy *before = NULL, *after = NULL;
    char **buffers = find_buffers(&compiled->schedule, arrays);
    PyObject *kept = Py_NewRef(arguments);
    bool loaded = false;
    if (buffers && add_copies(&before, packing) && add_copies(&after, unpacking) &&
        enter(self->lane->engine)) {
        bool has_turn = op->state == OP_PAUSED && op->lane->queue.next == &op->queue && !op->lane->freed;
        if ((loaded = has_turn || (op->state == OP_NEW && !op->schedule && !op->parts))) {
            SWAP(op->buffers, buffers);
            SWAP(op->before, before);
            SWAP(op->after, after);
            SWAP(self->kept[0], kept);
            op->schedule = &compiled->schedule;
            if (has_turn) op_resume(op);
        }
        leave(self->lane->engine);
    }
    if (buffers != self->few.buffers) free(buffers);
    copy_free(&before);
    copy_free(&after);
    Py_XDECREF(kept);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(loaded);
}

static bool read_part(struct part *part, PyObject *fields, int ranks) {
    PyObject *description, *array, *copies;
    int sending;
    if (!PyArg_ParseTuple(fields, "piLKSOO!", &sending, &part->peer, &part->tag, &part->digest, &description,
                          &array, &PyTuple_Type, &copies))
        return false;
    part->sending = sending;
    part->description = (struct iovec){PyBytes_AsString(description), PyBytes_Size(description)};
    if (part->peer >= ranks || part->peer < (sending ? 0 : ANY_PEER) ||
        part->description.iov_len > LONGEST_DESCRIPTION)
        return PyErr_Format(PyExc_ValueError, "this message cannot be addressed");
    return find_memory(array, &part->data, &part->size) && add_copies(&part->copies, copies);
}

PyObject *operation_load_messages(Operation *self, PyObject *parts) {
    struct op *op = &self->op;
    Py_ssize_t count = PyTuple_Size(parts);
    if (count < 0) return NULL;
    if (op->state != OP_NEW || op->schedule || op->parts)
        return PyErr_Format(PyExc_ValueError, "it is loaded already");
    if (!(op->parts = calloc(count + 1, sizeof *op->parts))) return PyErr_NoMemory();
    self->kept[0] = Py_NewRef(parts);
    op->part_count = op->parts_left = count;
    for (Py_ssize_t i = 0; i < count; i++) {
        op->parts[i].op = op;
        if (!read_part(&op->parts[i], PyTuple_GetItem(parts, i), op->lane->size)) {
            op->state = OP_FAILED;
            return NULL;
        }
    }
    return Py_NewRef(Py_None);
}
