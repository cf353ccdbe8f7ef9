#include "context/lane.h"

#include "context/device.h"

/* Seven eighths of the staging memory are rings; the rest is for id lists. A device ring is deep,
 * since a kernel may wait a millisecond for its turn beside a model. Host rings are many, since
 * a stream can stand still on one for as long as a drive likes. */
#define DEVICE_LANES 2
#define DEVICE_SLOTS 4
#define HOST_LANES 7
#define HOST_SLOTS 8
#define SLOT_ALIGNMENT (4 * KVF_KIB)

void kvf_lanes_init(kvf_lanes *lanes, kvf_place place, uint64_t staging_bytes)
{
    pthread_mutex_init(&lanes->lock, NULL);
    lanes->place = place;
    lanes->count = place == KVF_DEVICE ? DEVICE_LANES : HOST_LANES;
    lanes->slots = place == KVF_DEVICE ? DEVICE_SLOTS : HOST_SLOTS;
    lanes->slot_bytes =
        kvf_round_down(staging_bytes / 8 * 7 / lanes->count / lanes->slots, SLOT_ALIGNMENT);
    for (uint32_t i = 0; i < lanes->count; i++) {
        pthread_mutex_init(&lanes->lanes[i].enqueuing, NULL);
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

kvf_status kvf_lane_equip(kvf_device *device, const kvf_lanes *lanes, kvf_lane *lane)
{
    kvf_accel *accel = device->accel;
    uint64_t bytes = lanes->slots * lanes->slot_bytes;
    KVF_TRY(need_event(accel, &lane->idle));
    if (lanes->place == KVF_HOST) {
        KVF_TRY(kvf_pinned_create(device, bytes, &lane->pinned));
        lane->ring = lane->pinned.range.start;
        kvf_count(device->context, KVF_COUNT_HOST_STAGING, bytes);
        return KVF_OK;
    }
    for (uint32_t slot = 0; slot < lanes->slots; slot++) {
        KVF_TRY(need_event(accel, &lane->filled[slot]));
        KVF_TRY(need_event(accel, &lane->emptied[slot]));
        if (lane->streams[slot] == NULL) {
            KVF_TRY(accel->ops->stream_create(accel, &lane->streams[slot]));
        }
    }
    KVF_TRY(need_event(accel, &lane->begun));
    KVF_TRY(accel->ops->allocate(accel, bytes, &lane->ring));
    kvf_count(device->context, KVF_COUNT_DEVICE_STAGING, bytes);
    return KVF_OK;
}

void kvf_lanes_close(kvf_device *device, kvf_lanes *lanes)
{
    kvf_accel *accel = device->accel;
    for (uint32_t i = 0; i < lanes->count; i++) {
        kvf_lane *lane = &lanes->lanes[i];
        drop_event(accel, lane->idle);
        for (uint32_t slot = 0; slot < lanes->slots; slot++) {
            drop_event(accel, lane->filled[slot]);
            drop_event(accel, lane->emptied[slot]);
            if (lane->streams[slot] != NULL) {
                accel->ops->stream_destroy(accel, lane->streams[slot]);
            }
        }
        drop_event(accel, lane->begun);
        if (lane->known_to_cufile) {
            device->context->io.cufile.cuFileBufDeregister(kvf_pointer(lane->ring));
        }
        if (lanes->place == KVF_DEVICE && lane->ready) {
            accel->ops->release(accel, lane->ring);
        }
        kvf_pinned_destroy(device, &lane->pinned);
        pthread_mutex_destroy(&lane->enqueuing);
    }
    pthread_mutex_destroy(&lanes->lock);
}
