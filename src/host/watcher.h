/* The thread that polls for streams to reach a point. It makes no driver call. */
#ifndef KVF_HOST_WATCHER_H
#define KVF_HOST_WATCHER_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "host/thread.h"

typedef struct kvf_watch {
    /* Runs with no lock held. Once it returns true, the watcher does not touch the watch again. */
    bool (*poll)(void *state);
    void *state;
    TAILQ_ENTRY(kvf_watch) link;
} kvf_watch;

typedef struct kvf_watcher {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    TAILQ_HEAD(kvf_watches, kvf_watch) added;
    pthread_t thread;
    bool started, stopping;
} kvf_watcher;

void kvf_watcher_init(kvf_watcher *watcher);
void kvf_watcher_stop(kvf_watcher *watcher);

/* Starts the thread, after which adding cannot fail. */
kvf_status kvf_watcher_prepare(kvf_watcher *watcher);
void kvf_watcher_add(kvf_watcher *watcher, kvf_watch *watch);

#endif
