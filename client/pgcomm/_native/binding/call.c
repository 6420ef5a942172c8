/* The call path: from the arguments to a started operation.
 *
 * For contiguous arrays, the checks and the schedule depend on nothing but the call's key. Python makes them
 * once and leaves a plan under that key. A call without a plan goes to the lane's `prepare`.
 * A plan for GPU arrays is a function of x, out, what `describe` gave for each, the timeout and the stream.
 */
#include "binding.h"

enum {
    SIGNATURE,
    DIGEST,
    SCHEDULE,
    SOURCE,
    TARGET,
    RESULT,
    ALLOCATE
}; /* the fields of a collective's plan */
enum { DESCRIPTION = SCHEDULE }; /* and of a message's */

#define FIELD(plan, index) PyTuple_GetItem(plan, index)

struct key {
    bool usable;
    size_t size;
    intptr_t words[48];
};

/* A contiguous array, or None. */
struct array {
    char *data;
    size_t size;
    PyObject *owner; /* a reference */
};

static void add_bytes(struct key *key, const void *data, size_t size) {
    key->usable &= size <= sizeof key->words - key->size;
    if (!key->usable) return;
    memcpy((char *)key->words + key->size, data, size);
    key->size += size;
}

static void add(struct key *key, intptr_t word) { add_bytes(key, &word, sizeof word); }

/* An argument that does not fit has no key, and Python says what is wrong with it. */
static long long integer(struct key *key, PyObject *value) {
    int overflow = 1;
    long long number = PyLong_CheckExact(value) ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0;
    key->usable &= !overflow;
    return number;
}

static double seconds(struct key *key, PyObject *value, double otherwise) {
    double number = value == Py_None            ? otherwise
                    : PyFloat_CheckExact(value) ? PyFloat_AsDouble(value)
                                                : integer(key, value);
    key->usable &= number >= 0;
    return number;
}

static void add_label(struct key *key, PyObject *label) {
    Py_ssize_t size = -1;
    const char *text = PyUnicode_CheckExact(label) ? PyUnicode_AsUTF8AndSize(label, &size) : NULL;
    add(key, size);
    if (text) add_bytes(key, text, size);
    else if (label != Py_None) PyErr_Clear(), key->usable = false;
}

static bool read_array(struct key *key, PyObject *value, struct array *array) {
    *array = (struct array){0};
    if (value == Py_None) {
        add(key, 0);
    } else if ((PyObject *)Py_TYPE(value) == shared.ndarray) {
        NumpyArray *numpy = (NumpyArray *)value;
        array->data = numpy->data;
        array->owner = Py_NewRef(value);
        array->size = numpy->dtype->itemsize;
        for (int i = 0; i < numpy->ndim; i++) array->size *= numpy->shape[i];
        key->usable &= numpy->flags & NUMPY_CONTIGUOUS;
        add(key, (intptr_t)numpy->dtype); /* the plan keeps it, so no other can take its address */
        add(key, (intptr_t)numpy->ndim << 16 | (numpy->flags & NUMPY_WRITABLE));
        if (numpy->ndim) add_bytes(key, numpy->shape, numpy->ndim * sizeof *numpy->shape);
    } else {
        PyObject *described = array->owner = PyObject_CallFunctionObjArgs(shared.describe, value, NULL);
        if (!described) return false;
        if (described == Py_None) return key->usable = false, true;
        array->data = PyLong_AsVoidPtr(FIELD(described, 0));
        array->size = PyLong_AsSize_t(FIELD(described, 1));
        PyObject *shape = FIELD(described, 3);
        Py_ssize_t ndim = PyTuple_Size(shape);
        add(key, (intptr_t)FIELD(described, 2));
        add(key, ndim);
        for (Py_ssize_t i = 0; i < ndim; i++) add(key, integer(key, PyTuple_GetItem(shape, i)));
    }
    return true;
}

/* Sets `*name` to the key as an object, or to None. Sets `*plan` if there is one. */
static bool look_up(Lane *lane, const struct key *key, PyObject **name, PyObject **plan) {
    if (!key->usable) return *name = Py_NewRef(Py_None), true;
    *name = PyBytes_FromStringAndSize((char *)key->words, key->size);
#ifdef Py_GIL_DISABLED
    return *name && PyDict_GetItemRef(lane->plans, *name, plan) >= 0;
#else
    return *name && ((*plan = Py_XNewRef(PyDict_GetItemWithError(lane->plans, *name))) || !PyErr_Occurred());
#endif
}

static bool is_library(PyObject *code) {
    PyObject *file = PyObject_GetAttr(code, shared.co_filename);
    bool found = false;
    for (Py_ssize_t i = 0; file && !found && i < PyList_Size(shared.libraries); i++)
        found = PyUnicode_Tailmatch(file, PyList_GetItem(shared.libraries, i), 0, PY_SSIZE_T_MAX, -1) > 0;
    Py_XDECREF(file);
    return found;
}

