#include "host/thread.h"

#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "core/error.h"
#include "host/limit.h"

#define SECOND (1000 * KVF_MILLISECOND)

kvf_status kvf_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *state)
{
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(thread, NULL, run, state);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error != 0) {
        return kvf_fail(KVF_ERROR_NO_MEMORY, "cannot start thread %s: %s", name,
                        kvf_os_error_text(error));
    }
    pthread_setname_np(*thread, name);
    return KVF_OK;
}

uint32_t kvf_usable_cores(void)
{
    cpu_set_t cores;
    long count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores)
                                                                 : sysconf(_SC_NPROCESSORS_ONLN);
    return count > 0 ? (uint32_t)kvf_clamp(kvf_cpu_quota(), 1, (uint64_t)count) : 1;
}

int64_t kvf_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

int64_t kvf_deadline(int64_t timeout_ns)
{
    int64_t deadline = 0;
    bool endless = timeout_ns < 0 || __builtin_add_overflow(kvf_now(), timeout_ns, &deadline);
    return endless ? INT64_MAX : deadline;
}

void kvf_condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void kvf_condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t deadline)
{
    struct timespec until = {deadline / SECOND, deadline % SECOND};
    pthread_cond_timedwait(condition, lock, &until);
}

void kvf_pause(int64_t since, int64_t eager_ns)
{
    int64_t waited = kvf_now() - since;
    if (waited < eager_ns) {
        sched_yield();
        return;
    }
    struct timespec nap = {0, (long)kvf_min(waited / 256, KVF_MILLISECOND / 2)};
    nanosleep(&nap, NULL);
}
