/* The base of kvferry.Pool. Copies and views hold the object, so that dropping it never waits for
 * a copy. Views also hold its memory, past close(). */
#include "binding.h"

static void link_pool(Pool *pool)
{
    pool->link = &pool->context->pools;
    pool->next = *pool->link;
    if (pool->next) {
        pool->next->link = &pool->next;
    }
    *pool->link = pool;
}

/* Another thread may free `pool` as soon as the interpreter lock is released. */
bool pool_release(Pool *pool, bool interruptible)
{
    Context *context = pool->context;
    kvf_pool handle = pool->handle;
    PyObject *owner = pool->owner;
    if (!handle) {
        return true;
    }
    pool->handle = 0;
    pool->owner = NULL;
    pool->watch_count = 0;
    *pool->link = pool->next;
    if (pool->next) {
        pool->next->link = pool->link;
    }
    if (context->forks != fork_count) {
        Py_XDECREF(owner);
        return true;
    }
    return close_handle(context, context->handle, handle, owner,
                        interruptible && pool->slow_to_close) &&
           context_destroy_if_unused(context, interruptible);
}

static bool check_open(const Pool *pool)
{
    if (pool->closed) {
        return fail(KVF_ERROR_INVALID, "the pool is closed");
    }
    return context_check_open(pool->context);
}

static bool open_pool(Pool *pool, const kvf_pool_desc *desc, bool wraps)
{
    Context *context = pool->context;
    pool->slow_to_close = wraps ? desc->flags & KVF_POOL_PIN : desc->place != KVF_FILE;
    /* A pool that takes memory, or files, may need what a finished copy still holds. */
    (pool->slow_to_close || !wraps ? tickets_sweep : tickets_sweep_oldest)();
    if (!context_check_open(context)) {
        return false;
    }
    kvf_pool_info info = {.size = sizeof info};
    kvf_status status;
    do {
        PyThreadState *thread = begin_interruptible_call(context);
        status = (wraps ? kvf_pool_wrap : kvf_pool_create)(context->handle, desc, &pool->handle);
        if (status == KVF_OK) {
            status = kvf_pool_query(context->handle, pool->handle, &info);
        }
        end_interruptible_call(context, thread);
    } while (status == KVF_ERROR_INTERRUPTED && resume_after_signal(context));
    if (pool->handle) {
        link_pool(pool);
    }
    pool->device = desc->place == KVF_DEVICE ? info.device : -1;
    return status != KVF_ERROR_INTERRUPTED && succeeded(status);
}

/* (context, wraps, place, device, items, planes as bytes, flags, initial items, packed, paths,
 * owner) */
static PyObject *pool_make(PyTypeObject *type, PyObject *args)
{
    kvf_pool_desc desc = {.size = sizeof desc};
    PyObject *context, *path_tuple, *owner;
    int wraps;
    Py_ssize_t plane_bytes;
    if (!PyArg_ParseTuple(args, "O!piiKy#IKiO!O", context_type, &context, &wraps, &desc.place,
                          &desc.device, &desc.items, &desc.planes, &plane_bytes, &desc.flags,
                          &desc.initial_items, &desc.packed, &PyTuple_Type, &path_tuple, &owner)) {
        return NULL;
    }
    desc.plane_count = (uint32_t)((size_t)plane_bytes / sizeof(kvf_plane));
    const char *paths[KVF_MAX_FILES];
    Py_ssize_t path_count = PyTuple_Size(path_tuple);
    if ((size_t)path_count > LENGTH(paths)) {
        return fail(KVF_ERROR_INVALID, "%zd paths are more than the limit of %u", path_count,
                    KVF_MAX_FILES);
    }
    for (Py_ssize_t i = 0; i < path_count; i++) {
        paths[i] = PyBytes_AsString(PyTuple_GetItem(path_tuple, i));
        if (!paths[i]) {
            return NULL;
        }
    }
    desc.paths = path_count ? paths : NULL;
    desc.path_count = (uint32_t)path_count;

    Pool *pool = (Pool *)PyType_GenericAlloc(type, 0);
    if (pool) {
        pool->context = (Context *)Py_NewRef(context);
        pool->owner = Py_NewRef(owner);
        if (!open_pool(pool, &desc, wraps)) {
            Py_CLEAR(pool);
        }
    }
    return (PyObject *)pool;
}

