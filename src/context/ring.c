#include "context/ring.h"

#include "context/device.h"

/* Seven eighths of the staging memory are rings; the rest is for id lists. A device ring is deep,
 * since a kernel may wait a millisecond for its turn beside a model. Host rings are many, since
 * a stream can stand still on one for as long as a drive likes. */
#define DEVICE_RINGS 2
#define DEVICE_SLOTS 4
#define HOST_RINGS 7
#define HOST_SLOTS 8
#define SLOT_ALIGNMENT (4 * KVF_KIB)

void kvf_rings_init(kvf_staging_rings *rings, kvf_place place, uint64_t staging_bytes)
{
    pthread_mutex_init(&rings->lock, NULL);
    rings->place = place;
    rings->count = place == KVF_DEVICE ? DEVICE_RINGS : HOST_RINGS;
    rings->slots = place == KVF_DEVICE ? DEVICE_SLOTS : HOST_SLOTS;
    rings->slot_bytes =
        kvf_round_down(staging_bytes / 8 * 7 / rings->count / rings->slots, SLOT_ALIGNMENT);
    for (uint32_t i = 0; i < rings->count; i++) {
        pthread_mutex_init(&rings->rings[i].enqueuing, NULL);
    }
}

static kvf_status need_event(kvf_accel *accel, void **event)
{
    return *event != NULL ? KVF_OK : accel->ops->event_create(accel, event);
}

static void drop_event(kvf_accel *accel, void *event)
{
    if (event != NULL) {
        accel->ops->event_destroy(accel, event);
    }
}

kvf_status kvf_ring_allocate(kvf_device *device, const kvf_staging_rings *rings,
                             kvf_staging_ring *staging)
{
    kvf_accel *accel = device->accel;
    uint64_t bytes = rings->slots * rings->slot_bytes;
    KVF_TRY(need_event(accel, &staging->idle));
    if (rings->place == KVF_HOST) {
        KVF_TRY(kvf_pinned_create(device, bytes, &staging->pinned));
        staging->ring = staging->pinned.range.start;
        kvf_count(device->context, KVF_COUNT_HOST_STAGING, bytes);
        return KVF_OK;
    }
    for (uint32_t slot = 0; slot < rings->slots; slot++) {
        KVF_TRY(need_event(accel, &staging->filled[slot]));
        KVF_TRY(need_event(accel, &staging->emptied[slot]));
    }
    for (void **stream = staging->streams; stream < staging->streams + KVF_RING_STREAMS; stream++) {
        if (*stream == NULL) {
            KVF_TRY(accel->ops->stream_create(accel, stream));
        }
    }
    KVF_TRY(need_event(accel, &staging->begun));
    KVF_TRY(accel->ops->allocate(accel, bytes, &staging->ring));
    kvf_count(device->context, KVF_COUNT_DEVICE_STAGING, bytes);
    return KVF_OK;
}

void kvf_rings_close(kvf_device *device, kvf_staging_rings *rings)
{
    kvf_accel *accel = device->accel;
    for (uint32_t i = 0; i < rings->count; i++) {
        kvf_staging_ring *staging = &rings->rings[i];
        drop_event(accel, staging->idle);
        for (uint32_t slot = 0; slot < rings->slots; slot++) {
            drop_event(accel, staging->filled[slot]);
            drop_event(accel, staging->emptied[slot]);
        }
        for (uint32_t turn = 0; turn < KVF_RING_STREAMS; turn++) {
            if (staging->streams[turn] != NULL) {
                accel->ops->stream_destroy(accel, staging->streams[turn]);
            }
        }
        drop_event(accel, staging->begun);
        if (staging->known_to_cufile) {
            device->context->io.cufile.cuFileBufDeregister(kvf_pointer(staging->ring));
        }
        if (rings->place == KVF_DEVICE && staging->ready) {
            accel->ops->release(accel, staging->ring);
        }
        kvf_pinned_destroy(device, &staging->pinned);
        pthread_mutex_destroy(&staging->enqueuing);
    }
    pthread_mutex_destroy(&rings->lock);
}
