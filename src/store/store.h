/* The store's state.
 *
 * Every block that comes or goes passes through a slot of pinned host memory: the host tier, or a
 * few slots that keep nothing. Callers start the copies that can start at once. Workers do the I/O
 * of the lower tiers, and start the copies that had to wait for it. The reaper sees copies end.
 * No stream is ever parked on any of them, and no worker waits for a slot or for a copy.
 *
 * `lock` guards all of it. Unless it says otherwise, a function here is called with the lock held;
 * those that do I/O or call the library release it meanwhile. */
#ifndef KVF_STORE_STORE_H
#define KVF_STORE_STORE_H

#include <sys/queue.h>

#include "core/error.h"
#include "host/thread.h"
#include "store/directory.h"
#include "store/remote/remote.h"
#include "store/table.h"

/* X(constant, name, meaning). Those from HOST_BLOCKS on are gauges. */
#define KVF_STORE_COUNTERS(X)                                                                      \
    X(PUT_BLOCKS, "put_blocks", "Blocks copied into the store.")                                   \
    X(PUT_PRESENT, "put_present", "Keys of puts that needed no copy.")                             \
    X(LOOKUP_KEYS, "lookup_keys", "Keys given to lookups.")                                        \
    X(LOOKUP_HITS, "lookup_hits", "Leading keys that lookups found.")                              \
    X(HOST_HITS, "host_hits", "Blocks that gets found in host memory.")                            \
    X(DISK_HITS, "disk_hits", "Blocks that gets read from the directory.")                         \
    X(REMOTE_HITS, "remote_hits", "Blocks that gets read from a server.")                          \
    X(MISSES, "misses", "Blocks that gets found nowhere.")                                         \
    X(DISK_WRITES, "disk_writes", "Blocks written to the directory.")                              \
    X(REMOTE_WRITES, "remote_writes", "Blocks written to a server.")                               \
    X(HOST_EVICTIONS, "host_evictions", "Blocks that host memory dropped or had no room for.")     \
    X(DISK_EVICTIONS, "disk_evictions", "Blocks that the directory dropped or had no room for.")   \
    X(DAMAGED, "damaged", "Blocks and index records that failed their check.")                     \
    X(DISK_ERRORS, "disk_errors", "Writes and syncs that failed.")                                 \
    X(REMOTE_ERRORS, "remote_errors", "Exchanges in which a server failed or refused.")            \
    X(HOST_BLOCKS, "host_blocks", "Blocks in host memory.")                                        \
    X(HOST_CAPACITY, "host_capacity", "Blocks that host memory can hold.")                         \
    X(DISK_BLOCKS, "disk_blocks", "Blocks in the directory.")                                      \
    X(DISK_CAPACITY, "disk_capacity", "Blocks that the directory can hold.")                       \
    X(QUEUED_BLOCKS, "queued_blocks", "Blocks that wait to be written down.")

typedef enum kvf_tally {
#define KVF_TALLY_CONSTANT(constant, name, meaning) KVF_TALLY_##constant,
    KVF_STORE_COUNTERS(KVF_TALLY_CONSTANT)
#undef KVF_TALLY_CONSTANT
        KVF_TALLIES
} kvf_tally;

typedef struct kvf_trouble {
    kvf_status status;
    int os_error;
    char message[KVF_MESSAGE_BYTES];
} kvf_trouble;

/* A position of a request, and the slot that it holds. */
typedef struct kvf_hold {
    uint32_t position, slot;
} kvf_hold;

typedef struct kvf_holds {
    kvf_hold *holds;
    uint32_t next, count;
} kvf_holds;

/* One copy between host slots and the caller's pool: a range of its request's `moves`. */
typedef struct kvf_move {
    TAILQ_ENTRY(kvf_move) link;
    kvf_store_ticket *request;
    kvf_ticket *copy;
    uint32_t first, count;
} kvf_move;

typedef enum kvf_request_kind { KVF_PUTTING, KVF_GETTING, KVF_FLUSHING } kvf_request_kind;

