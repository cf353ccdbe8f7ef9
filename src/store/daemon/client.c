/* One client, as the daemon sees it. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "store/daemon/state.h"

#define PERIOD_MS 250
/* A client that misses so many heartbeats has been stopped. */
#define SILENCE_NS (8 * KVF_HEARTBEAT_NS)
/* A GPU may go on copying for a moment after its process has died. */
#define GRACE_NS (3000 * KVF_MILLISECOND)
#define KEPT_BUFFER_BYTES KVF_MIB
/* Waking this thread costs a client a twentieth of a get of 32 MiB, and little of a longer one. */
#define GET_SPIN_NS (1500 * KVF_MICROSECOND)

/* With the lock. */
static void set_stopped(kvf_client *client, bool is_stopped)
{
    client->daemon->stopped_count += (uint32_t)(is_stopped - client->is_stopped);
    client->is_stopped = is_stopped;
}

static kvf_status keep_waiting(kvf_channel *channel)
{
    kvf_client *client = (kvf_client *)channel;
    if (kvf_now() - SILENCE_NS < client->heard_at) {
        return KVF_OK;
    }
    if (client->session == NULL) {
        return kvf_fail(KVF_ERROR_UNAVAILABLE, "it has sent no hello");
    }
    client->heard_at = INT64_MAX;
    kvf_service_lock(client->daemon->service);
    set_stopped(client, kvf_session_withdraw_puts(client->session));
    kvf_service_unlock(client->daemon->service);
    return KVF_OK;
}

/* With the lock. */
static kvf_status open_session(kvf_client *client, kvf_groups groups)
{
    kvf_session *session = NULL;
    KVF_TRY(kvf_session_open(client->daemon->service, groups, &session));
    if (client->session != NULL) {
        kvf_session_free(client->session, !kvf_session_abandon(client->session));
    }
    client->session = session;
    return KVF_OK;
}

static kvf_status attach_to(kvf_client *client, kvf_header *store)
{
    kvf_daemon *daemon = client->daemon;
    if (store->group_count == 0 || kvf_store_of(store, 0).count != store->group_count ||
        store->group_count > KVF_STORE_MAX_GROUPS || store->reuses > 0) {
        return kvf_fail(KVF_ERROR_INVALID, "a client attaches to one store");
    }
    kvf_groups groups;
    KVF_TRY(kvf_service_attach(daemon->service, store, &groups));
    kvf_service_lock(daemon->service);
    kvf_status status = open_session(client, groups);
    kvf_cache_use_groups(kvf_service_cache(daemon->service), groups, -1);
    if (status == KVF_OK) {
        client->summary.groups = groups;
        daemon->store_count++;
    }
    kvf_service_unlock(daemon->service);
    return status;
}

static kvf_status attach(kvf_client *client, const kvf_command *command)
{
    kvf_header store;
    kvf_status status = kvf_header_parse(&store, (kvf_bytes){command->data, command->data_bytes});
    status = status == KVF_OK ? attach_to(client, &store) : status;
    kvf_header_free(&store);
    return status;
}

static kvf_status select_store(kvf_client *client, const kvf_command *command, kvf_reply *reply)
{
    const kvf_header *header = kvf_service_header(client->daemon->service);
    kvf_store_summary *summary = reply->list;
    if (command->group >= header->group_count || command->room < sizeof *summary) {
        return open_session(client, (kvf_groups){0, 0});
    }
    kvf_groups groups = kvf_store_of(header, command->group);
    const kvf_schema *first = &header->groups[groups.first];
    *summary = (kvf_store_summary){.groups = groups,
                                   .packed = first->packed,
                                   .name_space_bytes = (uint32_t)first->name_space.count};
    reply->list_bytes = sizeof *summary;
    if (kvf_is_vacant(first)) {
        return open_session(client, (kvf_groups){0, 0});
    }
    memcpy(summary->name_space, first->name_space.data, first->name_space.count);
    for (uint32_t i = 0; i < groups.count; i++) {
        summary->raw_bytes += first[i].raw_bytes;
    }
    return open_session(client, groups);
}

static void list_clients(const kvf_daemon *daemon, const kvf_command *command, kvf_reply *reply)
{
    kvf_client_summary *summary = reply->list;
    const kvf_client *client = NULL;
    LIST_FOREACH(client, &daemon->clients, link)
    {
        if (client->summary.groups.count > 0 &&
            reply->list_bytes + sizeof *summary <= command->room) {
            *summary = client->summary;
            summary++->connected_ns = kvf_now() - client->summary.connected_ns;
            reply->list_bytes += sizeof *summary;
        }
    }
}

static kvf_status run(kvf_client *client, kvf_command *command, kvf_reply *reply)
{
    bool chooses = command->verb == KVF_DO_ATTACH || command->verb == KVF_DO_SELECT;
    if (chooses && client->summary.groups.count > 0) {
        return kvf_fail(KVF_ERROR_INVALID, "the client has attached to a store already");
    }
    if (command->verb == KVF_DO_ATTACH) {
        return attach(client, command);
    }
    /* Only a client that has attached keeps the daemon alive, so only such a one may copy. */
    if ((command->verb == KVF_DO_PUT || command->verb == KVF_DO_GET) &&
        client->summary.groups.count == 0) {
        return kvf_fail(KVF_ERROR_INVALID, "the client has not attached to a store");
    }
    kvf_status status = KVF_OK;
    kvf_service_lock(client->daemon->service);
    set_stopped(client, false);
    command->flags |= client->daemon->stopped_count > 0 ? KVF_MAY_STARVE : 0;
    if (command->verb == KVF_DO_SELECT) {
        status = select_store(client, command, reply);
    } else if (command->verb == KVF_DO_LIST_CLIENTS) {
        list_clients(client->daemon, command, reply);
    } else {
        status = kvf_session_run(client->session, command, reply);
    }
    kvf_service_unlock(client->daemon->service);
    return status;
}

