#include "host/watcher.h"

/* Longer than a chunk of a ring takes, so that a running pipeline never waits for a sleeper. */
#define EAGER_NS (2 * KVF_MILLISECOND)

/* Keeps those that are not ready, and returns whether any was. */
static bool poll_all(struct kvf_watches *waiting)
{
    struct kvf_watches round = TAILQ_HEAD_INITIALIZER(round);
    TAILQ_CONCAT(&round, waiting, link);
    bool any = false;
    for (kvf_watch *watch = TAILQ_FIRST(&round), *next; watch != NULL; watch = next) {
        next = TAILQ_NEXT(watch, link);
        if (watch->poll(watch->state)) {
            any = true;
        } else {
            TAILQ_INSERT_TAIL(waiting, watch, link);
        }
    }
    return any;
}

static void *watch_streams(void *state)
{
    kvf_watcher *watcher = state;
    struct kvf_watches waiting = TAILQ_HEAD_INITIALIZER(waiting);
    int64_t since = 0;
    pthread_mutex_lock(&watcher->lock);
    while (!watcher->stopping) {
        bool news = !TAILQ_EMPTY(&watcher->added);
        TAILQ_CONCAT(&waiting, &watcher->added, link);
        if (TAILQ_EMPTY(&waiting)) {
            pthread_cond_wait(&watcher->wake, &watcher->lock);
            continue;
        }
        pthread_mutex_unlock(&watcher->lock);
        if (poll_all(&waiting) || news) {
            since = kvf_now();
        } else {
            kvf_pause(since, EAGER_NS);
        }
        pthread_mutex_lock(&watcher->lock);
    }
    pthread_mutex_unlock(&watcher->lock);
    return NULL;
}

void kvf_watcher_init(kvf_watcher *watcher)
{
    pthread_mutex_init(&watcher->lock, NULL);
    pthread_cond_init(&watcher->wake, NULL);
    TAILQ_INIT(&watcher->added);
}

void kvf_watcher_stop(kvf_watcher *watcher)
{
    pthread_mutex_lock(&watcher->lock);
    watcher->stopping = true;
    pthread_cond_signal(&watcher->wake);
    pthread_mutex_unlock(&watcher->lock);
    if (watcher->started) {
        pthread_join(watcher->thread, NULL);
    }
    pthread_cond_destroy(&watcher->wake);
    pthread_mutex_destroy(&watcher->lock);
}

kvf_status kvf_watcher_prepare(kvf_watcher *watcher)
{
    kvf_status status = KVF_OK;
    pthread_mutex_lock(&watcher->lock);
    if (!watcher->started) {
        status = kvf_thread_start(&watcher->thread, "kvf-watch", watch_streams, watcher);
        watcher->started = status == KVF_OK;
    }
    pthread_mutex_unlock(&watcher->lock);
    return status;
}

void kvf_watcher_add(kvf_watcher *watcher, kvf_watch *watch)
{
    pthread_mutex_lock(&watcher->lock);
    TAILQ_INSERT_TAIL(&watcher->added, watch, link);
    pthread_cond_signal(&watcher->wake);
    pthread_mutex_unlock(&watcher->lock);
}
