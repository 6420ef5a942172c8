/* The module `pgcomm._native.core`. core.pyi describes it. */
#include <Python.h>

int add_pulse_type(PyObject *module);

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pgcomm._native.core", .m_size = -1};

PyMODINIT_FUNC PyInit_core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (add_pulse_type(module) < 0) Py_CLEAR(module);
    return module;
}
