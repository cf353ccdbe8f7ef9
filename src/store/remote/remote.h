/* The remote tier: batches of commands on the caller's memory, pipelined to each server that owns
 * some of the keys. Any thread may run one, and each gets connections of its own. */
#ifndef KVF_STORE_REMOTE_REMOTE_H
#define KVF_STORE_REMOTE_REMOTE_H

#include "store/format.h"

#define KVF_MAX_BATCH 256

typedef struct kvf_remote kvf_remote;

typedef enum kvf_verb { KVF_GET, KVF_SET, KVF_EXISTS, KVF_DEL } kvf_verb;

typedef enum kvf_outcome {
    KVF_UNANSWERED, /* the server failed, or refused */
    KVF_DONE,
    KVF_ABSENT,
    KVF_DAMAGED
} kvf_outcome;

/* One block of a batch, for the disk or for a server. */
typedef struct kvf_parcel {
    const kvf_key *key;
    void *block;
    uint64_t checksum; /* given to a write; a read that is DONE has checked it */
    kvf_outcome outcome;
} kvf_parcel;

/* `schema` must outlive it. Call kvf_remote_close even if it fails. */
kvf_status kvf_remote_open(const kvf_store_desc *desc, const kvf_schema *schema,
                           kvf_remote **remote);
void kvf_remote_close(kvf_remote *remote);

/* How many servers own keys, as last heard. It takes no lock. */
uint32_t kvf_remote_servers(const kvf_remote *remote);

/* Sets every outcome, and fails if any is UNANSWERED. */
kvf_status kvf_remote_run(kvf_remote *remote, kvf_verb verb, kvf_parcel *parcels, uint32_t count);

#endif
