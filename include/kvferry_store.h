/* A store of keyed KV blocks over kvferry: host memory, then a directory, then Valkey or Redis. It
 * gives the right bytes or a miss. The rules at the top of kvferry.h hold here too, and
 * docs/store.md has the manual and the formats. */
#ifndef KVFERRY_STORE_H
#define KVFERRY_STORE_H

#include "kvferry.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Limits. A request past one is refused. */
#define KVF_STORE_MAX_BLOCK_BYTES (1ull << 30)
#define KVF_STORE_MAX_BLOCKS (1ull << 31) /* in one tier */
#define KVF_STORE_MAX_KEYS (1ull << 22)   /* in one call */
#define KVF_STORE_MAX_NAMESPACE_BYTES 1024u
#define KVF_STORE_MAX_THREADS 256u
#define KVF_STORE_MAX_IN_FLIGHT 1024u /* tickets in a store; one more waits for room */

/* ---- Keys ---- */

/* A key names its bytes: putting it again, with no delete between, may keep either version. */
typedef struct kvf_key {
    uint8_t bytes[32];
} kvf_key;

/* Writes count / page_tokens keys, one for each full page. A key is a SHA-256 over the salt and
 * every token up to the end of its page, and is the same on every machine. */
kvf_status kvf_prefix_keys(kvf_key *keys, const void *tokens, kvf_id_type token_type,
                           uint64_t count, uint32_t page_tokens, const void *salt,
                           size_t salt_bytes);

/* The key for a name of any length and any bytes. Python uses a name of 32 bytes as it is. */
kvf_status kvf_named_key(kvf_key *key, const void *name, size_t name_bytes);

/* ---- Stores ---- */

typedef struct kvf_store kvf_store;
typedef struct kvf_store_ticket kvf_store_ticket;

/* Each tier is optional, and one is needed. */
typedef struct kvf_store_desc {
    size_t size;
    /* A block is one item over all these planes, of which only the item sizes are read. */
    const kvf_plane *planes;
    uint32_t plane_count;
    int32_t device; /* to pin host memory for, or KVF_CURRENT_DEVICE */
    /* As for a pool. Fewer bytes cross the link; every tier keeps whole slots. */
    kvf_packing packed;
    /* Whatever else decides what the bytes mean: the model, its dtype, the rank. Any bytes. */
    const void *name_space;
    size_t name_space_bytes;
    uint64_t host_bytes;
    const char *path; /* a directory, made with its parents if it is missing */
    uint64_t disk_bytes;
    /* valkey://[[user]:password@]host[:port][,host[:port]...][/database], also redis://;
     * valkeys:// and rediss:// use TLS. */
    const char *remote;
    const char *password;      /* instead of the URL's */
    const char *tls_ca_file;   /* NULL: the system's authorities */
    const char *tls_cert_file; /* the client's certificate chain, for servers that ask for one */
    const char *tls_key_file;  /* NULL: the key is in tls_cert_file */
    int64_t remote_timeout_ns; /* for one exchange; 0: two seconds */
    uint32_t threads;          /* 0: the usable cores, from 4 to 16; at least 2 */
    kvf_log_fn log;            /* gets the first failure of each kind, until the store is closed */
    void *log_user;
} kvf_store_desc;

/* The caller owns the store until kvf_store_close. KVF_ERROR_INVALID for a directory of another
 * layout, namespace or format, or a refused password or certificate; KVF_ERROR_UNAVAILABLE for a
 * directory that is in use; KVF_ERROR_IO for one that is damaged or cannot be opened. A server that
 * is out of reach is no error: its blocks are misses until it answers. */
kvf_status kvf_store_open(kvf_context *context, const kvf_store_desc *desc, kvf_store **store);

/* Waits for every ticket, flushes and frees the store, whatever it returns. Returns the error that
 * a flush would, unless it is the remote tier's. Tickets stay valid; no other call on the store may
 * be running. Close a store before its context. NULL is accepted. */
kvf_status kvf_store_close(kvf_store *store);

/* In put and get, there is a key for each id, the ids are in host memory, and the pool has the item
 * sizes of the store's planes. Earlier keys are kept longer than later ones. The pool must stay
 * open, and the stream alive and not capturing, until the ticket is done. `options` and `ticket`
 * may be NULL; the caller owns a ticket until kvf_store_ticket_release. The flags of `options` are
 * KVF_COPY_NO_KERNELS and, for a put, KVF_STORE_NO_WAIT. An id outside the pool is
 * KVF_ERROR_RANGE. */