bool find_call_site(PyObject **code, long *offset) {
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    if (!frame) return PyErr_NoMemory();
    *code = NULL;
    for (PyObject *back; (back = PyObject_GetAttr(frame, shared.f_back));) { /* the first is pgcomm's own */
        bool outermost = back == Py_None;
        Py_DECREF(outermost ? back : frame);
        if (!outermost) frame = back;
        *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        if (outermost || !is_library(*code)) break;
        Py_CLEAR(*code);
    }
    PyObject *last = *code ? PyObject_GetAttr(frame, shared.f_lasti) : NULL;
    Py_DECREF(frame);
    if (!last) Py_CLEAR(*code);
    else *offset = PyLong_AsLong(last), Py_DECREF(last);
    return *code;
}

/* The last caller is remembered, since most calls are its. Asking for the running loop is a system call
 * in Python 3.11, and a loop that ran on this thread and has a current task is the running one. */
static bool is_last_caller(Operation *self, uint64_t *origin) {
    struct caller last;
    BEGIN_EXCLUSIVE(self->lane);
    last = self->lane->last_caller;
    Py_XINCREF(last.loop);
    Py_XINCREF(last.task);
    END_EXCLUSIVE();
    PyObject *task = last.task && last.thread == self->thread ? PyObject_CallNoArgs(last.task) : NULL;
    PyObject *current =
        task && task != Py_None ? PyObject_CallFunctionObjArgs(shared.current_task, last.loop, NULL) : NULL;
    bool same = current && current == task;
    if (same) {
        SWAP(self->task, task);
        *origin = last.origin;
    }
    Py_XDECREF(task);
    Py_XDECREF(current);
    Py_XDECREF(last.loop);
    Py_XDECREF(last.task);
    return same;
}

static void meet_caller(Operation *self, uint64_t *origin) {
    struct caller caller = {.loop = PyObject_CallNoArgs(shared.running_loop), .thread = self->thread};
    if (caller.loop && caller.loop != Py_None)
        self->task = PyObject_CallFunctionObjArgs(shared.current_task, caller.loop, NULL);
    PyObject *number = self->task && self->task != Py_None
                           ? PyObject_CallFunctionObjArgs(shared.origin_of, self->task, NULL)
                           : NULL;
    if (number && (caller.task = PyWeakref_NewRef(self->task, NULL))) {
        *origin = caller.origin = PyLong_AsUnsignedLongMask(number);
        BEGIN_EXCLUSIVE(self->lane);
        SWAP(caller, self->lane->last_caller);
        END_EXCLUSIVE();
    }
    Py_XDECREF(number);
    Py_XDECREF(caller.loop);
    Py_XDECREF(caller.task);
}

bool find_origin(Operation *self) {
    uint64_t origin = 0;
    if (!is_last_caller(self, &origin) && !PyErr_Occurred()) meet_caller(self, &origin);
    if (origin) self->op.origins = origin << 32 | origin;
    return !PyErr_Occurred();
}

static Operation *operation_from(Lane *lane, PyObject *plan) {
    Operation *self = (Operation *)new_object((PyTypeObject *)shared.operation_class);
    if (!self) return NULL;
    operation_init(self, lane, FIELD(plan, SIGNATURE), PyLong_AsUnsignedLongLongMask(FIELD(plan, DIGEST)));
    self->kept[2] = Py_NewRef(plan);
    return self;
}

static PyObject *start_collective(Lane *lane, PyObject *plan, PyObject *x, PyObject *out,
                                  struct array *arrays, bool labelled, double timeout) {
    Operation *self = operation_from(lane, plan);
    if (!self) return NULL;
    PyObject *values[] = {x, out, Py_None}, *allocate = FIELD(plan, ALLOCATE);
    struct key unused;
    unused.size = unused.usable = 0;
    self->value = allocate == Py_None ? Py_NewRef(values[PyLong_AsLong(FIELD(plan, RESULT))])
                                      : PyObject_CallNoArgs(allocate);
    bool fine = self->value && (allocate == Py_None || read_array(&unused, self->value, &arrays[1]));
    const struct schedule *schedule = &((Schedule *)FIELD(plan, SCHEDULE))->schedule;
    self->op.schedule = schedule;
    for (int i = 0; fine && i < 2; i++) {
        struct array *array = &arrays[PyLong_AsLong(FIELD(plan, SOURCE + i))];
        self->few.buffers[1 + i] = array->data;
        self->kept[i] = Py_XNewRef(array->owner);
        if (array->size < schedule->extents[1 + i])
            fine = PyErr_Format(PyExc_SystemError, "a plan does not fit");
    }
    if (fine && find_call_site(&self->record.code, &self->record.offset) && (labelled || find_origin(self)) &&
        operation_submit(self, true, timeout))
        return (PyObject *)self;
    Py_DECREF(self);
    return NULL;
}

