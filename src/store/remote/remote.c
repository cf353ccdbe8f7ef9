#include "store/remote/remote.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "store/remote/cluster.h"

#define MAX_VALUE_BYTES (512 * KVF_MIB) /* the servers' default proto-max-bulk-len */
#define MAX_COMMAND_BYTES 192           /* without its block */
#define MAX_FRUITLESS_ROUNDS 5

typedef struct command {
    char key[KVF_REMOTE_KEY_BYTES];
    uint32_t hash_slot;
    uint32_t node;
    bool asking;  /* it follows an ASK */
    bool sent;    /* in this round, and not answered yet */
    bool settled; /* its outcome is final */
} command;

/* What one batch runs on. Idle sessions keep their connections. */
typedef struct session {
    struct session *next_idle;
    kvf_remote *remote;
    kvf_link *links[KVF_MAX_NODES];
    bool proven[KVF_MAX_NODES]; /* the link has served an earlier round */
    kvf_resp resp;              /* for one link after another */

    kvf_verb verb;
    kvf_parcel *parcels;
    command commands[KVF_MAX_BATCH];
    uint32_t count, unsettled;
    int64_t deadline;
    char failure[KVF_MESSAGE_BYTES];
    char text[KVF_MAX_BATCH * MAX_COMMAND_BYTES];
} session;

struct kvf_remote {
    kvf_cluster cluster;
    const kvf_schema *schema;
    session *idle; /* under the cluster's lock */
};

static void settle(session *run, uint32_t index, kvf_outcome outcome)
{
    run->parcels[index].outcome = outcome;
    run->commands[index].settled = true;
    run->unsettled--;
}

/* With the thread's last error as the cause. */
static void abandon(session *run, uint32_t index)
{
    if (run->failure[0] == '\0') {
        kvf_cluster_name(&run->remote->cluster, run->commands[index].node, KVF_ERROR_UNAVAILABLE);
        snprintf(run->failure, sizeof run->failure, "%s", kvf_last_error());
    }
    settle(run, index, KVF_UNANSWERED);
}

/* ---- Sending ---- */

/* A server that used up the time must not take the others down with it. */
static int64_t deadline_for_next_server(const session *run)
{
    return (int64_t)kvf_max(run->deadline, kvf_deadline(run->remote->cluster.timeout_ns / 8));
}

static kvf_status connect_if_needed(session *run, uint32_t node)
{
    kvf_cluster *cluster = &run->remote->cluster;
    if (run->links[node] != NULL) {
        run->links[node]->socket.deadline = deadline_for_next_server(run);
        return KVF_OK;
    }
    run->links[node] = malloc(sizeof(kvf_link));
    if (run->links[node] == NULL) {
        return kvf_out_of_memory("a connection");
    }
    return kvf_link_open(run->links[node], &cluster->nodes[node]->endpoint, &cluster->url,
                         cluster->tls, deadline_for_next_server(run));
}

static char *append_command(char *to, const session *run, uint32_t index)
{
    static const char *const openings[] = {[KVF_GET] = "*2\r\n$3\r\nGET",
                                           [KVF_SET] = "*3\r\n$3\r\nSET",
                                           [KVF_EXISTS] = "*2\r\n$6\r\nEXISTS",
                                           [KVF_DEL] = "*2\r\n$3\r\nDEL"};
    const command *next = &run->commands[index];
    to += sprintf(to, "%s%s\r\n$%zu\r\n%.*s", next->asking ? "*1\r\n$6\r\nASKING\r\n" : "",
                  openings[run->verb], sizeof next->key, (int)sizeof next->key, next->key);
    if (run->verb != KVF_SET) {
        return to;
    }
    const kvf_schema *schema = run->remote->schema;
    to += sprintf(to, "\r\n$%zu\r\n", (size_t)schema->block_bytes + KVF_ENVELOPE_BYTES);
    kvf_envelope_encode((uint8_t *)to, schema, run->parcels[index].checksum);
    return to + KVF_ENVELOPE_BYTES;
}

static kvf_status send_commands(session *run, uint32_t node)
{
    KVF_TRY(connect_if_needed(run, node));
    struct iovec parts[2 * KVF_MAX_BATCH + 1];
    size_t part_count = 0;
    char *start = run->text;
    char *end = start;
    for (uint32_t i = 0; i < run->count; i++) {
        if (!run->commands[i].sent || run->commands[i].node != node) {
            continue;
        }
        end = append_command(end, run, i);
        if (run->verb == KVF_SET) {
            parts[part_count++] = (struct iovec){start, (size_t)(end - start)};
            parts[part_count++] =
                (struct iovec){run->parcels[i].block, run->remote->schema->block_bytes};
            start = end;
        }
        end = mempcpy(end, "\r\n", 2);
    }
    parts[part_count++] = (struct iovec){start, (size_t)(end - start)};
    return kvf_link_send(run->links[node], parts, part_count);
}