static kvf_status fit(kvf_buffer *buffer, uint64_t bytes)
{
    uint64_t wanted = kvf_max(bytes, KEPT_BUFFER_BYTES);
    if (buffer->bytes != wanted) {
        free(buffer->start);
        buffer->start = calloc(wanted, 1);
        buffer->bytes = buffer->start != NULL ? wanted : 0;
    }
    return buffer->start != NULL ? KVF_OK : kvf_out_of_memory("a message");
}

static kvf_status receive(kvf_client *client, kvf_command *command)
{
    KVF_TRY(kvf_channel_receive(&client->channel, &(struct iovec){command, KVF_COMMAND_BYTES}, 1,
                                NULL));
    if (command->verb > KVF_DO_LIST_CLIENTS || command->key_count > KVF_STORE_MAX_KEYS ||
        command->data_bytes > KVF_MAX_LIST_BYTES || command->room > KVF_MAX_LIST_BYTES) {
        return kvf_fail(KVF_ERROR_INVALID, "it has sent a malformed message");
    }
    KVF_TRY(fit(&client->keys, command->key_count * sizeof(kvf_key)));
    KVF_TRY(fit(&client->data, command->data_bytes));
    KVF_TRY(fit(&client->list, command->room));
    command->keys = client->keys.start;
    command->data = client->data.start;
    struct iovec parts[] = {{client->keys.start, command->key_count * sizeof(kvf_key)},
                            {client->data.start, command->data_bytes}};
    return kvf_channel_receive(&client->channel, parts, 2, NULL);
}

/* How long to stay awake for the next command. After a heartbeat or a poll, that is far off. */
static int64_t spin_after(const kvf_command *command, const kvf_reply *reply)
{
    bool rests = command->verb == KVF_DO_PING || command->verb == KVF_DO_POLL_LEASE ||
                 command->verb == KVF_DO_RECORD_REQUEST ||
                 (command->verb == KVF_DO_CONTINUE && reply->list_bytes == 0);
    return rests ? 0 : command->verb == KVF_DO_GET ? GET_SPIN_NS : KVF_SPIN_NS;
}

static kvf_status answer_one(kvf_client *client)
{
    kvf_command command;
    KVF_TRY(receive(client, &command));
    kvf_reply reply = {.list = client->list.start};
    kvf_answer_head head = {.status = run(client, &command, &reply)};
    client->heard_at = kvf_now();
    client->channel.spin_until = client->heard_at + spin_after(&command, &reply);
    if (!kvf_has_answer(&command)) {
        return KVF_OK;
    }
    kvf_error error = {0};
    kvf_error_keep(&error, head.status);
    head.os_error = error.os_error;
    head.message_bytes = strlen(error.message);
    memcpy(head.reply, &reply, sizeof head.reply);
    struct iovec parts[] = {
        {&head, sizeof head}, {reply.list, reply.list_bytes}, {error.message, head.message_bytes}};
    return kvf_channel_send(&client->channel, parts, 3, NULL);
}

/* Returns why it has ended. */
static kvf_status converse(kvf_client *client)
{
    kvf_daemon *daemon = client->daemon;
    int64_t process = 0;
    kvf_status status = kvf_channel_greet(&client->channel, &process);
    kvf_service_lock(daemon->service);
    client->summary.process = process;
    status = status == KVF_OK ? open_session(client, (kvf_groups){0, 0}) : status;
    kvf_service_unlock(daemon->service);
    KVF_TRY(status);
    KVF_TRY(kvf_channel_send(&client->channel,
                             &(struct iovec){&daemon->welcome, sizeof daemon->welcome}, 1,
                             &daemon->memory));
    for (;;) {
        KVF_TRY(answer_one(client));
    }
}

/* Only the close of its socket, and the grace after it, show that its copies have ended. */
static void await_copies(kvf_client *client)
{
    char ignored[256];
    while (!client->daemon->stopping &&
           kvf_channel_receive(&client->channel, &(struct iovec){ignored, sizeof ignored}, 1,
                               NULL) == KVF_OK) {
    }
    for (int64_t end = kvf_deadline(GRACE_NS); !client->daemon->stopping && kvf_now() < end;) {
        nanosleep(&(struct timespec){.tv_nsec = 20 * KVF_MILLISECOND}, NULL);
    }
}

static void leave(kvf_client *client)
{
    kvf_daemon *daemon = client->daemon;
    kvf_service_lock(daemon->service);
    bool is_copying = kvf_session_abandon(client->session);
    if (client->summary.groups.count > 0) {
        client->summary.groups.count = 0;
        daemon->store_count--;
        daemon->idle_since = kvf_now();
    }
    kvf_service_unlock(daemon->service);
    if (is_copying) {
        await_copies(client);
    }
    kvf_service_lock(daemon->service);
    set_stopped(client, false);
    kvf_session_free(client->session, !daemon->stopping);
    kvf_service_unlock(daemon->service);
}

void *kvf_serve_client(void *state)
{
    kvf_client *client = state;
    client->channel.period_ms = PERIOD_MS;
    client->channel.keep_waiting = keep_waiting;
    client->heard_at = kvf_now();
    converse(client);
    if (!client->channel.has_hung_up) {
        kvf_daemon_log(client->daemon, KVF_LOG_WARNING, "process %" PRId64 " is refused: %s",
                       client->summary.process, kvf_last_error());
    }
    shutdown(client->channel.socket, SHUT_WR);
    free(client->keys.start);
    free(client->data.start);
    free(client->list.start);
    if (client->session != NULL) {
        leave(client);
    }
    client->is_over = true;
    return NULL;
}
