/* Lists of ids, addresses and sizes. Lists, ranges and the plain arrays of PyTorch and NumPy are
 * read here, for speed; kvferry._integers locates the rest, and words the errors. */
#include "binding.h"

#include <string.h>

/* One dimension of signed integers, 4 or 8 bytes wide. */
typedef struct Vector {
    const char *data;
    Py_ssize_t count, stride, width;
    int on_device;
} Vector;

/* What the capsule in NumPy's __array_struct__ points to. */
typedef struct ArrayStruct {
    int two, dimensions;
    char kind;
    int width, flags;
    const Py_ssize_t *shape, *strides;
    const char *data;
} ArrayStruct;

enum { NUMPY_NATIVE_ORDER = 0x200 };

static PyObject *torch_tensor, *torch_int32, *torch_int64, *numpy_array;

enum { DTYPE, NDIM, IS_CUDA, IS_CPU, IS_CONTIGUOUS, NUMEL, DATA_PTR, ARRAY_STRUCT, NAME_COUNT };
static PyObject *names[NAME_COUNT];

bool integers_init(void)
{
    static const char *const texts[NAME_COUNT] = {
        "dtype",         "ndim",  "is_cuda",  "is_cpu",
        "is_contiguous", "numel", "data_ptr", "__array_struct__"};
    return intern_all(texts, names, NAME_COUNT);
}

PyObject *learn_torch(PyObject *Py_UNUSED(module), PyObject *args)
{
    if (!PyArg_ParseTuple(args, "OOO", &torch_tensor, &torch_int32, &torch_int64)) {
        return NULL;
    }
    Py_INCREF(args);
    dlpack_learn(torch_tensor);
    return none_if(true);
}

PyObject *learn_numpy(PyObject *Py_UNUSED(module), PyObject *array_type)
{
    numpy_array = Py_NewRef(array_type);
    return none_if(true);
}

/* These two consume the result of a call, and give NULL or -1 if it failed. */
static const PyObject *identity(PyObject *result)
{
    Py_XDECREF(result);
    return result;
}

static Py_ssize_t number(PyObject *result)
{
    Py_ssize_t value = result ? PyLong_AsSsize_t(result) : -1;
    Py_XDECREF(result);
    return value;
}

static PyObject *call(PyObject *object, int name)
{
    return PyObject_CallMethodObjArgs(object, names[name], NULL);
}

static bool read_peeked(const Tensor *tensor, Vector *vector)
{
    enum { KIND_SIGNED = 0, ON_CPU = 1, ON_CUDA = 2 };
    if (tensor->kind != KIND_SIGNED || tensor->bits < 32 || tensor->dimensions != 1 ||
        tensor->strides[0] != 1 ||
        (tensor->device_type != ON_CPU && tensor->device_type != ON_CUDA) || !tensor->data) {
        return false;
    }
    *vector = (Vector){(const char *)tensor->data + tensor->offset, tensor->shape[0],
                       tensor->bits / 8, tensor->bits / 8, tensor->device_type == ON_CUDA};
    return true;
}

static bool locate_torch(PyObject *tensor, Vector *vector)
{
    Tensor peeked;
    if (dlpack_peek(tensor, &peeked) && read_peeked(&peeked, vector)) {
        return true;
    }
    const PyObject *dtype = identity(PyObject_GetAttr(tensor, names[DTYPE]));
    if ((dtype != torch_int64 && dtype != torch_int32) ||
        number(PyObject_GetAttr(tensor, names[NDIM])) != 1 ||
        number(call(tensor, IS_CONTIGUOUS)) != 1) {
        return false;
    }
    vector->stride = vector->width = dtype == torch_int64 ? 8 : 4;
    vector->on_device = (int)number(PyObject_GetAttr(tensor, names[IS_CUDA]));
    if (vector->on_device < 0 ||
        (!vector->on_device && number(PyObject_GetAttr(tensor, names[IS_CPU])) != 1)) {
        return false;
    }
    vector->count = number(call(tensor, NUMEL));
    Py_ssize_t address = vector->count < 0 ? -1 : number(call(tensor, DATA_PTR));
    vector->data = (const char *)address;
    return address > 0;
}

static bool locate_numpy(PyObject *object, bool unsigned_too, Vector *vector)
{
    PyObject *capsule = PyObject_GetAttr(object, names[ARRAY_STRUCT]);
    const ArrayStruct *array = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    bool plain = array && array->dimensions == 1 && (array->flags & NUMPY_NATIVE_ORDER) &&
                 ((array->kind == 'i' && array->width >= 4) ||
                  (array->kind == 'u' && array->width == 8 && unsigned_too));
    if (plain) {
        *vector = (Vector){array->data, array->shape[0], array->strides[0], array->width, false};
    }
    Py_XDECREF(capsule);
    return plain;
}

static bool check_count(Py_ssize_t count, const char *name)
{
    if ((uint64_t)count > KVF_MAX_COUNT) {
        PyErr_Clear();
        return fail(KVF_ERROR_INVALID, "%s is longer than the limit of %llu", name, KVF_MAX_COUNT);
    }
    return true;
}

