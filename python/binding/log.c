/* The library logs from threads that a parked stream may depend on, which must not wait for the
 * interpreter lock. Messages wait here until a Python thread next leaves the library. */
#include "binding.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

enum { CAPACITY = 256, HEAD_START_NS = 10000000 };

typedef struct Record {
    kvf_log_level level;
    char text[508];
} Record;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t failed = PTHREAD_COND_INITIALIZER;
static Record records[CAPACITY];
static size_t first, count, dropped;
static atomic_bool waiting;
static atomic_size_t failures;

void log_record(void *Py_UNUSED(user), kvf_log_level level, const char *message)
{
    failures += level == KVF_LOG_ERROR;
    pthread_mutex_lock(&lock);
    if (count == CAPACITY) {
        dropped++;
    } else {
        Record *record = &records[(first + count++) % CAPACITY];
        record->level = level;
        snprintf(record->text, sizeof record->text, "%s", message);
    }
    waiting = true;
    if (level == KVF_LOG_ERROR) {
        pthread_cond_broadcast(&failed);
    }
    pthread_mutex_unlock(&lock);
}

static bool take(Record *record)
{
    pthread_mutex_lock(&lock);
    bool found = count > 0 || dropped > 0;
    if (count > 0) {
        *record = records[first];
        first = (first + 1) % CAPACITY;
        count--;
    } else if (dropped > 0) {
        record->level = KVF_LOG_WARNING;
        snprintf(record->text, sizeof record->text, "%zu log messages were dropped", dropped);
        dropped = 0;
    }
    waiting = count > 0 || dropped > 0;
    pthread_mutex_unlock(&lock);
    return found;
}

bool log_deliver(void)
{
    Record record;
    while (waiting && take(&record)) {
        PyObject *result = PyObject_CallFunction(hooks.log, "iy", (int)record.level, record.text);
        if (!result) {
            return false;
        }
        Py_DECREF(result);
    }
    return true;
}

void log_count_failure(void)
{
    failures++;
}

PyObject *log_failures(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromSize_t(failures);
}

/* Waits until more than `seen` copies have failed, delivers the log, and returns the new count. A
 * thread that waits for that copy gets a head start, so that it logs before it raises. */
PyObject *log_next_failure(PyObject *Py_UNUSED(module), PyObject *seen_object)
{
    size_t seen = PyLong_AsSize_t(seen_object);
    if (PyErr_Occurred()) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&lock);
    while (failures == seen) {
        pthread_cond_wait(&failed, &lock);
    }
    seen = failures;
    pthread_mutex_unlock(&lock);
    nanosleep(&(struct timespec){.tv_nsec = HEAD_START_NS}, NULL);
    PyEval_RestoreThread(thread);
    return log_deliver() ? PyLong_FromSize_t(seen) : NULL;
}

/* The parent delivers its own messages, and one of its threads may have held the lock. */
void log_reset_after_fork(void)
{
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&failed, NULL);
    count = dropped = 0;
}
