/* A stage on the copy engines. */
#include "route/route.h"

#define BATCH_PIECES 128
_Static_assert(BATCH_PIECES <= KVF_MAX_BATCH_PIECES, "a vendor refuses more");
/* The driver starts a batch only when it has read all of it, so a long copy begins with short ones.
 */
#define MIN_RAMPED_BYTES (16 * KVF_MIB)
#define RAMP_FACTOR 8

typedef struct batch {
    kvf_submit_state *submit;
    void *stream;
    int ring_side;
    kvf_range regions[KVF_SIDES]; /* the latest allocation or registration of each side */
    kvf_pieces pieces;
    uint64_t dst[BATCH_PIECES], src[BATCH_PIECES];
    size_t bytes[BATCH_PIECES];
} batch;

static kvf_status flush(batch *self)
{
    kvf_accel *accel = self->submit->device->accel;
    kvf_context *context = self->submit->job->context;
    kvf_pieces pieces = self->pieces;
    self->pieces.count = 0;
    kvf_count(context, KVF_COUNT_DMA_PIECES, pieces.count);
    /* A copy of few pieces stays on the null stream, and registrations may cut it into more. */
    if (pieces.count > KVF_MAX_UNBATCHED && !kvf_batch_refuses_stream(accel, self->stream)) {
        kvf_status status = accel->no_batch != NULL
                                ? kvf_fail(KVF_ERROR_UNAVAILABLE, "%s", accel->no_batch)
                                : accel->ops->copy_batch(accel, &pieces, self->stream);
        if (status != KVF_ERROR_UNAVAILABLE) {
            return status;
        }
        kvf_fall_back(context, KVF_COUNT_NO_BATCH, kvf_last_error());
    }
    for (size_t i = 0; i < pieces.count; i++) {
        KVF_TRY(accel->ops->copy(accel, &pieces, i, self->stream));
    }
    return KVF_OK;
}

/* A copy that leaves its registration or allocation is refused by the driver. */
static uint64_t bytes_to_boundary(batch *self, int side, uint64_t address)
{
    kvf_range *region = &self->regions[side];
    if (side != self->ring_side && (address < region->start || address >= region->end)) {
        *region = kvf_probe_locate(self->submit->probe, address).range;
    }
    return address >= region->start && address < region->end ? region->end - address : UINT64_MAX;
}

/* The copy engine towards the host stays with a stream until that has other work. Without a pause,
 * an engine's sampled tokens would wait for the whole offload. Host work has pauses of its own. */
static kvf_status pause_offload(batch *self)
{
    kvf_submit_state *submit = self->submit;
    kvf_accel *accel = submit->device->accel;
    bool may_cut = self->ring_side == KVF_NO_RING || self->pieces.count == 0;
    if (submit->burst_bytes < accel->tuning->offload_burst_bytes || !may_cut ||
        self->pieces.dst_place != KVF_HOST || submit->job->work != NULL) {
        return KVF_OK;
    }
    submit->burst_bytes = 0;
    KVF_TRY(flush(self));
    return accel->ops->write_value(accel, kvf_submit_flag(submit, &submit->job->record->reached), 1,
                                   self->stream);
}

static kvf_status add_piece(void *state, const kvf_piece *piece)
{
    batch *self = state;
    KVF_TRY(pause_offload(self));
    self->submit->burst_bytes += piece->bytes;
    for (uint64_t done = 0, bytes; done < piece->bytes; done += bytes) {
        size_t index = self->pieces.count++;
        self->dst[index] = piece->at[KVF_DST] + done;
        self->src[index] = piece->at[KVF_SRC] + done;
        bytes = kvf_min(bytes_to_boundary(self, KVF_DST, self->dst[index]),
                        bytes_to_boundary(self, KVF_SRC, self->src[index]));
        self->bytes[index] = bytes = kvf_min(bytes, piece->bytes - done);
        if (self->pieces.count == self->submit->batch_pieces) {
            self->submit->batch_pieces = kvf_min(self->pieces.count * RAMP_FACTOR, BATCH_PIECES);
            KVF_TRY(flush(self));
        }
    }
    return KVF_OK;
}

kvf_status kvf_dma_enqueue(kvf_submit_state *submit, const kvf_stage *stage, void *stream)
{
    if (submit->batch_pieces == 0) {
        submit->batch_pieces = stage->request->bytes >= MIN_RAMPED_BYTES ? 1 : BATCH_PIECES;
    }
    batch self;
    self.submit = submit;
    self.stream = stream;
    self.ring_side = stage->ring_side;
    self.regions[KVF_DST] = self.regions[KVF_SRC] = (kvf_range){0, 0};
    self.pieces = (kvf_pieces){self.dst,
                               self.src,
                               self.bytes,
                               0,
                               kvf_submit_place(submit, stage, KVF_DST),
                               kvf_submit_place(submit, stage, KVF_SRC)};
    KVF_TRY(kvf_walk(stage, add_piece, &self));
    return flush(&self);
}
