/* The layouts of DLPack's capsules, to read other libraries' tensors and to export views. */
#include "binding.h"

#include <string.h>

typedef struct Legacy {
    Tensor tensor;
    void *manager;
    void (*deleter)(struct Legacy *);
} Legacy;

typedef struct Versioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct Versioned *);
    uint64_t flags;
    Tensor tensor;
} Versioned;

/* The start of the table in a type's __dlpack_c_exchange_api__. */
typedef struct Exchange {
    uint32_t major, minor;
    const void *previous;
    void (*unused[3])(void);
    int (*peek)(void *object, Tensor *tensor); /* may be NULL */
} Exchange;

enum { FLAG_READ_ONLY = 1, FLAG_COPIED = 2, KIND_UNSIGNED = 1 };

static const char legacy_name[] = "dltensor", versioned_name[] = "dltensor_versioned";

static PyObject *tuple_of(const int64_t *values, int32_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value) != 0) {
            Py_CLEAR(tuple);
        }
    }
    return tuple;
}

/* The capsule is left unconsumed, so that it owns the tensor for as long as the caller keeps it. */
PyObject *dlpack_read(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    const Tensor *tensor;
    bool read_only = false;
    if (PyCapsule_IsValid(capsule, versioned_name)) {
        const Versioned *managed = PyCapsule_GetPointer(capsule, versioned_name);
        if (managed->major != 1) {
            return fail(KVF_ERROR_INVALID, "DLPack %u is not supported", managed->major);
        }
        tensor = &managed->tensor;
        /* Writes to a copy would be lost. */
        read_only = managed->flags & (FLAG_READ_ONLY | FLAG_COPIED);
    } else if (PyCapsule_IsValid(capsule, legacy_name)) {
        tensor = &((const Legacy *)PyCapsule_GetPointer(capsule, legacy_name))->tensor;
    } else {
        return fail_argument("the result of __dlpack__", "an unused DLPack capsule", capsule);
    }
    unsigned long long address = (uintptr_t)tensor->data + tensor->offset;
    return Py_BuildValue("KNNiiiii", address, tuple_of(tensor->shape, tensor->dimensions),
                         tuple_of(tensor->strides, tensor->strides ? tensor->dimensions : 0),
                         tensor->kind, tensor->bits * tensor->lanes, tensor->device_type,
                         tensor->device, (int)read_only);
}

static PyTypeObject *peeked_type;
static const Exchange *exchange;

void dlpack_learn(PyObject *type)
{
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    peeked_type = exchange && exchange->major == 1 && exchange->peek ? (PyTypeObject *)type : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
}

bool dlpack_peek(PyObject *object, Tensor *tensor)
{
    if (Py_TYPE(object) != peeked_type) {
        return false;
    }
    if (exchange->peek(object, tensor) != 0) {
        PyErr_Clear();
        return false;
    }
    return tensor->strides != NULL;
}

PyObject *dlpack_layouts(PyObject *Py_UNUSED(module), PyObject *tensors)
{
    enum { HEAD = 3, MOST_AXES = 8, MOST_WORDS = HEAD + 2 * MOST_AXES };
    Py_ssize_t count = PyTuple_Size(tensors);
    if (count < 0) {
        return NULL;
    }
    uint64_t *words = PyMem_Malloc((size_t)count * MOST_WORDS * sizeof *words);
    if (!words) {
        return PyErr_NoMemory();
    }
    uint64_t *end = words;
    for (Py_ssize_t i = 0; i < count; i++) {
        Tensor tensor;
        if (!dlpack_peek(PyTuple_GetItem(tensors, i), &tensor) || tensor.dimensions > MOST_AXES) {
            PyMem_Free(words);
            return none_if(true);
        }
        size_t axes = (size_t)tensor.dimensions;
        end[0] = (uintptr_t)tensor.data + tensor.offset;
        end[1] = (uint64_t)tensor.lanes << 16 | (uint64_t)tensor.bits << 8 | tensor.kind;
        end[2] = axes;
        memcpy(end + HEAD, tensor.shape, axes * sizeof *end);
        memcpy(end + HEAD + axes, tensor.strides, axes * sizeof *end);
        end += HEAD + 2 * axes;
    }
    PyObject *key = PyBytes_FromStringAndSize((char *)words, (char *)end - (char *)words);
    PyMem_Free(words);
    return key;
}

typedef struct Export {
    Legacy legacy;
    Versioned versioned;
    int64_t shape[2], strides[2];
    PyObject *owner;
} Export;

/* A consumer may let go on any thread, and after the interpreter has ended. */
static void delete_export(Export *export)
{
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(export->owner);
        PyGILState_Release(state);
    }
    free(export);
}

static void delete_legacy(Legacy *managed)
{
    delete_export(managed->manager);
}

static void delete_versioned(Versioned *managed)
{
    delete_export(managed->manager);
}

/* A consumer renames the capsule when it takes the tensor over. */
static void delete_if_unused(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, versioned_name)) {
        delete_versioned(PyCapsule_GetPointer(capsule, versioned_name));
    } else if (PyCapsule_IsValid(capsule, legacy_name)) {
        delete_legacy(PyCapsule_GetPointer(capsule, legacy_name));
    }
}

/* (owner, address, rows, row bytes, row stride, device type, device, versioned) */
PyObject *dlpack_export(PyObject *Py_UNUSED(module), PyObject *args)
{
    Tensor tensor = {.dimensions = 2, .kind = KIND_UNSIGNED, .bits = 8, .lanes = 1};
    PyObject *owner;
    unsigned long long address;
    long long rows, row_bytes, row_stride;
    int versioned;
    if (!PyArg_ParseTuple(args, "OKLLLiip", &owner, &address, &rows, &row_bytes, &row_stride,
                          &tensor.device_type, &tensor.device, &versioned)) {
        return NULL;
    }
    Export *export = malloc(sizeof *export);
    if (!export) {
        return PyErr_NoMemory();
    }
    tensor.data = (void *)(uintptr_t)address;
    tensor.shape = export->shape;
    tensor.strides = export->strides;
    *export = (Export){{tensor, export, delete_legacy},
                       {1, 0, export, delete_versioned, 0, tensor},
                       {rows, row_bytes},
                       {row_stride, 1},
                       Py_NewRef(owner)};
    PyObject *capsule = versioned
                            ? PyCapsule_New(&export->versioned, versioned_name, delete_if_unused)
                            : PyCapsule_New(&export->legacy, legacy_name, delete_if_unused);
    if (!capsule) {
        delete_export(export);
    }
    return capsule;
}