/* ---- Receiving ---- */

static void follow_error(session *run, uint32_t index, const kvf_reply *reply)
{
    kvf_cluster *cluster = &run->remote->cluster;
    command *asked = &run->commands[index];
    kvf_endpoint to = cluster->nodes[asked->node]->endpoint;
    if (kvf_reply_redirects(reply, &to)) {
        asked->asking = kvf_reply_is_error(reply, "ASK");
        uint32_t node = kvf_cluster_redirect(cluster, asked->hash_slot, &to, !asked->asking);
        if (node != KVF_MAX_NODES) {
            asked->node = node;
            return;
        }
    }
    if (kvf_reply_is_error(reply, "WRONGTYPE")) {
        settle(run, index, KVF_DAMAGED);
        return;
    }
    kvf_set_error("it answers %s", reply->text);
    abandon(run, index);
}

static bool is_sound(const session *run, kvf_parcel *parcel, const uint8_t *envelope)
{
    uint8_t expected[KVF_ENVELOPE_BYTES];
    parcel->checksum = kvf_block_checksum(run->remote->schema, parcel->key, parcel->block);
    kvf_envelope_encode(expected, run->remote->schema, parcel->checksum);
    return memcmp(envelope, expected, sizeof expected) == 0;
}

static kvf_status receive_reply(session *run, uint32_t index, kvf_source source)
{
    if (run->commands[index].asking) {
        KVF_TRY(kvf_resp_read(&run->resp, source, &(kvf_reply){0}));
    }
    kvf_parcel *parcel = &run->parcels[index];
    uint8_t envelope[KVF_ENVELOPE_BYTES];
    kvf_reply reply = {0};
    if (run->verb == KVF_GET) {
        reply.value[0] = (struct iovec){envelope, sizeof envelope};
        reply.value[1] = (struct iovec){parcel->block, run->remote->schema->block_bytes};
    }
    kvf_status status = kvf_resp_read(&run->resp, source, &reply);
    if (run->verb == KVF_GET && reply.type == KVF_REPLY_OVERSIZED) {
        settle(run, index, KVF_DAMAGED);
    }
    KVF_TRY(status);
    if (kvf_reply_is_error(&reply, "READONLY")) {
        /* After a failover its name may lead to the new primary, so the link is given up. */
        return kvf_fail(KVF_ERROR_UNAVAILABLE, "it is a replica");
    }
    if (reply.type == KVF_REPLY_ERROR) {
        follow_error(run, index, &reply);
    } else if (run->verb == KVF_GET && reply.type == KVF_REPLY_STRING) {
        settle(run, index,
               reply.delivered && is_sound(run, parcel, envelope) ? KVF_DONE : KVF_DAMAGED);
    } else if (run->verb == KVF_GET && reply.type == KVF_REPLY_NIL) {
        settle(run, index, KVF_ABSENT);
    } else if (run->verb == KVF_SET && reply.type == KVF_REPLY_STATUS) {
        settle(run, index, KVF_DONE);
    } else if (run->verb >= KVF_EXISTS && reply.type == KVF_REPLY_INTEGER) {
        settle(run, index, reply.integer > 0 ? KVF_DONE : KVF_ABSENT);
    } else {
        return kvf_fail(KVF_ERROR_UNAVAILABLE, "its reply does not fit the command");
    }
    run->commands[index].sent = false;
    return KVF_OK;
}

static kvf_status receive_replies(session *run, uint32_t node)
{
    run->links[node]->socket.deadline = deadline_for_next_server(run);
    for (uint32_t i = 0; i < run->count; i++) {
        if (run->commands[i].sent && run->commands[i].node == node) {
            KVF_TRY(receive_reply(run, i, run->links[node]->source));
            run->proven[node] = true;
        }
    }
    return kvf_resp_finish(&run->resp);
}

/* ---- Rounds ---- */

static void drop_link(session *run, uint32_t node)
{
    if (run->links[node] != NULL) {
        kvf_link_close(run->links[node]);
        free(run->links[node]);
        run->links[node] = NULL;
    }
    run->proven[node] = false;
}

/* Takes back the commands that the node has not answered. Every one of them can be repeated. */
static void recall(session *run, uint32_t node, bool retry)
{
    for (uint32_t i = 0; i < run->count; i++) {
        command *asked = &run->commands[i];
        if (asked->sent && asked->node == node) {
            asked->sent = false;
            if (!asked->settled && !retry) {
                abandon(run, i);
            }
        }
    }
}

/* A link that has worked may only be old, or have met one oversized value: a new one is tried. */
static void lose_link(session *run, uint32_t node, uint32_t unsettled_before)
{
    bool timed_out = run->links[node] != NULL && run->links[node]->socket.timed_out;
    bool retry = !timed_out && (run->proven[node] || run->unsettled < unsettled_before);
    drop_link(run, node);
    kvf_resp_free(&run->resp);
    if (!retry) {
        kvf_cluster_blame(&run->remote->cluster, node, timed_out);
    }
    recall(run, node, retry);
}

