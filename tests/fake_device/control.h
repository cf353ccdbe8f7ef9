/* The controls that a fake driver exports to tests. They take names, so that ctypes can call them.
 * An unknown name aborts. */
#ifndef KVF_FAKE_DEVICE_CONTROL_H
#define KVF_FAKE_DEVICE_CONTROL_H

#include <stdint.h>

/* X(name, default). The environment variable KVF_FAKE_<name> changes the default. */
#define FAKE_SETTINGS(X)                                                                           \
    X(VERSION, 13000)                                                                              \
    X(ARCHITECTURE, 90)                                                                            \
    X(DEVICES, 2)                                                                                  \
    X(MEMORY_BYTES, 16LL << 30) /* of each device */                                               \
    X(ALIASES, 0)               /* 1: each new registration gets a device address of its own */    \
    X(JITTER_US, 0)             /* the longest random pause before an operation */                 \
    X(LATENCY_US, 0)            /* the pause before each copy and kernel */                        \
    X(PINNING_US, 0)            /* the pause before each registration of host memory */            \
    X(QUEUE_DEPTH, 1021)        /* operations in a stream before a submitter blocks */             \
    X(BATCH_LIMIT, 8192)                                                                           \
    X(CUFILE_REFUSAL, 0) /* what cuFileHandleRegister answers */                                   \
    X(ABORT, 0)          /* 1: abort at the first violation */

/* Zeroed by a reset. */
#define FAKE_TALLIES(X)                                                                            \
    X(VIOLATIONS, 0)       /* misuses, each also printed */                                        \
    X(INJECTED, 0)         /* faults delivered */                                                  \
    X(SYNCHRONISATIONS, 0) /* calls that wait for a stream or a device */                          \
    X(PAGEABLE_COPIES, 0)                                                                          \
    X(CAPTURED_OPERATIONS, 0)                                                                      \
    X(LARGEST_GRID, 0)                                                                             \
    X(LARGEST_ENTRY_POINT, 0) /* in planes */                                                      \
    X(LARGEST_BATCH, 0)                                                                            \
    X(LARGEST_REGISTRATION, 0)                                                                     \
    X(COLD_PAGES, 0)      /* pages that were not resident when they were registered */             \
    X(DEVICES_TOUCHED, 0) /* a bit for each device whose context was retained */

/* What is alive now. RESOURCES is their sum. */
#define FAKE_RESOURCES(X)                                                                          \
    X(ALLOCATIONS, 0)                                                                              \
    X(REGISTRATIONS, 0)                                                                            \
    X(STREAMS, 0)                                                                                  \
    X(EVENTS, 0)                                                                                   \
    X(MODULES, 0)                                                                                  \
    X(GRAPHS, 0)                                                                                   \
    X(RETAINS, 0)                                                                                  \
    X(CUFILE_HANDLES, 0)                                                                           \
    X(CUFILE_BUFFERS, 0)

#define FAKE_EXPORT __attribute__((visibility("default")))

/* Names are not case sensitive. */
FAKE_EXPORT int64_t kvf_fake_get(const char *name);
FAKE_EXPORT void kvf_fake_set(const char *name, int64_t value);

/* How often `call` was made since the last reset; NULL counts every call that can be failed. */
FAKE_EXPORT int64_t kvf_fake_calls(const char *call);

/* From the nth next use of `call` (1: the next; NULL: any call), `count` uses return `error` and do
 * nothing. Calls that release something, or restore the thread's state, never fail this way. */
FAKE_EXPORT void kvf_fake_fail(const char *call, int64_t nth, int64_t count, int error);

/* Drops the device's queued work, and makes its calls fail until a reset. */
FAKE_EXPORT void kvf_fake_lose_device(int device);

/* Restores the settings and lost devices, and forgets faults and tallies. */
FAKE_EXPORT void kvf_fake_reset(void);

/* For fakes of libraries that sit on the driver. */
FAKE_EXPORT void kvf_fake_add(const char *name, int64_t change);
FAKE_EXPORT int kvf_fake_count_call(const char *call); /* returns the error to inject, or 0 */
FAKE_EXPORT void kvf_fake_violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* The bytes behind an address that code on `device` may use (-1: any device), or NULL. */
FAKE_EXPORT void *kvf_fake_reach(int device, uint64_t address, uint64_t bytes);

#endif
