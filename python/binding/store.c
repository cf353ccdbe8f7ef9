/* The base of kvferry.Store, and kvferry.prefix_keys. */
#include "binding.h"

#include <stdlib.h>
#include <string.h>

struct Store {
    PyObject base;
    Context *context;
    Store *next;       /* in its context's list, while it has a handle */
    kvf_store *handle; /* NULL once closed */
    size_t calls;
    bool closed; /* takes no new work */
};

typedef struct Keys {
    kvf_key *keys;
    size_t count;
} Keys;

/* ---- Keys ---- */

enum { KEYS_BETWEEN_SIGNALS = 1 << 14 };

static bool parse_key(PyObject *item, Py_ssize_t index, kvf_key *key)
{
    Py_ssize_t size = 0;
    const char *bytes = NULL;
    if (PyBytes_Check(item)) {
        PyBytes_AsStringAndSize(item, (char **)&bytes, &size);
    } else if (PyUnicode_Check(item)) {
        bytes = PyUnicode_AsUTF8AndSize(item, &size);
    }
    if (!bytes) {
        char name[32];
        PyOS_snprintf(name, sizeof name, "keys[%zd]", index);
        return fail_argument(name, "bytes or text", item);
    }
    if (size == sizeof *key) {
        memcpy(key, bytes, sizeof *key);
        return true;
    }
    kvf_status status = kvf_named_key(key, bytes, (size_t)size);
    return status == KVF_OK || succeeded(status);
}

/* Stops one past the limit, since it may have no end. */
static PyObject *read_iterable(PyObject *value)
{
    PyObject *iterator = PyObject_GetIter(value);
    PyObject *items = iterator ? PyList_New(0) : NULL;
    while (items && (size_t)PyList_Size(items) <= KVF_STORE_MAX_KEYS) {
        PyObject *item = PyIter_Next(iterator);
        if (item ? PyList_Append(items, item) != 0 : PyErr_Occurred() != NULL) {
            Py_CLEAR(items);
        }
        if (!item) {
            break;
        }
        Py_DECREF(item);
    }
    Py_XDECREF(iterator);
    return items;
}

/* A new list. Too many keys are refused before one is copied or hashed. */
static PyObject *collect_keys(PyObject *value)
{
    bool is_one = PyBytes_Check(value) || PyUnicode_Check(value) || PyByteArray_Check(value);
    /* A set would pair its keys with the ids in any order. */
    if (is_one || PyAnySet_Check(value)) {
        return fail_argument("keys", "a list of bytes", value);
    }
    const Py_ssize_t limit = KVF_STORE_MAX_KEYS;
    Py_ssize_t count = PyObject_Length(value);
    if (count < 0) {
        PyErr_Clear();
    }
    PyObject *items = count > limit ? NULL
                      : count >= 0  ? PySequence_List(value)
                                    : read_iterable(value);
    if (count > limit || (items && PyList_Size(items) > limit)) {
        Py_XDECREF(items);
        return fail(KVF_ERROR_INVALID, "there are more keys than the limit of %zd", limit);
    }
    return items ? items : fail_argument("keys", "a list of bytes", value);
}

/* Free keys->keys afterwards, whatever it returns. */
static bool parse_keys(PyObject *value, Keys *keys)
{
    PyObject *items = collect_keys(value);
    if (!items) {
        return false;
    }
    keys->count = (size_t)PyList_Size(items);
    keys->keys = PyMem_Malloc(keys->count * sizeof *keys->keys);
    bool ok = keys->keys != NULL;
    if (!ok) {
        fail(KVF_ERROR_NO_MEMORY, "no memory for the keys");
    }
    for (Py_ssize_t i = 0; ok && (size_t)i < keys->count; i++) {
        ok = parse_key(PyList_GetItem(items, i), i, &keys->keys[i]) &&
             (i % KEYS_BETWEEN_SIGNALS != KEYS_BETWEEN_SIGNALS - 1 || PyErr_CheckSignals() == 0);
    }
    Py_DECREF(items);
    return ok;
}

