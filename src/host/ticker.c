#include "host/ticker.h"

#include "core/error.h"

static void *keep_ticking(void *state)
{
    kvf_ticker *ticker = state;
    pthread_mutex_lock(&ticker->lock);
    while (!ticker->stopping) {
        kvf_condition_wait(&ticker->wake, &ticker->lock, kvf_deadline(ticker->interval_ns));
        pthread_mutex_unlock(&ticker->lock);
        ticker->tick(ticker->state);
        pthread_mutex_lock(&ticker->lock);
    }
    pthread_mutex_unlock(&ticker->lock);
    return NULL;
}

void kvf_ticker_init(kvf_ticker *ticker, const char *name, int64_t interval_ns,
                     void (*tick)(void *state), void *state)
{
    *ticker = (kvf_ticker){.name = name, .interval_ns = interval_ns, .tick = tick, .state = state};
    pthread_mutex_init(&ticker->lock, NULL);
    kvf_condition_init(&ticker->wake);
}

kvf_status kvf_ticker_start(kvf_ticker *ticker)
{
    if (!ticker->started) {
        KVF_TRY(kvf_thread_start(&ticker->thread, ticker->name, keep_ticking, ticker));
        ticker->started = true;
    }
    return KVF_OK;
}

void kvf_ticker_stop(kvf_ticker *ticker)
{
    pthread_mutex_lock(&ticker->lock);
    ticker->stopping = true;
    pthread_cond_signal(&ticker->wake);
    pthread_mutex_unlock(&ticker->lock);
    if (ticker->started) {
        pthread_join(ticker->thread, NULL);
    }
    pthread_cond_destroy(&ticker->wake);
    pthread_mutex_destroy(&ticker->lock);
}
