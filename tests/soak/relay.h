/* A relay hands known items through a random chain of pools, and checks what comes out. Any thread
 * may run one. cmocka cannot fail a test from there, so a broken rule aborts. */
#ifndef KVF_SOAK_RELAY_H
#define KVF_SOAK_RELAY_H

#include "kvferry_store.h"
#include "support/buffer.h"

enum { BLOCK_PLANES = 2, BLOCK_PLANE_BYTES = 6000, BLOCK_NUMBERS = 200 };

/* What the relays of all threads share. */
typedef struct soak_site {
    kvf_context_desc settings;
    kvf_context *context;
    kvf_store *store;
    _Atomic kvf_pool shelf; /* item n is block n; closed and replaced at any time */
    void *stream;
    bool faulty; /* else any error is a failure of the test */
} soak_site;

#define SOAK_EVENTS(X)                                                                             \
    X(exact_items)                                                                                 \
    X(lost_items)                                                                                  \
    X(refusals)                                                                                    \
    X(dropped_tickets)                                                                             \
    X(early_closes)                                                                                \
    X(own_contexts)                                                                                \
    X(closed_shelves)                                                                              \
    X(store_hits)                                                                                  \
    X(packed_pools)                                                                                \
    X(span_copies)                                                                                 \
    X(device_id_copies)

typedef struct soak_tally {
#define SOAK_MEMBER(name) _Atomic uint64_t name;
    SOAK_EVENTS(SOAK_MEMBER)
#undef SOAK_MEMBER
    _Atomic uint64_t routes[KVF_ROUTE_FILE + 1];
} soak_tally;

extern soak_tally tally;

typedef struct relay relay;

/* On the main thread. It has buffers and a stream of its own, and can run again and again. */
relay *relay_new(uint64_t index);
/* Submits the whole chain, and leaves it in flight. */
void relay_start(relay *run, soak_site *site, uint64_t seed);
/* Waits, checks and cleans up. The site's context may have been destroyed, and set to NULL. */
void relay_finish(relay *run);

/* The bytes of one plane of the item with that number. */
void write_item(uint8_t *into, uint64_t number, uint32_t plane, uint64_t bytes);

#endif
