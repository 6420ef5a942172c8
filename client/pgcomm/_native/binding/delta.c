/* Deltas and checksums of lists of buffers, without the GIL. */
#include "binding.h"

#include "../src/delta.h"

struct held {
    struct delta_list list;
    Py_buffer *buffers;
};

static void release(struct held *held) {
    for (size_t i = 0; i < held->list.count; i++) PyBuffer_Release(&held->buffers[i]);
    free(held->buffers);
    free((void *)held->list.arrays);
}

/* `held` starts as zeros, and must be released in any case. */
static bool hold(struct held *held, PyObject *tuple, int flags) {
    size_t count = PyTuple_Size(tuple);
    struct delta_array *arrays = calloc(count + 1, sizeof *arrays);
    held->list.arrays = arrays;
    if (!arrays || !(held->buffers = calloc(count + 1, sizeof *held->buffers))) return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++, held->list.count++) {
        Py_buffer *buffer = &held->buffers[i];
        if (PyObject_GetBuffer(PyTuple_GetItem(tuple, i), buffer, PyBUF_STRIDES | flags) < 0) return false;
        arrays[i] = (struct delta_array){buffer->buf,  buffer->len,   buffer->itemsize,
                                         buffer->ndim, buffer->shape, buffer->strides};
        held->list.size += buffer->len;
    }
    return true;
}

static PyObject *checksum(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *arrays, *result = NULL;
    unsigned long long seed;
    struct held held = {0};
    if (PyArg_ParseTuple(arguments, "O!K", &PyTuple_Type, &arrays, &seed) && hold(&held, arrays, 0)) {
        PyThreadState *thread = PyEval_SaveThread();
        uint64_t sum = delta_checksum(held.list, seed);
        PyEval_RestoreThread(thread);
        result = PyLong_FromUnsignedLongLong(sum);
    }
    release(&held);
    return result;
}

static PyObject *compare_held(struct delta_list old, struct delta_list new, uint64_t seed, Py_buffer *out) {
    if (old.size != new.size) return PyErr_Format(PyExc_ValueError, "the two versions differ in size");
    uint64_t sum;
    PyThreadState *thread = PyEval_SaveThread();
    ssize_t length = delta_compare(old, new, seed, out->buf, out->len, &sum);
    PyEval_RestoreThread(thread);
    return length < 0 ? Py_NewRef(Py_None) : Py_BuildValue("nK", length, (unsigned long long)sum);
}

static PyObject *compare(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *olds, *news, *result = NULL;
    unsigned long long seed;
    Py_buffer out;
    struct held old = {0}, new = {0};
    if (!PyArg_ParseTuple(arguments, "O!O!Kw*", &PyTuple_Type, &olds, &PyTuple_Type, &news, &seed, &out))
        return NULL;
    if (hold(&old, olds, 0) && hold(&new, news, 0)) result = compare_held(old.list, new.list, seed, &out);
    release(&old);
    release(&new);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *apply(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *arrays, *result = NULL;
    unsigned long long seed;
    Py_buffer changes;
    struct held held = {0};
    if (!PyArg_ParseTuple(arguments, "O!Ky*", &PyTuple_Type, &arrays, &seed, &changes)) return NULL;
    if (hold(&held, arrays, PyBUF_WRITABLE)) {
        uint64_t sum;
        PyThreadState *thread = PyEval_SaveThread();
        bool sound = delta_apply(held.list, seed, changes.buf, changes.len, &sum);
        PyEval_RestoreThread(thread);
        result = sound ? PyLong_FromUnsignedLongLong(sum) : Py_NewRef(Py_None);
    }
    release(&held);
    PyBuffer_Release(&changes);
    return result;
}

PyMethodDef delta_functions[] = {METHOD("checksum", checksum, METH_VARARGS),
                                 METHOD("find_changes", compare, METH_VARARGS),
                                 METHOD("apply_changes", apply, METH_VARARGS),
                                 {0}};
