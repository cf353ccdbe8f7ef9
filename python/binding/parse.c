/* The library's parsers of settings. Each takes bytes, and raises ValueError with its reason. */
#include "binding.h"

#include "core/parse.h"

static bool as_text(PyObject *bytes, kvf_text *text)
{
    char *at = NULL;
    Py_ssize_t count = 0;
    if (PyBytes_AsStringAndSize(bytes, &at, &count) != 0) {
        return false;
    }
    *text = (kvf_text){at, at + count};
    return true;
}

static bool accepted(const char *why_not)
{
    if (why_not) {
        PyErr_SetString(PyExc_ValueError, why_not);
    }
    return !why_not;
}

#define PARSER(kind, type, to_python)                                                              \
    static PyObject *parse_##kind(PyObject *Py_UNUSED(module), PyObject *bytes)                    \
    {                                                                                              \
        kvf_text text;                                                                             \
        type value = 0;                                                                            \
        bool ok = as_text(bytes, &text) && accepted(kvf_parse_##kind(text, &value));               \
        return ok ? to_python(value) : NULL;                                                       \
    }

PARSER(count, uint64_t, PyLong_FromUnsignedLongLong)
PARSER(size, uint64_t, PyLong_FromUnsignedLongLong)
PARSER(duration, uint64_t, PyLong_FromUnsignedLongLong)
PARSER(device, int32_t, PyLong_FromLong)
PARSER(switch, bool, PyBool_FromLong)
PARSER(packing, kvf_packing, PyLong_FromLong)

static PyObject *parse_path(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *typed = NULL;
    if (!PyArg_ParseTuple(args, "y", &typed)) {
        return NULL;
    }
    char path[PATH_MAX];
    PyThreadState *thread = PyEval_SaveThread();
    const char *why_not = kvf_parse_path(typed, path);
    PyEval_RestoreThread(thread);
    return accepted(why_not) ? PyBytes_FromString(path) : NULL;
}

static PyObject *is_name(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *bytes = NULL;
    const char *name = NULL;
    kvf_text text;
    bool ok = PyArg_ParseTuple(args, "Ss", &bytes, &name) && as_text(bytes, &text);
    return ok ? PyBool_FromLong(kvf_is_name(text, name)) : NULL;
}

static PyObject *trim(PyObject *Py_UNUSED(module), PyObject *bytes)
{
    kvf_text text;
    if (!as_text(bytes, &text)) {
        return NULL;
    }
    text = kvf_trim(text);
    return PyBytes_FromStringAndSize(text.at, (Py_ssize_t)kvf_text_bytes(text));
}

bool parsers_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"parse_count", parse_count, METH_O, NULL},
        {"parse_size", parse_size, METH_O, NULL},
        {"parse_duration", parse_duration, METH_O, NULL},
        {"parse_device", parse_device, METH_O, NULL},
        {"parse_switch", parse_switch, METH_O, NULL},
        {"parse_packing", parse_packing, METH_O, NULL},
        {"parse_path", parse_path, METH_VARARGS, NULL},
        {"is_name", is_name, METH_VARARGS, NULL},
        {"trim", trim, METH_O, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}