/* Every server has its commands before any reply is read, so that they work at the same time. */
static void run_round(session *run)
{
    uint32_t nodes[KVF_MAX_BATCH];
    uint32_t node_count = 0;
    for (uint32_t i = 0; i < run->count; i++) {
        command *next = &run->commands[i];
        uint32_t known = 0;
        while (known < node_count && nodes[known] != next->node) {
            known++;
        }
        next->sent = !next->settled;
        if (next->sent && known == node_count) {
            nodes[node_count++] = next->node;
        }
    }
    uint32_t listening = 0;
    for (uint32_t i = 0; i < node_count; i++) {
        if (kvf_cluster_is_silent(&run->remote->cluster, nodes[i])) {
            kvf_set_error("it has not answered since a timeout");
            recall(run, nodes[i], false);
        } else if (send_commands(run, nodes[i]) != KVF_OK) {
            lose_link(run, nodes[i], run->unsettled);
        } else {
            nodes[listening++] = nodes[i];
        }
    }
    for (uint32_t i = 0; i < listening; i++) {
        uint32_t unsettled = run->unsettled;
        if (receive_replies(run, nodes[i]) != KVF_OK) {
            lose_link(run, nodes[i], unsettled);
        }
    }
}

static kvf_status run_batch(session *run)
{
    kvf_cluster *cluster = &run->remote->cluster;
    for (uint32_t i = 0; i < run->count; i++) {
        command *next = &run->commands[i];
        *next = (command){0};
        kvf_remote_key(next->key, run->remote->schema, run->parcels[i].key);
        next->hash_slot = kvf_hash_slot(next->key, sizeof next->key);
        next->node = kvf_cluster_owner(cluster, next->hash_slot);
    }
    run->unsettled = run->count;
    run->failure[0] = '\0';
    run->deadline = kvf_deadline(cluster->timeout_ns);
    int fruitless = 0;
    do {
        uint32_t unsettled = run->unsettled;
        run_round(run);
        fruitless += run->unsettled == unsettled;
    } while (run->unsettled > 0 && fruitless < MAX_FRUITLESS_ROUNDS && kvf_now() < run->deadline);
    for (uint32_t i = 0; i < run->count; i++) {
        if (!run->commands[i].settled) {
            kvf_set_error("redirections or new connections led to no answer");
            abandon(run, i);
        }
    }
    return run->failure[0] == '\0' ? KVF_OK : kvf_fail(KVF_ERROR_UNAVAILABLE, "%s", run->failure);
}

kvf_status kvf_remote_run(kvf_remote *remote, kvf_verb verb, kvf_parcel *parcels, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        parcels[i].outcome = KVF_UNANSWERED;
    }
    pthread_mutex_lock(&remote->cluster.lock);
    session *run = remote->idle;
    remote->idle = run != NULL ? run->next_idle : NULL;
    pthread_mutex_unlock(&remote->cluster.lock);
    if (run == NULL && (run = calloc(1, sizeof *run)) == NULL) {
        return kvf_out_of_memory("connections");
    }
    run->remote = remote;
    run->verb = verb;
    run->parcels = parcels;
    run->count = count;
    kvf_status status = run_batch(run);
    pthread_mutex_lock(&remote->cluster.lock);
    run->next_idle = remote->idle;
    remote->idle = run;
    pthread_mutex_unlock(&remote->cluster.lock);
    return status;
}

uint32_t kvf_remote_servers(const kvf_remote *remote)
{
    return remote->cluster.owner_count;
}

kvf_status kvf_remote_open(const kvf_store_desc *desc, const kvf_schema *schema,
                           kvf_remote **remote)
{
    if (schema->block_bytes + KVF_ENVELOPE_BYTES > MAX_VALUE_BYTES) {
        return kvf_fail(KVF_ERROR_INVALID, "a block has %zu bytes, and a server takes at most %zu",
                        (size_t)schema->block_bytes, (size_t)MAX_VALUE_BYTES - KVF_ENVELOPE_BYTES);
    }
    *remote = calloc(1, sizeof **remote);
    if (*remote == NULL) {
        return kvf_out_of_memory("the remote tier");
    }
    (*remote)->schema = schema;
    return kvf_cluster_open(&(*remote)->cluster, desc);
}

void kvf_remote_close(kvf_remote *remote)
{
    if (remote == NULL) {
        return;
    }
    while (remote->idle != NULL) {
        session *run = remote->idle;
        remote->idle = run->next_idle;
        for (uint32_t node = 0; node < KVF_MAX_NODES; node++) {
            drop_link(run, node);
        }
        kvf_resp_free(&run->resp);
        free(run);
    }
    kvf_cluster_close(&remote->cluster);
    free(remote);
}