static PyObject *list_keys(const kvf_key *keys, size_t count)
{
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *key = PyBytes_FromStringAndSize((const char *)&keys[i], sizeof *keys);
        if (!key || PyList_SetItem(list, (Py_ssize_t)i, key) != 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyObject *prefix_keys(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *value, *list = NULL;
    unsigned page_tokens;
    const char *salt;
    Py_ssize_t salt_bytes;
    Integers tokens = {0};
    if (PyArg_ParseTuple(args, "OIy#", &value, &page_tokens, &salt, &salt_bytes) &&
        parse_words(value, "token_ids", &tokens)) {
        size_t count = page_tokens ? tokens.count / page_tokens : 0;
        kvf_key *keys = PyMem_Malloc(count * sizeof *keys);
        if (!keys) {
            fail(KVF_ERROR_NO_MEMORY, "no memory for the keys");
        } else {
            PyThreadState *thread = PyEval_SaveThread();
            kvf_status status = kvf_prefix_keys(keys, tokens.data, KVF_INT64, tokens.count,
                                                page_tokens, salt, (size_t)salt_bytes);
            PyEval_RestoreThread(thread);
            list = succeeded(status) ? list_keys(keys, count) : NULL;
        }
        PyMem_Free(keys);
    }
    integers_free(&tokens);
    return list;
}

/* ---- Life ---- */

static bool check_open(const Store *store)
{
    if (!store->handle || store->closed) {
        return fail(KVF_ERROR_INVALID, "the store is closed");
    }
    return context_check_open(store->context);
}

static PyThreadState *begin_call(Store *store)
{
    store->calls++;
    return context_begin_call(store->context);
}

static bool end_call(Store *store, PyThreadState *thread, kvf_status status)
{
    context_end_call(store->context, thread);
    store->calls--;
    return succeeded(status);
}

static PyObject *store_open(Store *store, PyObject *args)
{
    kvf_store_desc desc = {.size = sizeof desc, .log = log_record};
    Context *context;
    Py_ssize_t plane_bytes, name_bytes, unused;
    if (!PyArg_ParseTuple(args, "O!y#iiy#KKLIz#z#z#z#z#z#", context_type, &context, &desc.planes,
                          &plane_bytes, &desc.device, &desc.packed, &desc.name_space, &name_bytes,
                          &desc.host_bytes, &desc.disk_bytes, &desc.remote_timeout_ns,
                          &desc.threads, &desc.path, &unused, &desc.remote, &unused, &desc.password,
                          &unused, &desc.tls_ca_file, &unused, &desc.tls_cert_file, &unused,
                          &desc.tls_key_file, &unused)) {
        return NULL;
    }
    desc.plane_count = (uint32_t)((size_t)plane_bytes / sizeof(kvf_plane));
    desc.name_space_bytes = (size_t)name_bytes;
    if (store->context) {
        return fail(KVF_ERROR_INVALID, "a store can be opened only once");
    }
    if (!context_check_open(context)) {
        return NULL;
    }
    store->context = (Context *)Py_NewRef((PyObject *)context);
    kvf_store *handle = NULL;
    kvf_status status;
    do {
        PyThreadState *thread = begin_interruptible_call(context);
        status = kvf_store_open(context->handle, &desc, &handle);
        end_interruptible_call(context, thread);
    } while (status == KVF_ERROR_INTERRUPTED && resume_after_signal(context));
    if (handle) {
        store->handle = handle;
        store->next = context->stores;
        context->stores = store;
    }
    return none_if(status != KVF_ERROR_INTERRUPTED && succeeded(status));
}

/* Another thread may free `store` as soon as the interpreter lock is released. */
static kvf_status release(Store *store)
{
    Context *context = store->context;
    kvf_store *handle = store->handle;
    if (!handle) {
        return KVF_OK;
    }
    store->handle = NULL;
    Store **link = &context->stores;
    while (*link != store) {
        link = &(*link)->next;
    }
    *link = store->next;
    if (context->forks != fork_count) {
        return KVF_OK;
    }
    PyThreadState *thread = context_begin_call(context);
    kvf_status status = kvf_store_close(handle);
    context_end_call(context, thread);
    return status;
}

static PyObject *store_close(Store *store, PyObject *Py_UNUSED(args))
{
    store->closed = true;
    if (store->handle && store->context->forks == fork_count &&
        !wait_until_below(&store->calls, 1)) {
        return NULL;
    }
    return none_if(succeeded(release(store)));
}

bool stores_close(Context *context)
{
    bool ok = true;
    while (context->stores) {
        kvf_status status = release(context->stores);
        ok = ok && succeeded(status);
    }
    return ok;
}

static void store_dealloc(Store *store)
{
    release(store); /* what it lost, it has logged */
    Py_XDECREF((PyObject *)store->context);
    free_object((PyObject *)store);
}

/* ---- Requests ---- */

/* Consumes `ticket`. */
static PyObject *end_submit(Store *store, PyThreadState *thread, kvf_status status,
                            PyObject *ticket, kvf_store_ticket *request, Pool *pool)
{
    context_end_call(store->context, thread);
    store->calls--;
    if (status == KVF_OK) {
        ticket_track_request(ticket, request, &(Cargo){.context = store->context, .pools = {pool}});
    }
    if (!succeeded(status)) {
        Py_CLEAR(ticket);
    }
    return ticket;
}

static bool check_pool(const Store *store, const Pool *pool)
{
    if (pool->context != store->context) {
        return fail(KVF_ERROR_INVALID, "the pool is of another context");
    }
    return (!pool->closed || fail(KVF_ERROR_INVALID, "the pool is closed")) &&
           pool_check_memory(pool, "the pool");
}

/* (gets, keys, pool, ids, first plane, plane count, stream, flags) */
static PyObject *store_submit(Store *store, PyObject *args)
{
    int gets;
    PyObject *key_list, *id_list, *ticket = NULL;
    Pool *pool;
    kvf_items items = {.size = sizeof items};
    kvf_copy_options options = {.size = sizeof options};
    unsigned long long stream;
    if (!PyArg_ParseTuple(args, "pOO!OIIKI", &gets, &key_list, pool_type, &pool, &id_list,
                          &items.first_plane, &items.plane_count, &stream, &options.flags)) {
        return NULL;
    }
    options.stream = (void *)(uintptr_t)stream;
    Keys keys = {0};
    Integers ids = {0};
    tickets_sweep_lightly();
    if (parse_keys(key_list, &keys) && parse_words(id_list, "ids", &ids) &&
        (keys.count == ids.count ||
         fail(KVF_ERROR_INVALID, "there are %zu keys and %zu ids", keys.count, ids.count))) {
        ticket = ticket_new();
    }
    if (ticket && check_open(store) && check_pool(store, pool)) {
        items.pool = pool->handle;
        items.ids = ids.data;
        items.count = ids.count;
        kvf_store_ticket *request = NULL;
        pool->in_flight++; /* the call may wait for room, and the pool must stay open */
        PyThreadState *thread = begin_call(store);
        kvf_status status = (gets ? kvf_store_get : kvf_store_put)(store->handle, keys.keys, &items,
                                                                   &options, &request);
        ticket = end_submit(store, thread, status, ticket, request, pool);
        pool->in_flight--;
    } else {
        Py_CLEAR(ticket);
    }
    integers_free(&ids);
    PyMem_Free(keys.keys);
    return ticket;
}

static PyObject *store_flush(Store *store, PyObject *Py_UNUSED(args))
{
    PyObject *ticket = ticket_new();
    if (!ticket || !check_open(store)) {
        Py_XDECREF(ticket);
        return NULL;
    }
    kvf_store_ticket *request = NULL;
    PyThreadState *thread = begin_call(store);
    kvf_status status = kvf_store_flush(store->handle, &request);
    return end_submit(store, thread, status, ticket, request, NULL);
}

/* For the calls whose only argument is `keys`. */
static bool take_keys(PyObject *args, PyObject *keywords, Keys *keys)
{
    static char *names[] = {"keys", NULL};
    PyObject *value;
    return PyArg_ParseTupleAndKeywords(args, keywords, "O", names, &value) &&
           parse_keys(value, keys);
}

static PyObject *store_lookup(Store *store, PyObject *args, PyObject *keywords)
{
    Keys keys = {0};
    uint64_t hits = 0;
    bool ok = take_keys(args, keywords, &keys) && check_open(store);
    if (ok) {
        PyThreadState *thread = begin_call(store);
        ok = end_call(store, thread, kvf_store_lookup(store->handle, keys.keys, keys.count, &hits));
    }
    PyMem_Free(keys.keys);
    return ok ? PyLong_FromUnsignedLongLong(hits) : NULL;
}

/* A byte for each key. */
static PyObject *store_locate(Store *store, PyObject *key_list)
{
    Keys keys = {0};
    kvf_tier *tiers = NULL;
    PyObject *found = NULL;
    if (parse_keys(key_list, &keys) && check_open(store) &&
        ((tiers = PyMem_Malloc(keys.count * sizeof *tiers)) ||
         fail(KVF_ERROR_NO_MEMORY, "no memory for the tiers"))) {
        PyThreadState *thread = begin_call(store);
        kvf_status status = kvf_store_locate(store->handle, keys.keys, keys.count, tiers);
        if (end_call(store, thread, status)) {
            found = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)keys.count);
        }
    }
    char *bytes = found && tiers ? PyBytes_AsString(found) : NULL;
    for (size_t i = 0; bytes && i < keys.count; i++) {
        bytes[i] = (char)tiers[i];
    }
    PyMem_Free(tiers);
    PyMem_Free(keys.keys);
    return found;
}

