/* Pinning host memory. The device must be entered. */
#ifndef KVF_CONTEXT_PIN_H
#define KVF_CONTEXT_PIN_H

#include "context/context.h"
#include "host/memory.h"

/* Our own memory, in one registration. */
typedef struct kvf_pinned {
    kvf_range range;
    uint64_t alias;
    bool registered;
} kvf_pinned;

kvf_status kvf_pinned_create(kvf_device *device, uint64_t bytes, kvf_pinned *pinned);
/* What the driver allocated is freed by this already. */
void kvf_pinned_unpin(kvf_device *device, kvf_pinned *pinned);
void kvf_pinned_destroy(kvf_device *device, kvf_pinned *pinned);

/* Maps memory for the device to use, and says which node it prefers, or -1. */
kvf_status kvf_map_near(kvf_device *device, uint64_t bytes, kvf_range *range, int *node);

/* The registrations that one pool made, and so may undo. */
typedef struct kvf_pins {
    kvf_range *ranges;
    size_t count;
} kvf_pins;

/* Pins, in bounded chunks, whatever of the range is not pinned yet. `progress` may be NULL. It gets
 * the context, and the bytes that are not resident yet. */
kvf_status kvf_pins_add(kvf_device *device, kvf_pins *pins, kvf_range range,
                        kvf_progress_fn progress);
/* Moves the registrations that lie within the range, as far as memory allows. */
void kvf_pins_hand_over(kvf_pins *to, kvf_pins *from, kvf_range within);
void kvf_pins_undo(kvf_device *device, kvf_pins *pins);

#endif
