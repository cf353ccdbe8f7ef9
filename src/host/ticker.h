/* A thread that calls one function at intervals. */
#ifndef KVF_HOST_TICKER_H
#define KVF_HOST_TICKER_H

#include "host/thread.h"

typedef struct kvf_ticker {
    const char *name;
    int64_t interval_ns;
    void (*tick)(void *state);
    void *state;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t thread;
    bool started, stopping;
} kvf_ticker;

void kvf_ticker_init(kvf_ticker *ticker, const char *name, int64_t interval_ns,
                     void (*tick)(void *state), void *state);

/* Does nothing if it runs already. One thread at a time may call. */
kvf_status kvf_ticker_start(kvf_ticker *ticker);
void kvf_ticker_stop(kvf_ticker *ticker);

#endif
