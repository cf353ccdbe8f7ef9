#include "store/backend/valkey/cluster.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"

#define KEEPER_PAUSE (100 * KVF_MILLISECOND)

/* CRC-16/XMODEM, a byte at a time with no table. Our keys have no {hash tags}. */
uint32_t kvf_hash_slot(const char *key, size_t bytes)
{
    uint32_t crc = 0;
    for (size_t i = 0; i < bytes; i++) {
        uint32_t top = (crc >> 8 ^ (uint8_t)key[i]) & 0xff;
        top ^= top >> 4;
        crc = (crc << 8 ^ top << 12 ^ top << 5 ^ top) & 0xffff;
    }
    return crc % KVF_HASH_SLOTS;
}

/* ---- The map ---- */

static uint32_t find_or_add(kvf_cluster *cluster, const kvf_endpoint *endpoint)
{
    uint32_t node = 0;
    for (; node < cluster->node_count; node++) {
        const kvf_endpoint *known = &cluster->nodes[node]->endpoint;
        if (known->port == endpoint->port && strcmp(known->host, endpoint->host) == 0) {
            return node;
        }
    }
    if (node == KVF_MAX_NODES || (cluster->nodes[node] = malloc(sizeof(kvf_node))) == NULL) {
        return KVF_MAX_NODES;
    }
    *cluster->nodes[node] = (kvf_node){.endpoint = *endpoint};
    return cluster->node_count++;
}

static void assign(void *state, uint32_t first, uint32_t last, const kvf_endpoint *owner)
{
    kvf_cluster *cluster = state;
    pthread_mutex_lock(&cluster->lock);
    uint32_t node = find_or_add(cluster, owner);
    for (uint32_t slot = first; slot <= last && node != KVF_MAX_NODES; slot++) {
        cluster->owners[slot] = (uint16_t)node;
    }
    pthread_mutex_unlock(&cluster->lock);
}

uint32_t kvf_cluster_owner(kvf_cluster *cluster, uint32_t slot)
{
    pthread_mutex_lock(&cluster->lock);
    uint32_t node = cluster->owners[slot];
    pthread_mutex_unlock(&cluster->lock);
    return node;
}

uint32_t kvf_cluster_redirect(kvf_cluster *cluster, uint32_t slot, const kvf_endpoint *to,
                              bool moved)
{
    pthread_mutex_lock(&cluster->lock);
    uint32_t node = find_or_add(cluster, to);
    cluster->is_cluster = true;
    if (moved && node != KVF_MAX_NODES) {
        cluster->owners[slot] = (uint16_t)node;
        cluster->stale = true;
        pthread_cond_signal(&cluster->wake);
    }
    pthread_mutex_unlock(&cluster->lock);
    return node;
}

/* Needs the lock. */
static kvf_node_set survey_owners(kvf_cluster *cluster)
{
    kvf_node_set owners = {0};
    uint32_t count = 0;
    bool up = false;
    for (uint32_t slot = 0; slot < KVF_HASH_SLOTS; slot++) {
        uint32_t node = cluster->owners[slot];
        if (!kvf_bit(owners.bits, node)) {
            kvf_set_bit(owners.bits, node);
            count++;
            up |= !cluster->nodes[node]->failed;
        }
    }
    cluster->owner_count = count;
    cluster->up = up;
    return owners;
}

kvf_status kvf_cluster_connect(const kvf_cluster *cluster, uint32_t node,
                               kvf_connection *connection, int64_t deadline)
{
    return kvf_connection_open(connection, &cluster->nodes[node]->endpoint, &cluster->url,
                               cluster->tls, &cluster->abort, deadline);
}

kvf_status kvf_cluster_check(kvf_cluster *cluster, uint32_t node, bool writes)
{
    if (cluster->abort.raised) {
        return kvf_fail(KVF_ERROR_UNAVAILABLE, "the store is closing");
    }
    pthread_mutex_lock(&cluster->lock);
    bool timed_out =
        cluster->nodes[node]->timed_out || (writes && cluster->nodes[node]->stalls_writes);
    pthread_mutex_unlock(&cluster->lock);
    return timed_out ? kvf_fail(KVF_ERROR_UNAVAILABLE, "it has not answered since a timeout")
                     : KVF_OK;
}

static void ask_for_refresh(kvf_cluster *cluster, bool timed_out)
{
    if (timed_out) {
        /* It may still answer a PING, and the rest of a long request must not wait for it too. */
        cluster->next_refresh = kvf_deadline(KEEPER_PAUSE);
    }
    cluster->stale = true;
    pthread_cond_signal(&cluster->wake);
}

void kvf_cluster_note_failure(kvf_cluster *cluster, uint32_t node, bool timed_out)
{
    pthread_mutex_lock(&cluster->lock);
    if (!cluster->nodes[node]->failed) {
        cluster->nodes[node]->failed = true;
        survey_owners(cluster);
    }
    cluster->nodes[node]->timed_out |= timed_out;
    ask_for_refresh(cluster, timed_out);
    pthread_mutex_unlock(&cluster->lock);
}

