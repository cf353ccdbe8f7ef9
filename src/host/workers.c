#include "host/workers.h"

#include "core/error.h"

static kvf_errand *take_errand(kvf_workers *workers)
{
    kvf_errand *errand = TAILQ_FIRST(&workers->queue);
    if (errand != NULL) {
        workers->wanted--;
        TAILQ_REMOVE(&workers->queue, errand, link);
        if (--errand->wanted > 0) {
            TAILQ_INSERT_TAIL(&workers->queue, errand, link);
        }
    }
    return errand;
}

static void *work(void *state)
{
    kvf_workers *workers = state;
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping) {
        kvf_errand *errand = take_errand(workers);
        if (errand == NULL) {
            pthread_cond_wait(&workers->posted, &workers->lock);
            continue;
        }
        workers->busy++;
        pthread_mutex_unlock(&workers->lock);
        errand->run(errand);
        pthread_mutex_lock(&workers->lock);
        workers->busy--;
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static kvf_status grow_to(kvf_workers *workers, uint32_t threads)
{
    while (workers->started < kvf_min(threads, workers->limit)) {
        KVF_TRY(
            kvf_thread_start(&workers->threads[workers->started], workers->name, work, workers));
        workers->started++;
    }
    return KVF_OK;
}

void kvf_workers_init(kvf_workers *workers, const char *name, uint32_t limit)
{
    workers->name = name;
    workers->limit = (uint32_t)kvf_min(limit, KVF_MAX_WORKERS);
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->posted, NULL);
    TAILQ_INIT(&workers->queue);
}

void kvf_workers_stop(kvf_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->posted);
    pthread_mutex_unlock(&workers->lock);
    for (uint32_t i = 0; i < workers->started; i++) {
        pthread_join(workers->threads[i], NULL);
    }
    pthread_cond_destroy(&workers->posted);
    pthread_mutex_destroy(&workers->lock);
}

kvf_status kvf_workers_prepare(kvf_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    kvf_status status = grow_to(workers, 1);
    pthread_mutex_unlock(&workers->lock);
    return status;
}

void kvf_workers_post(kvf_workers *workers, kvf_errand *errand, uint32_t times)
{
    pthread_mutex_lock(&workers->lock);
    if (errand->wanted == 0) {
        TAILQ_INSERT_TAIL(&workers->queue, errand, link);
    }
    errand->wanted += times;
    workers->wanted += times;
    /* If no more can start, those that run will get to it. */
    (void)grow_to(workers, workers->busy + workers->wanted);
    pthread_mutex_unlock(&workers->lock);
    for (uint32_t i = 0; i < times; i++) {
        pthread_cond_signal(&workers->posted);
    }
}

bool kvf_workers_contended(kvf_workers *workers)
{
    return workers->wanted > 0 && workers->busy >= workers->limit;
}