PyObject *lane_call(Lane *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 8) return PyErr_Format(PyExc_TypeError, "call takes 8 arguments");
    PyObject *kind = arguments[0], *x = arguments[1], *out = arguments[2], *op = arguments[3];
    PyObject *root = arguments[4], *label = arguments[5], *name = NULL, *plan = NULL, *result = NULL;
    struct array arrays[3] = {0};
    struct key key;
    key.size = 0;
    key.usable = PyUnicode_CheckExact(op);
    add(&key, (intptr_t)kind);
    add(&key, (intptr_t)op);
    add(&key, integer(&key, root));
    double timeout = seconds(&key, arguments[6], self->timeout);
    if (read_array(&key, x, &arrays[0]) && read_array(&key, out, &arrays[1])) {
        uintptr_t first = (uintptr_t)arrays[0].data, second = (uintptr_t)arrays[1].data;
        bool overlap = first < second + arrays[1].size && second < first + arrays[0].size;
        add(&key, out == x ? INTPTR_MIN : overlap ? (intptr_t)(second - first) : INTPTR_MAX);
        add_label(&key, label);
        if (look_up(self, &key, &name, &plan))
            result = !plan ? PyObject_CallMethodObjArgs((PyObject *)self, shared.prepare, name, kind, x, out,
                                                        op, root, label, arguments[6], arguments[7], NULL)
                     : PyTuple_Check(plan)
                         ? start_collective(self, plan, x, out, arrays, label != Py_None, timeout)
                         : PyObject_CallFunction(
                               plan, "OOOOdO", x, out, arrays[0].owner ? arrays[0].owner : Py_None,
                               arrays[1].owner ? arrays[1].owner : Py_None, timeout, arguments[7]);
    }
    if (!result && (plan || !name) && PyErr_ExceptionMatches(PyExc_Exception))
        tell_of_error(self, shared.refuse, kind); /* as `prepare` does for itself */
    Py_XDECREF(arrays[0].owner);
    Py_XDECREF(arrays[1].owner);
    Py_XDECREF(name);
    Py_XDECREF(plan);
    return result;
}

PyObject *lane_message(Lane *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 7) return PyErr_Format(PyExc_TypeError, "message takes 7 arguments");
    PyObject *x = arguments[1], *code, *name = NULL, *plan = NULL, *result = NULL;
    bool sending = arguments[0] == Py_True;
    long offset;
    if (!find_call_site(&code, &offset)) return NULL;
    struct array array;
    struct key key;
    key.size = 0;
    key.usable = true;
    add(&key, (intptr_t)code); /* its description has the site */
    add(&key, 2 * offset + sending);
    long long peer = integer(&key, arguments[2]), tag = integer(&key, arguments[3]);
    key.usable &= 0 <= peer && peer < self->lane.size;
    double timeout = seconds(&key, arguments[5], self->timeout);
    bool fine = read_array(&key, x, &array);
    if (fine) add_label(&key, arguments[4]);
    fine = fine && look_up(self, &key, &name, &plan);
    Operation *operation = fine && plan ? operation_from(self, plan) : NULL;
    if (operation) {
        PyObject *description = FIELD(plan, DESCRIPTION);
        operation->few.part =
            (struct part){.op = &operation->op,
                          .sending = sending,
                          .peer = peer,
                          .tag = tag,
                          .digest = operation->op.digest,
                          .description = {PyBytes_AsString(description), PyBytes_Size(description)},
                          .data = array.data,
                          .size = array.size};
        operation->op.parts = &operation->few.part;
        operation->op.part_count = operation->op.parts_left = 1;
        operation->kept[0] = Py_NewRef(array.owner);
        operation->value = Py_NewRef(sending ? Py_None : x);
        operation->record.code = Py_NewRef(code);
        operation->record.offset = offset;
        operation->op.tag = tag;
        if (operation_submit(operation, false, timeout)) result = (PyObject *)operation;
        else Py_DECREF(operation);
    } else if (fine && !plan) {
        result = PyObject_CallMethodObjArgs((PyObject *)self, shared.prepare_message, name, arguments[0], x,
                                            arguments[2], arguments[3], arguments[4], arguments[5],
                                            arguments[6], NULL);
    }
    Py_XDECREF(array.owner);
    Py_DECREF(code);
    Py_XDECREF(name);
    Py_XDECREF(plan);
    return result;
}
