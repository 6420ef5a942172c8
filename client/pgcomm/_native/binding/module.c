/* The module `pgcomm._native.core`. core.pyi describes it. */
#include "../src/arithmetic.h"
#include "../src/delta.h"
#include "binding.h"

struct shared shared;

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "O!O!OOOO", &PyType_Type, &shared.operation_class, &PyType_Type,
                          &shared.ndarray, &shared.describe, &shared.running_loop, &shared.current_task,
                          &shared.origin_of))
        return NULL;
    Py_INCREF(arguments); /* for good */
    return Py_NewRef(Py_None);
}

static PyObject *call_site(PyObject *Py_UNUSED(module), NO_ARGUMENTS) {
    PyObject *code;
    long offset;
    return find_call_site(&code, &offset) ? Py_BuildValue("Nl", code, offset) : NULL;
}

static PyObject *new_segment(PyObject *Py_UNUSED(module), NO_ARGUMENTS) {
    int segment = shm_new_segment();
    return segment < 0 ? raise_errno(errno) : PyLong_FromLong(segment);
}

static PyObject *end_turn_at(PyObject *Py_UNUSED(module), PyObject *time) {
    turn_ends = PyFloat_AsDouble(time);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *choose_kernels(PyObject *Py_UNUSED(module), PyObject *portable) {
    arithmetic_init(portable == Py_True);
    delta_init(portable == Py_True);
    return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    METHOD("configure", configure, METH_VARARGS),
    METHOD("call_site", call_site, METH_NOARGS),
    METHOD("new_segment", new_segment, METH_NOARGS),
    METHOD("end_turn_at", end_turn_at, METH_O),
    METHOD("choose_kernels", choose_kernels, METH_O),
    METHOD("is_plain", is_plain, METH_VARARGS),
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pgcomm._native.core", .m_size = -1,
                                        .m_methods = functions};

static void count_fork(void) { shared.forks++; }

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
    return (*type = (PyTypeObject *)PyType_FromSpec(spec)) && !PyModule_AddType(module, *type);
}

static bool fill(PyObject *module) {
#define X(name)                                                                                              \
    if (!(shared.name = PyUnicode_InternFromString(#name))) return false;
    NAMES(X)
#undef X
#define X(name, ...) #name " "
    return !PyModule_AddStringConstant(module, "NUMBERS", NUMBERS(X)) &&
           !PyModule_AddStringConstant(module, "KERNELS", KERNELS(X)) &&
           !PyModule_AddFunctions(module, delta_functions) && !PyModule_AddIntMacro(module, LINK_FORMAT) &&
           (shared.libraries = PyList_New(0)) &&
           !PyModule_AddObjectRef(module, "libraries", shared.libraries) &&
           add_type(module, &schedule_spec, &shared.schedule_type) &&
           add_type(module, &engine_spec, &shared.engine_type) &&
           add_type(module, &lane_spec, &shared.lane_type) &&
           add_type(module, &operation_spec, &shared.operation_type) &&
           add_type(module, &ready_spec, &shared.ready_type) && add_pulse_type(module) >= 0;
#undef X
}

PyMODINIT_FUNC PyInit_core(void) {
    arithmetic_init(false);
    delta_init(false);
    pthread_atfork(NULL, NULL, count_fork);
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill(module)) Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