/* The node has not failed, or another host of the URL would take over its keys. */
void kvf_cluster_note_write_failure(kvf_cluster *cluster, uint32_t node)
{
    pthread_mutex_lock(&cluster->lock);
    cluster->nodes[node]->stalls_writes = true;
    ask_for_refresh(cluster, true);
    pthread_mutex_unlock(&cluster->lock);
}

void kvf_cluster_credit(kvf_cluster *cluster, uint32_t node)
{
    if (cluster->up) {
        return;
    }
    pthread_mutex_lock(&cluster->lock);
    /* Only the cluster's thread clears `timed_out`, and it visits the nodes that have failed. */
    cluster->nodes[node]->failed = cluster->nodes[node]->timed_out;
    survey_owners(cluster);
    pthread_mutex_unlock(&cluster->lock);
}

kvf_status kvf_cluster_name(const kvf_cluster *cluster, uint32_t node, kvf_status status)
{
    const kvf_endpoint *endpoint = &cluster->nodes[node]->endpoint;
    return kvf_fail(status, "the server %s:%u: %s", endpoint->host, endpoint->port,
                    kvf_last_error());
}

/* ---- Keeping it true ---- */

/* A server that gives no map is alone, or will redirect: it takes over from those that failed. */
static void take_over(kvf_cluster *cluster, uint32_t node)
{
    pthread_mutex_lock(&cluster->lock);
    for (uint32_t slot = 0; slot < KVF_HASH_SLOTS; slot++) {
        if (cluster->nodes[cluster->owners[slot]]->failed) {
            cluster->owners[slot] = (uint16_t)node;
        }
    }
    pthread_mutex_unlock(&cluster->lock);
}

static kvf_status read_map(kvf_cluster *cluster, uint32_t node, kvf_connection *connection)
{
    static const char command[] = "*2\r\n$7\r\nCLUSTER\r\n$5\r\nSLOTS\r\n";
    kvf_resp_reply reply = {
        .assign = assign, .user = cluster, .from = &cluster->nodes[node]->endpoint};
    KVF_TRY(kvf_connection_ask(connection, command, strlen(command), &reply));
    cluster->mapped = reply.type == KVF_REPLY_ARRAY;
    if (reply.type == KVF_REPLY_ARRAY) {
        cluster->is_cluster = true;
    } else {
        take_over(cluster, node);
    }
    return KVF_OK;
}

static kvf_status consult(kvf_cluster *cluster, uint32_t node)
{
    kvf_connection connection;
    kvf_status status =
        kvf_cluster_connect(cluster, node, &connection, kvf_deadline(cluster->timeout_ns));
    status = status == KVF_OK ? read_map(cluster, node, &connection) : status;
    kvf_connection_close(&connection);
    pthread_mutex_lock(&cluster->lock);
    cluster->nodes[node]->failed = status != KVF_OK;
    cluster->nodes[node]->timed_out = connection.socket.timed_out;
    cluster->nodes[node]->stalls_writes = false;
    survey_owners(cluster);
    pthread_mutex_unlock(&cluster->lock);
    return status == KVF_OK ? KVF_OK : kvf_cluster_name(cluster, node, status);
}

static bool owns_slots(const kvf_cluster *cluster, uint32_t node)
{
    for (uint32_t slot = 0; slot < KVF_HASH_SLOTS; slot++) {
        if (cluster->owners[slot] == node) {
            return true;
        }
    }
    return false;
}

static bool consult_unlocked(kvf_cluster *cluster, uint32_t node)
{
    pthread_mutex_unlock(&cluster->lock);
    bool answered = consult(cluster, node) == KVF_OK;
    pthread_mutex_lock(&cluster->lock);
    return answered;
}

/* Asks one sound node, another each round, and then the failed ones that matter. */
static void refresh(kvf_cluster *cluster, uint32_t round)
{
    bool answered = false;
    for (uint32_t i = 0, count = cluster->node_count; i < count && !answered; i++) {
        uint32_t node = (round + i) % count;
        answered =
            !cluster->stopping && !cluster->nodes[node]->failed && consult_unlocked(cluster, node);
    }
    for (uint32_t node = 0; node < cluster->node_count && !cluster->stopping; node++) {
        if (!cluster->nodes[node]->failed && !cluster->nodes[node]->stalls_writes) {
            continue;
        }
        if (answered && !owns_slots(cluster, node)) {
            /* A redirection may lead there again. */
            cluster->nodes[node]->timed_out = cluster->nodes[node]->stalls_writes = false;
        } else if (!consult_unlocked(cluster, node)) {
            cluster->stale = true;
        }
    }
}

kvf_status kvf_cluster_find_primaries(kvf_cluster *cluster, kvf_node_set *primaries)
{
    kvf_status status = kvf_fail(KVF_ERROR_UNAVAILABLE, "no server has answered since a timeout");
    pthread_mutex_lock(&cluster->lock);
    for (uint32_t node = 0; node < cluster->node_count && status != KVF_OK; node++) {
        if (!cluster->nodes[node]->timed_out && consult_unlocked(cluster, node)) {
            status = KVF_OK;
        }
    }
    *primaries = survey_owners(cluster);
    pthread_mutex_unlock(&cluster->lock);
    return status == KVF_OK && cluster->is_cluster && !cluster->mapped
               ? kvf_fail(KVF_ERROR_UNAVAILABLE, "the cluster does not answer CLUSTER SLOTS")
               : status;
}

