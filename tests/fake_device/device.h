/* A simulated accelerator, with no vendor's names in it: memory, streams and the copy kernel. */
#ifndef KVF_FAKE_DEVICE_DEVICE_H
#define KVF_FAKE_DEVICE_DEVICE_H

#include "fake_device/control.h"

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

#define FAKE_MAX_DEVICES 8
#define FAKE_MAX_STREAMS 512

/* ---- control.c: these need no lock ---- */

typedef enum fake_value {
#define FAKE_CONSTANT(name, initial) FAKE_##name,
    FAKE_SETTINGS(FAKE_CONSTANT) FAKE_TALLIES(FAKE_CONSTANT) FAKE_RESOURCES(FAKE_CONSTANT)
#undef FAKE_CONSTANT
        FAKE_VALUE_COUNT
} fake_value;

int64_t fake_get(fake_value value);
void fake_add(fake_value value, int64_t change);
void fake_raise(fake_value value, int64_t at_least);
void fake_note_device(int device);
bool fake_is_lost(int device);
uint64_t fake_random(void);
void fake_sleep_us(int64_t microseconds);
void fake_linger(void);            /* for LATENCY_US */
void *fake_allocate(size_t bytes); /* zeroed; aborts when memory runs out */

/* ---- memory.c: these take a lock of their own ---- */

typedef enum fake_kind { FAKE_DEVICE_MEMORY, FAKE_PINNED, FAKE_ALIAS } fake_kind;

typedef struct fake_region {
    uint64_t start, bytes;
    uint64_t device_address; /* of `start`, for device code */
    char *backing;
    fake_kind kind;
    int device;
    bool allocated; /* pinned memory that the driver made */
} fake_region;

typedef enum fake_pin_result {
    FAKE_PIN_DONE,
    FAKE_PIN_OVERLAPS,
    FAKE_PIN_UNMAPPED
} fake_pin_result;

uint64_t fake_memory_allocate(int device, uint64_t bytes); /* 0: full */
void *fake_memory_allocate_pinned(int device, uint64_t bytes);
fake_pin_result fake_memory_pin(int device, void *address, uint64_t bytes);
void fake_memory_release(const fake_region *region);
uint64_t fake_memory_used(int device);
/* Finds the first region that has a byte of the range. */
bool fake_memory_find(uint64_t address, uint64_t bytes, fake_region *region);
bool fake_region_holds(const fake_region *region, uint64_t address, uint64_t bytes);
/* The region that device code would use for the whole range. */
bool fake_memory_reach(int device, uint64_t address, uint64_t bytes, fake_region *region);
/* What a copy engine makes of the range: NULL if it is not wholly in one region or in none. */
char *fake_memory_resolve(uint64_t address, uint64_t bytes, bool *on_host, bool *pageable);

/* ---- stream.c: the caller holds fake_lock, which a wait lets go of meanwhile ---- */

extern pthread_mutex_t fake_lock;

typedef struct fake_operation fake_operation;

typedef struct fake_stream {
    int device;
    bool open;
    uint64_t submitted, completed; /* never reset, so marks outlive a reused stream */
    fake_operation *head, *tail;
    pthread_cond_t work, progress;
} fake_stream;

/* A point in a stream. A zeroed mark has been reached. */
typedef struct fake_mark {
    fake_stream *stream;
    uint64_t count;
} fake_mark;

typedef struct fake_copy {
    char *dst;
    const char *src;
    size_t bytes;
} fake_copy;

/* Runs on the stream's thread with no lock held, unless the device is lost. */
typedef void (*fake_work)(int device, void *payload);

extern fake_stream fake_streams[FAKE_MAX_STREAMS];

fake_stream *fake_stream_open(int device); /* reuses addresses, as drivers do; NULL: too many */
void fake_stream_close(fake_stream *stream);
bool fake_on_stream_thread(void);
fake_mark fake_stream_mark(fake_stream *stream);
bool fake_mark_reached(fake_mark mark);
void fake_mark_wait(fake_mark mark);
void fake_device_drain(int device);

/* These enqueue, and wait while the queue is full. The payload is copied. */
void fake_stream_run(fake_stream *stream, fake_work work, const void *payload, size_t bytes);
void fake_stream_follow(fake_stream *stream, fake_mark mark);
void fake_stream_copy(fake_stream *stream, const fake_copy *copies, size_t count); /* any order */
void fake_stream_fill(fake_stream *stream, void *dst, int byte, size_t bytes);
void fake_stream_write(fake_stream *stream, uint32_t *word, uint32_t value);
void fake_stream_await(fake_stream *stream, uint32_t *word, uint32_t value, bool exactly);

/* ---- kernel.c ---- */

/* Enqueues the copy kernel, whose parameter has room for `max_planes` pairs of bases. Returns what
 * is wrong with the launch, or NULL. */
const char *fake_kernel_launch(fake_stream *stream, const void *parameter, uint32_t max_planes,
                               uint32_t blocks, uint32_t threads);

#endif
