/* The servers, and which one owns each hash slot. A single server owns them all. A thread asks for
 * the map again after a failure or a redirection, and finds out when a server that timed out is
 * back, so that no caller has to wait for one twice. */
#ifndef KVF_STORE_BACKEND_VALKEY_CLUSTER_H
#define KVF_STORE_BACKEND_VALKEY_CLUSTER_H

#include "host/thread.h"
#include "store/backend/backend.h"
#include "store/backend/valkey/connection.h"

#define KVF_MAX_NODES 4096u /* addresses, over the life of a store */

typedef struct kvf_node {
    kvf_endpoint endpoint; /* never changes */
    bool failed;           /* at the latest contact */
    bool timed_out;        /* and has not answered since */
    bool stalls_writes;    /* one has timed out, which says nothing about reads */
} kvf_node;

typedef struct kvf_node_set {
    uint32_t bits[KVF_MAX_NODES / 32];
} kvf_node_set;

typedef struct kvf_cluster {
    kvf_url url;
    kvf_tls *tls;
    int64_t timeout_ns;
    kvf_abort abort;
    kvf_interrupt interrupt; /* of the opening */

    pthread_mutex_t lock;
    pthread_cond_t wake;
    kvf_node *nodes[KVF_MAX_NODES];
    uint32_t node_count;
    uint16_t owners[KVF_HASH_SLOTS];
    _Atomic uint32_t owner_count;
    _Atomic bool up;         /* some owner has not failed */
    _Atomic bool is_cluster; /* a server has given a map, or a redirection */
    _Atomic bool mapped;     /* the latest server that was asked gave a map */
    int64_t next_refresh;
    bool stale, stopping;

    pthread_t keeper;
    bool keeper_started;
} kvf_cluster;

/* `cluster` starts zeroed. Call kvf_cluster_close even if it fails. */
kvf_status kvf_cluster_open(kvf_cluster *cluster, const kvf_store_desc *desc,
                            kvf_interrupt interrupt);
void kvf_cluster_close(kvf_cluster *cluster);

uint32_t kvf_hash_slot(const char *key, size_t bytes);
uint32_t kvf_cluster_owner(kvf_cluster *cluster, uint32_t slot);

/* The node at that address, which now owns `slot` if `moved`; KVF_MAX_NODES if there is no room. */
uint32_t kvf_cluster_redirect(kvf_cluster *cluster, uint32_t slot, const kvf_endpoint *to,
                              bool moved);

/* Reads the map anew. Where that fails, the set is of the primaries as last heard. */
kvf_status kvf_cluster_find_primaries(kvf_cluster *cluster, kvf_node_set *primaries);

/* As kvf_connection_open. */
kvf_status kvf_cluster_connect(const kvf_cluster *cluster, uint32_t node,
                               kvf_connection *connection, int64_t deadline);

/* Fails where a call would only wait for its timeout, or after an abort. */
kvf_status kvf_cluster_check(kvf_cluster *cluster, uint32_t node, bool writes);
void kvf_cluster_note_failure(kvf_cluster *cluster, uint32_t node, bool timed_out);
void kvf_cluster_note_write_failure(kvf_cluster *cluster, uint32_t node);
void kvf_cluster_credit(kvf_cluster *cluster, uint32_t node);

/* Puts the node's address in front of the thread's last error. */
kvf_status kvf_cluster_name(const kvf_cluster *cluster, uint32_t node, kvf_status status);

#endif