struct kvf_store_ticket {
    /* The result. It has a lock of its own, as it outlives the store. */
    pthread_mutex_t lock;
    pthread_cond_t ended;
    _Atomic int holders;
    int process;
    bool done;
    uint64_t bytes;
    kvf_trouble trouble; /* that of the lowest position */
    uint64_t *failed;
    uint32_t failed_count, lowest_failed;

    TAILQ_ENTRY(kvf_store_ticket) link;
    kvf_request_kind kind;
    bool for_workers;
    bool no_wait;
    uint32_t count;
    uint32_t open; /* positions with no result yet, and one for the call that submits */
    kvf_key *keys;
    int64_t *ids;
    kvf_items items; /* the caller's side */
    kvf_copy_options options;
    uint64_t first_stamp; /* a position's stamp is this less the position */

    /* Each position is in each list at most once, so nothing is allocated after the submit. */
    kvf_holds wanted;    /* not in host memory; the slot, if any, is on disk */
    kvf_holds following; /* in a host slot that something else is filling */
    kvf_holds moves;     /* in a host slot; from `next` on, not yet in a copy */
    int64_t *move_slots, *move_ids;
    kvf_move *copies;
    uint32_t copy_count;

    uint64_t flush_mark; /* the queue position that a flush waits for; UINT64_MAX until known */
    uint64_t flush_number;
    bool loss_is_remote;
    _Atomic bool awaited; /* a wait has returned its result */
};

typedef struct kvf_disk {
    kvf_directory directory;
    kvf_table table;
    uint64_t *checksums;
    uint32_t *dirty_pages;      /* a bit for each page of the index that differs from the table */
    pthread_mutex_t index_lock; /* taken before the store's, so that pages are written in order */
} kvf_disk;

typedef struct kvf_store_worker {
    kvf_store *store;
    pthread_t thread;
    uint64_t writing_from; /* the queue position of its batch, or UINT64_MAX */
} kvf_store_worker;

struct kvf_store {
    kvf_context *context;
    int process;
    kvf_schema schema;
    kvf_log_fn log;
    void *log_user;
    uint32_t batch_blocks; /* the most that a worker takes at once */

    pthread_mutex_t lock;
    pthread_cond_t changed; /* for callers */
    pthread_cond_t work;
    pthread_cond_t moving; /* for the reaper */
    bool stopping;

    kvf_pool slots;
    uint8_t *slot_memory;
    kvf_table host;
    bool host_keeps;
    kvf_disk *disk;     /* NULL: none */
    kvf_remote *remote; /* NULL: none */
    uint64_t in_window; /* blocks that are being asked of servers */
    uint64_t clock;     /* the latest stamp */

    TAILQ_HEAD(, kvf_store_ticket) requests; /* in submit order */
    uint32_t request_count, requests_for_workers;
    TAILQ_HEAD(, kvf_move) moves;
    uint32_t *queue; /* a ring of pinned host slots to write down */
    uint64_t queue_head, queue_tail;

    kvf_store_worker workers[KVF_STORE_MAX_THREADS];
    uint32_t worker_count, writers;
    pthread_t reaper;
    bool reaper_started;

    kvf_trouble local_loss, remote_loss; /* for the next flush */
    kvf_store_ticket *failed_flush; /* held: its loss is told again until a wait has returned it */
    uint64_t flushes;
    uint64_t tallies[KVF_TALLIES];
};

static inline void *kvf_slot_memory(const kvf_store *store, uint32_t slot)
{
    return store->slot_memory + slot * store->schema.block_bytes;
}

/* ---- store.c ---- */

kvf_status kvf_store_check(const kvf_store *store); /* needs no lock */
/* After a change that a caller or a worker may be waiting for. */
void kvf_store_wake(kvf_store *store);
void kvf_store_unpin(kvf_store *store, uint32_t host_slot);
/* Ends the filling of a host slot. */
void kvf_store_fill(kvf_store *store, uint32_t host_slot, bool filled);
/* Gives the keys new stamps, the first the highest, which it returns. */
uint64_t kvf_store_use(kvf_store *store, const kvf_key *keys, uint64_t count);
/* Keeps the thread's last error, unless there is one already. */
void kvf_trouble_note(kvf_trouble *trouble, kvf_status status, int os_error);

