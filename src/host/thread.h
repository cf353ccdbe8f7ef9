/* Threads and clocks. */
#ifndef KVF_HOST_THREAD_H
#define KVF_HOST_THREAD_H

#include <pthread.h>

#include "core/util.h"
#include "kvferry.h"

#define KVF_MICROSECOND ((int64_t)1000)
#define KVF_MILLISECOND ((int64_t)1000000)

/* The thread blocks every signal: handlers stay on the caller's threads, and a write past the file
 * size limit fails with EFBIG instead of ending the process. */
kvf_status kvf_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *state);

/* Those that the thread may run on, or fewer under a CPU quota. */
uint32_t kvf_usable_cores(void);

int64_t kvf_now(void);

/* A negative timeout never ends. */
int64_t kvf_deadline(int64_t timeout_ns);

void kvf_condition_init(pthread_cond_t *condition);
void kvf_condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t deadline);

/* One pause of a loop that has polled in vain since `since`. It yields for the first `eager_ns`,
 * because the shortest sleep is a hundredth of a large copy, and sleeps from then on. */
void kvf_pause(int64_t since, int64_t eager_ns);

#endif
