/* A put reserves host memory and starts its copies in the caller's thread, so that they take the
 * call's place in its stream. */
#include "store/client/client.h"

/* A large put is three copies. Most blocks are reserved while the first runs, and are committed
 * while the last does. */
#define FEWEST_BYTES_TO_SPLIT (64 * KVF_MIB)
#define FIRST_COPY_DIVISOR 12
#define LAST_COPY_DIVISOR 16

typedef struct put_ticket {
    kvf_store_ticket ticket;
    uint32_t placed; /* positions */
    bool has_begun;  /* a copy was accepted, so the caller gets a ticket */
} put_ticket;

static void copied(kvf_store_ticket *ticket, uint32_t position, kvf_status status)
{
    if (status == KVF_OK) {
        kvf_ticket_resolve(ticket);
        return;
    }
    if (((put_ticket *)ticket)->has_begun && status != KVF_ERROR_INTERRUPTED) {
        kvf_keep_write_error(ticket->store, KVF_LOCAL, status);
    }
    kvf_ticket_fail(ticket, position, status);
}

static uint32_t end_of_copy(const kvf_store_ticket *ticket, uint32_t position)
{
    if (ticket->bytes < FEWEST_BYTES_TO_SPLIT) {
        return ticket->count;
    }
    uint32_t first = ticket->count / FIRST_COPY_DIVISOR;
    uint32_t last = ticket->count - ticket->count / LAST_COPY_DIVISOR;
    return position < first ? first : position < last ? last : ticket->count;
}

/* With no daemon, the rest is left out. */
static kvf_status reserve(put_ticket *self, kvf_command *command)
{
    kvf_store_ticket *ticket = &self->ticket;
    kvf_reply reply;
    command->end = end_of_copy(ticket, self->placed);
    kvf_status status = kvf_ticket_ask(ticket, command, &reply);
    if (kvf_store_is_cut_off(ticket->store, status)) {
        kvf_keep_write_error(ticket->store, KVF_REMOTE, status);
        reply.value = ticket->count;
    } else {
        KVF_TRY(status);
    }
    uint32_t reserved = (uint32_t)(reply.list_bytes / sizeof(kvf_moving));
    ticket->moving_count += reserved;
    ticket->open -= (uint32_t)reply.value - self->placed - reserved;
    self->placed = (uint32_t)reply.value;
    return KVF_OK;
}

static kvf_status run(put_ticket *self, kvf_command command)
{
    kvf_store_ticket *ticket = &self->ticket;
    int64_t next_look = 0;
    do {
        KVF_TRY(reserve(self, &command));
        if (ticket->moving_started < ticket->moving_count) {
            KVF_TRY(kvf_transfer_start(ticket));
            self->has_begun = true;
        } else if (self->placed < command.end) {
            KVF_TRY(kvf_store_wait(ticket->store, &next_look));
        }
        command = (kvf_command){.verb = KVF_DO_CONTINUE};
    } while (self->placed < ticket->count);
    return KVF_OK;
}

static void give_up(put_ticket *self, kvf_status status)
{
    kvf_error error = {0};
    kvf_error_keep(&error, status);
    if (self->placed < self->ticket.count) {
        kvf_store_end(self->ticket.store, KVF_DO_CANCEL, self->ticket.id);
    }
    while (self->placed < self->ticket.count) {
        kvf_ticket_fail(&self->ticket, self->placed++, kvf_error_raise(&error));
    }
}

kvf_status kvf_store_put_with(kvf_store *store, const kvf_key *keys, const kvf_items *src,
                              const kvf_store_options *which, const kvf_copy_options *options,
                              kvf_store_ticket **ticket)
{
    static const kvf_ticket_ops ops = {.copied = copied};
    kvf_store_ticket *made = NULL;
    KVF_TRY(kvf_ticket_make(store, &ops, sizeof(put_ticket), &made));
    put_ticket *self = (put_ticket *)made;
    made->is_put = true;
    kvf_arguments arguments = {.keys = keys, .items = src, .which = which, .options = options};
    kvf_status status = kvf_ticket_take_arguments(made, &arguments);
    kvf_store_lock(store);
    status = status == KVF_OK && !arguments.no_wait ? kvf_store_make_room(store) : status;
    if (status != KVF_OK) {
        kvf_store_unlock(store);
        kvf_ticket_destroy(made);
        return status;
    }
    arguments.command.verb = KVF_DO_PUT;
    arguments.command.flags |=
        (arguments.no_wait ? 0 : KVF_WAITS) |
        (store->request_count >= KVF_STORE_MAX_IN_FLIGHT ? KVF_LEAVES_OUT : 0);
    kvf_ticket_admit(made);
    status = run(self, arguments.command);
    if (status != KVF_OK) {
        give_up(self, status);
    }
    return kvf_ticket_hand_out(made, status != KVF_OK && !self->has_begun, ticket);
}

kvf_status kvf_store_put(kvf_store *store, const kvf_key *keys, const kvf_items *src,
                         const kvf_copy_options *options, kvf_store_ticket **ticket)
{
    return kvf_store_put_with(store, keys, src, NULL, options, ticket);
}