enum {
    KVF_STORE_NO_WAIT = 1u << 16 /* leave out the blocks for which a put would have to wait */
};

/* Enqueues the copy of whole items into the store, in the order of the stream, as kvf_copy does. A
 * key that is present costs no copy. The call waits only while every slot in host memory is in use.
 * The ticket is done when `src` has been read; the lower tiers are written in the background. */
kvf_status kvf_store_put(kvf_store *store, const kvf_key *keys, const kvf_items *src,
                         const kvf_copy_options *options, kvf_store_ticket **ticket);

/* Enqueues the copy of blocks, over the plane range of `dst`, after the stream's earlier work.
 * Blocks from a lower tier join the stream once they are verified, so only the ticket says that the
 * get is over. A missing or damaged block fails its position with KVF_ERROR_MISS, and leaves its
 * item untouched. */
kvf_status kvf_store_get(kvf_store *store, const kvf_key *keys, const kvf_items *dst,
                         const kvf_copy_options *options, kvf_store_ticket **ticket);

/* The ticket is done when the earlier puts are in every tier and the directory is durable. It
 * carries the first failure to keep a block, and so does each later flush until a wait has returned
 * that failure. */
kvf_status kvf_store_flush(kvf_store *store, kvf_store_ticket **ticket);

/* How many leading keys are present. It reserves none. Waits for the remote tier about the keys
 * that are not local, and a server's failure is a miss. */
kvf_status kvf_store_lookup(kvf_store *store, const kvf_key *keys, uint64_t count, uint64_t *hits);

typedef enum kvf_tier { KVF_TIER_NONE = 0, KVF_TIER_HOST = 1, KVF_TIER_DISK = 2 } kvf_tier;

/* Writes the fastest local tier that has each key. It asks no server, and so never waits. */
kvf_status kvf_store_locate(kvf_store *store, const kvf_key *keys, uint64_t count, kvf_tier *tiers);

/* Makes the keys that are local the most recently used, as a put or a get does. */
kvf_status kvf_store_touch(kvf_store *store, const kvf_key *keys, uint64_t count);

/* Removes the keys from every tier before it returns. After KVF_ERROR_IO, or a server's
 * KVF_ERROR_UNAVAILABLE, the local tiers have still forgotten them, and the call can be
 * repeated. */
kvf_status kvf_store_delete(kvf_store *store, const kvf_key *keys, uint64_t count);

/* As kvf_ticket_wait, _query and _release. The route and the back end are always AUTO. An error
 * that nobody read does not pass to the context. */
kvf_status kvf_store_ticket_wait(kvf_store_ticket *ticket, int64_t timeout_ns);
kvf_status kvf_store_ticket_query(kvf_store_ticket *ticket, kvf_ticket_info *info);
void kvf_store_ticket_release(kvf_store_ticket *ticket);

/* ---- Reports ---- */

/* As kvf_counter_name and kvf_context_counters. */
const char *kvf_store_counter_name(uint32_t counter);
kvf_status kvf_store_counters(kvf_store *store, uint64_t *values, uint32_t count);

/* The counters in Prometheus text form. Free `text` with free. */
kvf_status kvf_store_metrics(kvf_store *store, char **text);

typedef struct kvf_store_report {
    size_t size;
    /* With %XX for each byte that is not printable ASCII, and for % " \ */
    char name_space[3 * KVF_STORE_MAX_NAMESPACE_BYTES + 1];
    uint32_t format;
    uint32_t plane_count;
    kvf_packing packed;
    uint64_t block_bytes; /* as stored */
    uint64_t blocks;      /* that the index lists, damaged or not */
    uint64_t damaged_records;
    uint64_t damaged_blocks;  /* past the end of their file or, if verified, wrong */
    uint64_t allocated_bytes; /* of the file system */
} kvf_store_report;

enum {
    KVF_STORE_VERIFY = 1u << 0 /* read every block; refused while the store is open */
};

/* Reads a store's directory, and changes nothing in it. Damaged blocks are counted, and are no
 * error. It fails as kvf_store_open would on that directory. */
kvf_status kvf_store_inspect(const char *path, uint32_t flags, kvf_store_report *report);

#ifdef __cplusplus
}
#endif

#endif
