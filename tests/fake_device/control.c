/* Settings, tallies and fault injection. */
#include "fake_device/device.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

enum { MAX_CALL_NAMES = 128 };

static const struct {
    const char *name, *variable;
    int64_t initial;
} known[] = {
#define FAKE_ROW(name, initial) {#name, "KVF_FAKE_" #name, initial},
    FAKE_SETTINGS(FAKE_ROW) FAKE_TALLIES(FAKE_ROW) FAKE_RESOURCES(FAKE_ROW)
#undef FAKE_ROW
};

typedef struct call_record {
    char name[48];
    int64_t calls;
    int64_t first_failure, failures;
    int error;
} call_record;

/* Relaxed, so that bookkeeping gives the thread sanitizer no order that a real driver lacks. */
static _Atomic int64_t values[FAKE_VALUE_COUNT];
static _Atomic bool lost[FAKE_MAX_DEVICES];

static pthread_mutex_t records_lock = PTHREAD_MUTEX_INITIALIZER;
static call_record records[MAX_CALL_NAMES], any_call;

int64_t fake_get(fake_value value)
{
    return atomic_load_explicit(&values[value], memory_order_relaxed);
}

void fake_add(fake_value value, int64_t change)
{
    atomic_fetch_add_explicit(&values[value], change, memory_order_relaxed);
}

void fake_raise(fake_value value, int64_t at_least)
{
    int64_t seen = fake_get(value);
    while (seen < at_least && !atomic_compare_exchange_weak(&values[value], &seen, at_least)) {
    }
}

void fake_note_device(int device)
{
    atomic_fetch_or_explicit(&values[FAKE_DEVICES_TOUCHED], 1LL << device, memory_order_relaxed);
}

bool fake_is_lost(int device)
{
    return atomic_load_explicit(&lost[device], memory_order_relaxed);
}

uint64_t fake_random(void)
{
    static _Thread_local uint64_t state;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 24;
}

void fake_sleep_us(int64_t microseconds)
{
    struct timespec pause = {microseconds / 1000000, microseconds % 1000000 * 1000};
    nanosleep(&pause, NULL);
}

void fake_linger(void)
{
    if (fake_get(FAKE_LATENCY_US) > 0) {
        fake_sleep_us(fake_get(FAKE_LATENCY_US));
    }
}

static _Noreturn void give_up(const char *problem, const char *subject)
{
    fprintf(stderr, "fake driver: %s %s\n", problem, subject);
    abort();
}

void *fake_allocate(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (memory == NULL) {
        give_up("out of", "memory");
    }
    return memory;
}

static fake_value value_named(const char *name)
{
    for (int i = 0; i < FAKE_VALUE_COUNT; i++) {
        if (strcasecmp(known[i].name, name) == 0) {
            return (fake_value)i;
        }
    }
    give_up("no value is called", name);
}

int64_t kvf_fake_get(const char *name)
{
    if (strcasecmp(name, "resources") != 0) {
        return fake_get(value_named(name));
    }
    int64_t sum = 0;
    for (int i = FAKE_ALLOCATIONS; i < FAKE_VALUE_COUNT; i++) {
        sum += fake_get((fake_value)i);
    }
    return sum;
}

void kvf_fake_set(const char *name, int64_t value)
{
    atomic_store(&values[value_named(name)], value);
}

void kvf_fake_add(const char *name, int64_t change)
{
    fake_add(value_named(name), change);
}

static call_record *record_of(const char *call)
{
    if (call == NULL) {
        return &any_call;
    }
    for (call_record *record = records; record < records + MAX_CALL_NAMES; record++) {
        if (record->name[0] == '\0') {
            snprintf(record->name, sizeof record->name, "%s", call);
        }
        if (strcmp(record->name, call) == 0) {
            return record;
        }
    }
    give_up("no room to count", call);
}

int64_t kvf_fake_calls(const char *call)
{
    pthread_mutex_lock(&records_lock);
    int64_t calls = record_of(call)->calls;
    pthread_mutex_unlock(&records_lock);
    return calls;
}

void kvf_fake_fail(const char *call, int64_t nth, int64_t count, int error)
{
    pthread_mutex_lock(&records_lock);
    call_record *record = record_of(call);
    record->first_failure = record->calls + nth;
    record->failures = count;
    record->error = error;
    pthread_mutex_unlock(&records_lock);
}

static int count_in(call_record *record)
{
    int64_t past_first = ++record->calls - record->first_failure;
    return past_first >= 0 && past_first < record->failures ? record->error : 0;
}

int kvf_fake_count_call(const char *call)
{
    pthread_mutex_lock(&records_lock);
    int by_name = count_in(record_of(call));
    int by_turn = count_in(&any_call);
    pthread_mutex_unlock(&records_lock);
    int error = by_name != 0 ? by_name : by_turn;
    fake_add(FAKE_INJECTED, error != 0);
    return error;
}

void kvf_fake_violation(const char *format, ...)
{
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (fake_get(FAKE_ABORT) != 0) {
        give_up("violation:", message);
    }
    fprintf(stderr, "fake driver: violation: %s\n", message);
    fake_add(FAKE_VIOLATIONS, 1);
}

void kvf_fake_lose_device(int device)
{
    atomic_store(&lost[device], true);
}

__attribute__((constructor)) void kvf_fake_reset(void)
{
    for (int i = 0; i < FAKE_ALLOCATIONS; i++) {
        const char *text = getenv(known[i].variable);
        atomic_store(&values[i], text != NULL ? strtoll(text, NULL, 0) : known[i].initial);
    }
    for (int i = 0; i < FAKE_MAX_DEVICES; i++) {
        atomic_store(&lost[i], false);
    }
    pthread_mutex_lock(&records_lock);
    memset(records, 0, sizeof records);
    memset(&any_call, 0, sizeof any_call);
    pthread_mutex_unlock(&records_lock);
}