static bool allocate(Integers *list, Py_ssize_t count, const char *name)
{
    if (!check_count(count, name)) {
        return false;
    }
    list->data = list->allocation = PyMem_Malloc((size_t)count * sizeof(int64_t));
    list->count = (size_t)count;
    list->width = sizeof(int64_t);
    if (!list->allocation) {
        return fail(KVF_ERROR_NO_MEMORY, "no memory for the %zd entries of %s", count, name);
    }
    return true;
}

static bool read_vector(const Vector *vector, const char *name, bool widen, Integers *list)
{
    if (!check_count(vector->count, name)) {
        return false;
    }
    bool packed = vector->stride == vector->width && (uintptr_t)vector->data % vector->width == 0;
    if (vector->on_device || (packed && (vector->width == 8 || !widen))) {
        list->data = vector->data;
        list->count = (size_t)vector->count;
        list->width = (size_t)vector->width;
        list->on_device = vector->on_device;
        return true;
    }
    if (!allocate(list, vector->count, name)) {
        return false;
    }
    for (Py_ssize_t i = 0; i < vector->count; i++) {
        const char *entry = vector->data + i * vector->stride;
        if (vector->width == 8) {
            memcpy(&list->allocation[i], entry, sizeof(int64_t));
        } else {
            int32_t narrow;
            memcpy(&narrow, entry, sizeof narrow);
            list->allocation[i] = narrow;
        }
    }
    return true;
}

/* Consumes `entry`. A bool is refused, because a mask would pass for ids 0 and 1. */
static bool read_entry(PyObject *entry, const char *name, Py_ssize_t position, int64_t *value)
{
    if (!entry) {
        return false;
    }
    int overflow = 0;
    *value = PyLong_AsLongLongAndOverflow(entry, &overflow);
    bool ok = !overflow && !PyBool_Check(entry) && (*value != -1 || !PyErr_Occurred());
    if (overflow) {
        fail(KVF_ERROR_RANGE, "%s[%zd] does not fit in 64 bits", name, position);
    } else if (!ok) {
        char label[64];
        snprintf(label, sizeof label, "%s[%zd]", name, position);
        fail_argument(label, "an integer", entry);
    }
    Py_DECREF(entry);
    return ok;
}

static bool read_sequence(PyObject *sequence, const char *name, Integers *list)
{
    Py_ssize_t count = PySequence_Size(sequence);
    if (!allocate(list, count, name)) {
        return false;
    }
    int64_t *values = list->allocation;
    bool is_range = PyRange_Check(sequence);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (is_range && i >= 2 && i < count - 1) {
            values[i] = (int64_t)(2 * (uint64_t)values[i - 1] - (uint64_t)values[i - 2]);
        } else if (!read_entry(PySequence_GetItem(sequence, i), name, i, &values[i])) {
            return false;
        }
    }
    return true;
}

static bool parse(PyObject *object, const char *name, bool words, void *stream, Integers *list)
{
    if (PyList_CheckExact(object) || PyTuple_CheckExact(object) || PyRange_Check(object)) {
        return read_sequence(object, name, list);
    }
    Vector vector;
    PyObject *type = (PyObject *)Py_TYPE(object);
    if ((type == torch_tensor && locate_torch(object, &vector)) ||
        (type == numpy_array && locate_numpy(object, words, &vector))) {
        list->owner = Py_NewRef(object);
        return read_vector(&vector, name, words, list);
    }
    PyErr_Clear();
    Py_ssize_t count = PyObject_Length(object);
    PyErr_Clear();
    if (count >= 0 && !check_count(count, name)) {
        return false;
    }
    /* The answer is a list of the values, or a vector and then its owner. */
    list->owner = PyObject_CallFunction(hooks.integers, "OsiK", object, name, (int)words,
                                        (unsigned long long)(uintptr_t)stream);
    if (!list->owner) {
        return false;
    }
    if (PyList_CheckExact(list->owner)) {
        return read_sequence(list->owner, name, list);
    }
    unsigned long long address;
    PyObject *owner;
    if (!PyArg_ParseTuple(list->owner, "KnnnpO", &address, &vector.count, &vector.stride,
                          &vector.width, &vector.on_device, &owner)) {
        return false;
    }
    vector.data = (const char *)(uintptr_t)address;
    return read_vector(&vector, name, words, list);
}

bool parse_ids(PyObject *object, const char *name, void *stream, Integers *list)
{
    return parse(object, name, false, stream, list);
}

bool parse_words(PyObject *object, const char *name, Integers *list)
{
    if (!parse(object, name, true, NULL, list)) {
        return false;
    }
    if (list->on_device) {
        return fail(KVF_ERROR_INVALID, "%s must be in host memory", name);
    }
    return true;
}

void integers_free(Integers *list)
{
    Py_XDECREF(list->owner);
    PyMem_Free(list->allocation);
}