/* ---- counters.c ---- */

/* Counts a failure, and logs the thread's last error for the first of its kind. */
void kvf_store_complain(kvf_store *store, kvf_tally kind, uint64_t count);

/* ---- request.c ---- */

/* These two are called without the lock. The first checks and copies the arguments. */
kvf_status kvf_request_make(kvf_store *store, kvf_request_kind kind, const kvf_key *keys,
                            const kvf_items *items, const kvf_copy_options *options,
                            kvf_store_ticket **request);
kvf_status kvf_keys_check(const kvf_store *store, const kvf_key *keys, uint64_t count);

/* Waits for room, unless the request is `no_wait`, and stamps the keys. */
void kvf_request_admit(kvf_store *store, kvf_store_ticket *request);
void kvf_request_offer(kvf_store *store, kvf_store_ticket *request); /* to the workers */
/* Ends the submit and releases the lock. A request that is `refused` has no ticket. */
kvf_status kvf_request_hand_out(kvf_store *store, kvf_store_ticket *request, bool refused,
                                kvf_store_ticket **ticket);
/* The request may be gone after either. The second takes the thread's last error. */
void kvf_request_resolve(kvf_store *store, kvf_store_ticket *request, uint32_t count);
void kvf_request_fail(kvf_store *store, kvf_store_ticket *request, uint32_t position,
                      kvf_status status, int os_error);

static inline void kvf_holds_add(kvf_holds *list, uint32_t position, uint32_t slot)
{
    list->holds[list->count++] = (kvf_hold){position, slot};
}

/* ---- move.c ---- */

/* Starts the copy of the moves that were added since the lock was taken, and takes their pins. If
 * the library refuses it, they fail. */
kvf_status kvf_move_start(kvf_store *store, kvf_store_ticket *request);
void *kvf_store_reap(void *state);

/* ---- The work of a worker. Each returns false if there is none to do now. ---- */

bool kvf_get_advance(kvf_store *store, kvf_store_ticket *request);
bool kvf_flush_advance(kvf_store *store, kvf_store_ticket *request);
bool kvf_write_advance(kvf_store_worker *worker);

/* ---- write_down.c ---- */

/* Queues a filled host slot, if a lower tier may lack it. */
void kvf_write_enqueue(kvf_store *store, uint32_t host_slot);
/* Whether every block before that position of the queue has been dealt with. */
bool kvf_written_through(const kvf_store *store, uint64_t mark);
/* Makes the directory durable, and takes back the loss of a flush that nobody has waited for. */
void kvf_store_sync(kvf_store *store);

/* ---- disk.c ---- */

/* These two are called without the lock. */
kvf_status kvf_disk_open(kvf_store *store, const char *path, uint32_t capacity);
void kvf_disk_close(kvf_disk *disk);

/* The slot of a key whose block is on disk, or KVF_NO_SLOT. `disk` may be NULL. */
uint32_t kvf_disk_find(const kvf_disk *disk, const kvf_key *key);
void kvf_disk_mark(kvf_disk *disk, uint32_t slot); /* its record has changed */
void kvf_disk_forget(kvf_disk *disk, uint32_t slot);
/* Brings the index file up to the table. A failure is also kept for the next flush. */
kvf_status kvf_disk_save_index(kvf_store *store);
kvf_status kvf_disk_fail(kvf_store *store, const char *verb, int os_error);

/* Without the lock: moves the parcels that have a slot, and sets their outcomes. Returns the first
 * errno, or 0. */
int kvf_disk_run(const kvf_store *store, bool writes, kvf_parcel *parcels, const uint32_t *slots,
                 uint32_t count);

#endif