static PyObject *apply(Store *store, PyObject *args, PyObject *keywords,
                       kvf_status (*call)(kvf_store *, const kvf_key *, uint64_t))
{
    Keys keys = {0};
    bool ok = take_keys(args, keywords, &keys) && check_open(store);
    if (ok) {
        PyThreadState *thread = begin_call(store);
        ok = end_call(store, thread, call(store->handle, keys.keys, keys.count));
    }
    PyMem_Free(keys.keys);
    return none_if(ok);
}

static PyObject *store_touch(Store *store, PyObject *args, PyObject *keywords)
{
    return apply(store, args, keywords, kvf_store_touch);
}

static PyObject *store_delete(Store *store, PyObject *args, PyObject *keywords)
{
    return apply(store, args, keywords, kvf_store_delete);
}

/* ---- Reports ---- */

static PyObject *store_counters(Store *store, PyObject *Py_UNUSED(args))
{
    uint64_t values[64];
    if (!check_open(store)) {
        return NULL;
    }
    PyThreadState *thread = begin_call(store);
    bool ok = end_call(store, thread, kvf_store_counters(store->handle, values, LENGTH(values)));
    return ok ? name_counters(kvf_store_counter_name, values, LENGTH(values)) : NULL;
}

static PyObject *store_metrics(Store *store, PyObject *Py_UNUSED(args))
{
    char *text = NULL;
    if (!check_open(store)) {
        return NULL;
    }
    PyThreadState *thread = begin_call(store);
    bool ok = end_call(store, thread, kvf_store_metrics(store->handle, &text));
    PyObject *metrics = ok ? PyUnicode_FromString(text) : NULL;
    free(text);
    return metrics;
}

