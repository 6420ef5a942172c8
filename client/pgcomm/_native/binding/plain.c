/* Finds the parts of an object that msgpack can take as they are, without a Python call for each value. */
#include "binding.h"

static bool plain(PyObject *value, int depth, Py_ssize_t bulky) {
    if (value == Py_None || PyBool_Check(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value))
        return true;
    if (PyBytes_CheckExact(value)) return PyBytes_Size(value) < bulky;
    if (PyLong_CheckExact(value)) {
        int overflow;
        PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow;
    }
    bool is_dict = PyDict_CheckExact(value);
    if (depth <= 0 || !(is_dict || PyList_CheckExact(value))) return false;
    bool all = true;
    PyObject *key, *item;
    BEGIN_EXCLUSIVE(value);
    for (Py_ssize_t at = 0; all;) {
        if (is_dict ? !PyDict_Next(value, &at, &key, &item) : at >= PyList_Size(value)) break;
        if (is_dict) all = plain(key, 0, bulky);
        else item = PyList_GetItem(value, at++);
        Py_INCREF(item); /* without a GIL, the lock is let go while that of an inner one is awaited */
        all = all && plain(item, depth - 1, bulky);
        Py_DECREF(item);
    }
    END_EXCLUSIVE();
    return all;
}

PyObject *is_plain(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *value;
    int depth;
    Py_ssize_t bulky;
    if (!PyArg_ParseTuple(arguments, "Oin", &value, &depth, &bulky)) return NULL;
    return PyBool_FromLong(plain(value, depth, bulky));
}
