/* A pool of threads that grows on demand. They make no driver call, so they may release streams. */
#ifndef KVF_HOST_WORKERS_H
#define KVF_HOST_WORKERS_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "host/thread.h"

#define KVF_MAX_WORKERS 256

/* Something that several workers may run at once. It must outlive its last run. */
typedef struct kvf_errand {
    void (*run)(struct kvf_errand *errand);
    uint32_t wanted;
    TAILQ_ENTRY(kvf_errand) link;
} kvf_errand;

typedef struct kvf_workers {
    const char *name;
    uint32_t limit;
    pthread_mutex_t lock;
    pthread_cond_t posted;
    TAILQ_HEAD(, kvf_errand) queue;
    _Atomic uint32_t wanted, busy;
    uint32_t started;
    bool stopping;
    pthread_t threads[KVF_MAX_WORKERS];
} kvf_workers;

void kvf_workers_init(kvf_workers *workers, const char *name, uint32_t limit);
void kvf_workers_stop(kvf_workers *workers);

/* Makes sure of one thread, after which posting cannot fail. */
kvf_status kvf_workers_prepare(kvf_workers *workers);

/* Has the errand run `times` more times. Errands take turns. */
void kvf_workers_post(kvf_workers *workers, kvf_errand *errand, uint32_t times);

/* Whether an errand waits for a thread, so that a long one should post itself again and return. */
bool kvf_workers_contended(kvf_workers *workers);

#endif
