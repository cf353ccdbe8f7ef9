#include "support/gate.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <time.h>

enum { LONGEST_HOLD_MS = 15000, LONGEST_HOLD_ON_A_GPU_MS = 3000 };

struct gate {
    _Atomic uint32_t *word;
    struct timespec deadline;
    sem_t opening;
    pthread_t keeper;
    bool kept, timed_out;
};

static void *hold(void *argument)
{
    gate *closed = argument;
    int result = 0;
    do {
        result = sem_timedwait(&closed->opening, &closed->deadline);
    } while (result != 0 && errno == EINTR);
    closed->timed_out = result != 0;
    atomic_store_explicit(closed->word, 1, memory_order_release);
    return NULL;
}

static void let_go(void *argument)
{
    gate *closed = argument;
    if (closed->kept) {
        closed->kept = false;
        sem_post(&closed->opening);
        pthread_join(closed->keeper, NULL);
        sem_destroy(&closed->opening);
    }
}

static _Atomic uint32_t *new_word(uint64_t *device_address)
{
    static size_t used;
    require(used < RIG_WORDS, "too many gates");
    assert_cuda(extra.cuMemHostGetDevicePointer(device_address, &rig.words[used], 0));
    return (_Atomic uint32_t *)&rig.words[used++];
}

static gate *close_for(void *stream, int64_t milliseconds)
{
    gate *closed = scratch(sizeof *closed);
    uint64_t device_address = 0;
    closed->word = new_word(&device_address);
    clock_gettime(CLOCK_REALTIME, &closed->deadline);
    int64_t nanoseconds = closed->deadline.tv_nsec + milliseconds * MILLISECOND;
    closed->deadline.tv_sec += nanoseconds / (1000 * MILLISECOND);
    closed->deadline.tv_nsec = nanoseconds % (1000 * MILLISECOND);
    sem_init(&closed->opening, 0, 0);
    closed->keeper = spawn(hold, closed);
    closed->kept = true;
    defer_early(let_go, closed);
    assert_cuda(cuda.cuStreamWaitValue32(stream, device_address, 1, KVF_CU_WAIT_GEQ));
    return closed;
}

gate *gate_close(void *stream)
{
    return close_for(stream, rig.is_fake ? LONGEST_HOLD_MS : LONGEST_HOLD_ON_A_GPU_MS);
}

void gate_open(gate *closed)
{
    let_go(closed);
    require(!closed->timed_out, "a call waited for a stream that was held");
}

void stall_stream(void *stream, int64_t milliseconds)
{
    close_for(stream, milliseconds);
}
