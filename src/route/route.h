/* The ways to move a stage: on a stream, or on host threads. */
#ifndef KVF_ROUTE_ROUTE_H
#define KVF_ROUTE_ROUTE_H

#include "job/work.h"

/* What the submitting thread knows while it puts a job on its stream. */
typedef struct kvf_submit_state {
    kvf_job *job;
    kvf_device *device; /* entered; NULL: the job has no stream */
    void *stream;
    kvf_facts facts;

    kvf_ring_layout ring;
    kvf_place ring_place;
    uint32_t chunks_enqueued; /* in a host ring, whole or in part */
    kvf_ticket **ticket;      /* the caller's, or NULL */
    kvf_ticket *own_ticket;   /* for a copy with no ticket that fails as it is submitted */
    uint64_t
        host_alias; /* of the host memory that kernels touch: the ring, or else the slow side */

    /* Where a kernel finds each side's ids, and where workers do. */
    kvf_kernel_side lists[KVF_SIDES];
    uint64_t lengths, tail_offsets, bad_bits;
    uint64_t upload_bytes;
    uint64_t id_lists[KVF_SIDES];

    size_t batch_pieces;  /* in the next batch of DMA; 0: none has been sent */
    uint64_t burst_bytes; /* of DMA since its last pause */
    kvf_probe *probe;
} kvf_submit_state;

static inline kvf_place kvf_submit_place(const kvf_submit_state *submit, const kvf_stage *stage,
                                         int side)
{
    return side == stage->ring_side ? submit->ring_place : stage->request->sides[side].place;
}

static inline kvf_flag kvf_submit_flag(const kvf_submit_state *submit, _Atomic uint32_t *word)
{
    return (kvf_flag){word, (uintptr_t)word + submit->device->records.alias};
}

/* ---- lists.c: ids and lengths, between the host and the stream ---- */

/* Checks that ids said to be on the device are, and finds their device if `*device` is -1. */
kvf_status kvf_lists_check(kvf_submit_state *submit, int *device);

/* Allocates space and fills it, waiting if earlier copies hold it all. */
kvf_status kvf_lists_prepare(kvf_submit_state *submit);
kvf_status kvf_lists_enqueue(const kvf_submit_state *submit, void *stream);

/* ---- dma.c, kernel.c ---- */

/* Batches of more pieces than this need a stream that the batch call accepts. */
#define KVF_MAX_UNBATCHED 2

static inline bool kvf_batch_refuses_stream(const kvf_accel *accel, const void *stream)
{
    return stream == NULL && accel->no_batch == NULL && !accel->null_stream_batches;
}

kvf_status kvf_dma_enqueue(kvf_submit_state *submit, const kvf_stage *stage, void *stream);

/* What the stage's last launch does besides. */
enum { KVF_CHECK_IDS = 1u << 0, KVF_ANNOUNCE_END = 1u << 1 };

kvf_status kvf_kernel_enqueue(const kvf_submit_state *submit, const kvf_stage *stage, void *stream,
                              uint32_t flags);

/* ---- cpu.c, file.c ---- */

kvf_work_executor kvf_cpu_executor(const kvf_job *job);

/* Chooses the I/O back end, and sets the job's. */
kvf_status kvf_file_executor(kvf_job *job, kvf_work_executor *executor);

/* ---- cufile.c ---- */

/* False counts a fallback. */
bool kvf_cufile_accepts(kvf_submit_state *submit);
kvf_status kvf_cufile_prepare(kvf_submit_state *submit);
kvf_status kvf_cufile_enqueue(kvf_submit_state *submit, const kvf_stage *stage, void *stream);

#endif