static void pool_dealloc(Pool *pool)
{
    pool_release(pool, false);
    PyMem_Free(pool->watches);
    Py_XDECREF(pool->owner);
    Py_DECREF(pool->context);
    free_object((PyObject *)pool);
}

static PyObject *pool_close(Pool *pool, PyObject *Py_UNUSED(args))
{
    pool->closed = true;
    return none_if((!pool->in_flight || wait_until_below(&pool->in_flight, 1)) &&
                   (pool->views || pool_release(pool, true)) && log_deliver());
}

static PyObject *pool_info(Pool *pool, PyObject *Py_UNUSED(args))
{
    kvf_pool_info info = {.size = sizeof info};
    if (!check_open(pool)) {
        return NULL;
    }
    kvf_status status = kvf_pool_query(pool->context->handle, pool->handle, &info);
    if (status != KVF_OK) {
        return none_if(succeeded(status));
    }
    /* Copied at once: a tuple can run the collector, and so let another thread close the pool. */
    PyObject *planes = PyBytes_FromStringAndSize(
        (const char *)info.planes, (Py_ssize_t)(info.plane_count * sizeof(kvf_plane)));
    return Py_BuildValue(
        "iiKNiKKiiiK", (int)info.place, info.device, (unsigned long long)info.items, planes,
        info.numa_node, (unsigned long long)info.item_bytes, (unsigned long long)info.pinned_items,
        info.growing, info.direct, (int)info.packed, (unsigned long long)info.slot_bytes);
}

static PyObject *pool_watch(Pool *pool, PyObject *addresses)
{
    Integers words = {0};
    bool ok = parse_words(addresses, "words", &words) && check_open(pool);
    Watch *watches = ok ? PyMem_Realloc(pool->watches, words.count * sizeof *watches) : NULL;
    if (watches) {
        for (size_t i = 0; i < words.count; i++) {
            const uintptr_t *word = ((const uintptr_t *const *)words.data)[i];
            watches[i] = (Watch){word, *word};
        }
        pool->watches = watches;
        pool->watch_count = words.count;
    }
    integers_free(&words);
    return ok && !watches ? fail(KVF_ERROR_NO_MEMORY, "no memory for the pool") : none_if(ok);
}

bool pool_check_memory(const Pool *pool, const char *name)
{
    uintptr_t changes = 0;
    for (size_t i = 0; i < pool->watch_count; i++) {
        changes |= *pool->watches[i].word ^ pool->watches[i].value;
    }
    return !changes || fail(KVF_ERROR_INVALID,
                            "a tensor of %s has moved to other memory; make a new pool", name);
}

static void end_lease(PyObject *lease)
{
    Pool *pool = PyCapsule_GetPointer(lease, NULL);
    if (--pool->views == 0 && pool->closed && !pool->in_flight) {
        pool_release(pool, false);
    }
    Py_DECREF(pool);
}

static PyObject *pool_lease(Pool *pool, PyObject *Py_UNUSED(args))
{
    PyObject *lease = check_open(pool) ? PyCapsule_New(pool, NULL, end_lease) : NULL;
    if (lease) {
        Py_INCREF((PyObject *)pool);
        pool->views++;
    }
    return lease;
}

static PyObject *pool_closed(Pool *pool, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(pool->closed || pool->context->closed);
}

static PyMethodDef methods[] = {
    {"close", METHOD(pool_close), METH_NOARGS,
     "close($self)\n--\n\nWait for the pool's copies, then release it. Views stay valid."},
    {"_make", METHOD(pool_make), METH_VARARGS | METH_CLASS, NULL},
    {"_info", METHOD(pool_info), METH_NOARGS, NULL},
    {"_watch", METHOD(pool_watch), METH_O, NULL},
    {"_lease", METHOD(pool_lease), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {{.name = "closed", .get = (getter)pool_closed}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, pool_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};

PyType_Spec pool_spec = {
    "kvferry._native.Pool", sizeof(Pool), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