static PyObject *store_closed(Store *store, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(store->closed || !store->handle);
}

static PyMethodDef methods[] = {
    {"lookup", METHOD(store_lookup), METH_VARARGS | METH_KEYWORDS,
     "lookup($self, keys)\n--\n\nHow many leading keys are present. It reserves none, and a server "
     "out of reach is a miss."},
    {"touch", METHOD(store_touch), METH_VARARGS | METH_KEYWORDS,
     "touch($self, keys)\n--\n\nMake the local keys the most recent, as a put or a get does."},
    {"delete", METHOD(store_delete), METH_VARARGS | METH_KEYWORDS,
     "delete($self, keys)\n--\n\nRemove the keys from every tier. After an error the local ones "
     "have still forgotten them."},
    {"counters", METHOD(store_counters), METH_NOARGS,
     "counters($self)\n--\n\nThe counts of hits, misses, evictions and errors, by name."},
    {"metrics", METHOD(store_metrics), METH_NOARGS,
     "metrics($self)\n--\n\nThe counters in Prometheus text form."},
    {"close", METHOD(store_close), METH_NOARGS,
     "close($self)\n--\n\nWait for every ticket and flush. A server's failure is not raised."},
    {"_open", METHOD(store_open), METH_VARARGS, NULL},
    {"_submit", METHOD(store_submit), METH_VARARGS, NULL},
    {"_locate", METHOD(store_locate), METH_O, NULL},
    {"_flush", METHOD(store_flush), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {{.name = "closed", .get = (getter)store_closed}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_dealloc, store_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};

bool store_init(PyObject *module)
{
    static PyType_Spec spec = {"kvferry._native.Store", sizeof(Store), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    static PyMethodDef functions[] = {{"prefix_keys", prefix_keys, METH_VARARGS, NULL}, {0}};
    PyObject *type = PyType_FromSpec(&spec);
    bool added = type && PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    return added && PyModule_AddFunctions(module, functions) == 0;
}