static void *keep(void *state)
{
    kvf_cluster *cluster = state;
    pthread_mutex_lock(&cluster->lock);
    for (uint32_t round = 0; !cluster->stopping;) {
        if (!cluster->stale || kvf_now() < cluster->next_refresh) {
            kvf_condition_wait(&cluster->wake, &cluster->lock,
                               cluster->stale ? cluster->next_refresh : INT64_MAX);
            continue;
        }
        cluster->stale = false;
        refresh(cluster, round++);
        cluster->next_refresh = kvf_deadline(KEEPER_PAUSE);
    }
    pthread_mutex_unlock(&cluster->lock);
    return NULL;
}

/* ---- Opening and closing ---- */

static kvf_status read_settings(kvf_cluster *cluster, const kvf_store_desc *desc)
{
    KVF_TRY(kvf_url_parse(&cluster->url, desc->remote));
    if (desc->password != NULL) {
        kvf_secret *password = &cluster->url.password;
        password->count = strlen(desc->password);
        if (password->count > sizeof password->bytes) {
            return kvf_fail(KVF_ERROR_INVALID, "the password has more than %d bytes",
                            KVF_MAX_SECRET_BYTES);
        }
        memcpy(password->bytes, desc->password, password->count);
    }
    /* With no other password it is one, as for redis-cli. */
    if (cluster->url.has_lone_word && cluster->url.password.count == 0) {
        cluster->url.password = cluster->url.user;
        cluster->url.user.count = 0;
    }
    cluster->timeout_ns = kvf_remote_timeout(desc);
    if (desc->tls_key_file != NULL && desc->tls_cert_file == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "tls_key_file is given without tls_cert_file");
    }
    if (!cluster->url.tls && (desc->tls_ca_file != NULL || desc->tls_cert_file != NULL)) {
        return kvf_fail(KVF_ERROR_INVALID,
                        "TLS files are given, but the URL is neither valkeys:// nor rediss://");
    }
    return cluster->url.tls ? kvf_tls_create(desc, &cluster->tls) : KVF_OK;
}

static void watch_for_interrupt(void *state)
{
    kvf_cluster *cluster = state;
    if (cluster->interrupt.is_requested(cluster->interrupt.state)) {
        kvf_abort_raise(&cluster->abort);
    }
}

static kvf_status consult_seeds(kvf_cluster *cluster)
{
    cluster->abort.watch = watch_for_interrupt;
    cluster->abort.state = cluster;
    kvf_status status = KVF_ERROR_UNAVAILABLE;
    for (uint32_t node = 0, seeds = cluster->node_count;
         node < seeds && status == KVF_ERROR_UNAVAILABLE; node++) {
        status = consult(cluster, node);
        cluster->stale |= status != KVF_OK;
    }
    cluster->abort.watch = NULL;
    if (cluster->abort.raised) {
        return kvf_fail(KVF_ERROR_INTERRUPTED, "the call was interrupted");
    }
    return status == KVF_ERROR_UNAVAILABLE ? KVF_OK : status;
}

kvf_status kvf_cluster_open(kvf_cluster *cluster, const kvf_store_desc *desc,
                            kvf_interrupt interrupt)
{
    cluster->interrupt = interrupt;
    pthread_mutex_init(&cluster->lock, NULL);
    kvf_condition_init(&cluster->wake);
    KVF_TRY(kvf_abort_init(&cluster->abort));
    KVF_TRY(read_settings(cluster, desc));
    for (uint32_t i = 0; i < cluster->url.seed_count; i++) {
        if (find_or_add(cluster, &cluster->url.seeds[i]) == KVF_MAX_NODES) {
            return kvf_out_of_memory("the list of servers");
        }
    }
    KVF_TRY(consult_seeds(cluster));
    KVF_TRY(kvf_thread_start(&cluster->keeper, "kvf-cluster", keep, cluster));
    cluster->keeper_started = true;
    return KVF_OK;
}

void kvf_cluster_close(kvf_cluster *cluster)
{
    kvf_abort_raise(&cluster->abort);
    if (cluster->keeper_started) {
        pthread_mutex_lock(&cluster->lock);
        cluster->stopping = true;
        pthread_cond_signal(&cluster->wake);
        pthread_mutex_unlock(&cluster->lock);
        pthread_join(cluster->keeper, NULL);
    }
    for (uint32_t node = 0; node < cluster->node_count; node++) {
        free(cluster->nodes[node]);
    }
    kvf_tls_destroy(cluster->tls);
    kvf_abort_destroy(&cluster->abort);
    explicit_bzero(&cluster->url, sizeof cluster->url);
    pthread_cond_destroy(&cluster->wake);
    pthread_mutex_destroy(&cluster->lock);
}
