/* Many operations in flight from one thread. Rings are kept, since making one costs a small copy.
 */
#include <errno.h>
#include <liburing.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "host/thread.h"
#include "io/io.h"

typedef struct flight {
    struct iovec vectors[KVF_IO_VECTORS];
    uint64_t bytes;
    void *tag; /* NULL: free */
} flight;

struct kvf_uring {
    struct io_uring queue;
    kvf_uring *next;
    bool broken;
    uint32_t in_flight;
    flight *free_flights[KVF_URING_DEPTH]; /* those from `in_flight` on */
    flight flights[KVF_URING_DEPTH];
};

static int create(kvf_uring **made)
{
    kvf_uring *ring = calloc(1, sizeof *ring);
    int error = ring == NULL ? ENOMEM : -io_uring_queue_init(KVF_URING_DEPTH, &ring->queue, 0);
    if (error != 0) {
        free(ring);
        return error;
    }
    for (size_t i = 0; i < KVF_URING_DEPTH; i++) {
        ring->free_flights[i] = &ring->flights[i];
    }
    *made = ring;
    return 0;
}

static void destroy(kvf_uring *ring)
{
    io_uring_queue_exit(&ring->queue);
    free(ring);
}

/* On a thread of its own: closing a ring interrupts the system calls of the thread that made it. */
static void *probe(void *state)
{
    kvf_io_state *io = state;
    int error = create(&io->idle_urings);
    if (error != 0) {
        snprintf(io->no_uring, sizeof io->no_uring, "the kernel refuses io_uring: %s",
                 kvf_os_error_text(error));
    }
    return NULL;
}

const char *kvf_io_why_no_uring(kvf_io_state *io)
{
    pthread_mutex_lock(&io->lock);
    if (!io->uring_probed) {
        pthread_t prober;
        if (kvf_thread_start(&prober, "kvf-probe", probe, io) == KVF_OK) {
            pthread_join(prober, NULL);
        } else {
            probe(io);
        }
        io->uring_probed = true;
    }
    pthread_mutex_unlock(&io->lock);
    return io->no_uring[0] != '\0' ? io->no_uring : NULL;
}

kvf_uring *kvf_uring_take(kvf_io_state *io)
{
    pthread_mutex_lock(&io->lock);
    kvf_uring *ring = io->idle_urings;
    if (ring != NULL) {
        io->idle_urings = ring->next;
    }
    pthread_mutex_unlock(&io->lock);
    return ring != NULL || create(&ring) == 0 ? ring : NULL;
}

bool kvf_uring_give_back(kvf_io_state *io, kvf_uring *ring)
{
    if (ring->broken) {
        destroy(ring);
        return false;
    }
    pthread_mutex_lock(&io->lock);
    ring->next = io->idle_urings;
    io->idle_urings = ring;
    pthread_mutex_unlock(&io->lock);
    return true;
}

void kvf_urings_close(kvf_io_state *io)
{
    while (io->idle_urings != NULL) {
        destroy(kvf_uring_take(io));
    }
}

uint32_t kvf_uring_in_flight(const kvf_uring *ring)
{
    return ring->in_flight;
}

bool kvf_uring_push(kvf_uring *ring, const kvf_io_op *op, void *tag)
{
    struct io_uring_sqe *entry = ring->broken ? NULL : io_uring_get_sqe(&ring->queue);
    if (entry == NULL) {
        return false;
    }
    flight *slot = ring->free_flights[ring->in_flight++];
    memcpy(slot->vectors, op->vectors, (size_t)op->vector_count * sizeof op->vectors[0]);
    slot->bytes = op->bytes;
    slot->tag = tag;
    (op->writes ? io_uring_prep_writev : io_uring_prep_readv)(
        entry, op->file->fd, slot->vectors, (unsigned)op->vector_count, op->offset);
    io_uring_sqe_set_data(entry, slot);
    return true;
}

static void land(kvf_uring *ring, flight *slot, bool whole, void (*ended)(void *tag, bool whole))
{
    ended(slot->tag, whole);
    slot->tag = NULL;
    ring->free_flights[--ring->in_flight] = slot;
}

static void collect(kvf_uring *ring, void (*ended)(void *tag, bool whole))
{
    struct io_uring_cqe *result = NULL;
    while (io_uring_peek_cqe(&ring->queue, &result) == 0) {
        flight *slot = io_uring_cqe_get_data(result);
        land(ring, slot, result->res >= 0 && (uint64_t)result->res == slot->bytes, ended);
        io_uring_cqe_seen(&ring->queue, result);
    }
}

/* What the kernel took may still write, so it is waited for. The rest never started. */
static void give_up(kvf_uring *ring, void (*ended)(void *tag, bool whole))
{
    ring->broken = true;
    for (int64_t since = kvf_now(); ring->in_flight > io_uring_sq_ready(&ring->queue);) {
        kvf_pause(since, 0);
        collect(ring, ended);
    }
    for (size_t i = 0; i < KVF_URING_DEPTH; i++) {
        if (ring->flights[i].tag != NULL) {
            land(ring, &ring->flights[i], false, ended);
        }
    }
}

void kvf_uring_reap(kvf_uring *ring, void (*ended)(void *tag, bool whole))
{
    int result = io_uring_submit_and_wait(&ring->queue, 1);
    collect(ring, ended);
    if (result < 0 && result != -EINTR) {
        give_up(ring, ended);
    }
}
