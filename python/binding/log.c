/* The library logs from threads that a parked stream may depend on, which must not wait for the
 * interpreter lock. Messages wait here until a Python thread next leaves the library. */
#include "binding.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

enum { CAPACITY = 256 };

typedef struct Record {
    kvf_log_level level;
    char text[508];
} Record;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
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

PyObject *log_failures(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromSize_t(failures);
}

/* The parent delivers its own messages, and one of its threads may have held the lock. */
void log_reset_after_fork(void)
{
    pthread_mutex_init(&lock, NULL);
    count = dropped = 0;
}
