#include "soak/relay.h"

#include "store/support.h"
#include "support/layout.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_STATIONS = 6, MAX_PLANES = 4, MAX_ITEMS = 400, SPARE_ITEMS = 3, MAX_TRIES = 2000 };
enum { BLANK = 0xa5 };

typedef struct station {
    kvf_pool pool;
    kvf_place place;
    bool has_spans; /* its items can be named by address too */
    bool lent_spans;
    kvf_plane planes[MAX_PLANES];
    int64_t *ids; /* of each position */
} station;

struct relay {
    buffer *memory[MAX_STATIONS], *pinned_ids;
    const char *paths[MAX_STATIONS][2];
    void *own_stream;
    uint8_t *expected;

    soak_site *site;
    kvf_context *context;
    kvf_pool shelf; /* the latest that it knows of, which may be closed by now */
    void *stream;
    bool has_own_context, has_blocks, may_drop;
    uint32_t planes, station_count, ticket_count;
    uint64_t bytes, count, first_number;
    station stations[MAX_STATIONS];
    kvf_ticket *tickets[MAX_STATIONS * MAX_PLANES];
    bool lost[MAX_ITEMS], any_lost; /* reported as failed, so their bytes are unspecified */
    char story[1024];
};

soak_tally tally;

#define TELL(run, ...)                                                                             \
    snprintf((run)->story + strlen((run)->story), sizeof(run)->story - strlen((run)->story),       \
             __VA_ARGS__)

static void insist_at(const relay *run, int line, bool holds, const char *rule)
{
    if (!holds) {
        fprintf(stderr, "%s:%d: not true: %s\n  last error: %s\n  in: seed %llu, %s\n", __FILE__,
                line, rule, kvf_last_error(), (unsigned long long)rig.seed, run->story);
        abort();
    }
}
#define insist(run, condition) insist_at(run, __LINE__, condition, #condition)

/* Two items in three have the narrow exponents of real BF16 values, and so shrink when packed. */
__attribute__((no_sanitize("address", "thread", "undefined"))) void
write_item(uint8_t *into, uint64_t number, uint32_t plane, uint64_t bytes)
{
    uint64_t salt = mix(number * MAX_PLANES + plane + 1);
    for (uint64_t i = 0; i < bytes; i++) {
        uint8_t byte = (uint8_t)(((salt + i) * 0x9e3779b97f4a7c15u ^ salt) * salt >> 48);
        into[i] = i % 2 == 1 && number % 3 != 0 ? (byte & 0x81) | 0x3c : byte;
    }
}

relay *relay_new(uint64_t index)
{
    uint64_t capacity = rig.is_fake ? 2 * MIB : 24 * MIB;
    relay *run = scratch(sizeof *run);
    for (uint64_t i = 0; i < MAX_STATIONS; i++) {
        bool is_end = i == 0 || i == MAX_STATIONS - 1;
        memory_kind kind = (memory_kind)((index + i) % ON_DEVICE);
        run->memory[i] = buffer_reserve(!is_end && i % 2 == 1 ? ON_DEVICE : kind, capacity);
        run->paths[i][0] = new_path();
        run->paths[i][1] = new_path();
    }
    run->pinned_ids =
        buffer_reserve(PINNED, sizeof(int64_t[MAX_STATIONS][MAX_ITEMS + SPARE_ITEMS]));
    run->own_stream = new_stream(index % 4 == 0 ? 0 : KVF_CU_STREAM_NON_BLOCKING);
    run->expected = scratch(capacity);
    return run;
}

static bool is_injected(const relay *run, kvf_status status)
{
    return run->site->faulty && (status == KVF_ERROR_NO_MEMORY || status == KVF_ERROR_DRIVER ||
                                 status == KVF_ERROR_IO || status == KVF_ERROR_UNAVAILABLE);
}

/* A refusal moves no byte and leaves nothing behind, so the call can simply be made again. */
static bool try_again(const relay *run, kvf_status status, int *tries)
{
    if (status != KVF_OK) {
        insist(run, is_injected(run, status) && kvf_last_error()[0] != '\0');
        insist(run, ++*tries < MAX_TRIES);
        tally.refusals++;
    }
    return status != KVF_OK;
}
#define RETRY(run, call)                                                                           \
    for (int tries = 0; try_again(run, call, &tries);) {                                           \
    }

/* ---- Stations ---- */

static uint64_t items_of(const relay *run)
{
    return run->count + SPARE_ITEMS;
}

static uint64_t address_of(const station *at, uint32_t plane, uint64_t position)
{
    return at->planes[plane].base + (uint64_t)at->ids[position] * at->planes[plane].item_stride;
}

static void wrap_station(relay *run, station *at, const buffer *memory)
{
    bool by_plane = one_in(2);
    for (uint32_t i = 0; i < run->planes; i++) {
        at->planes[i] = (kvf_plane){.base = memory->address + GUARD_BYTES +
                                            i * run->bytes * (by_plane ? items_of(run) : 1),
                                    .item_stride = run->bytes * (by_plane ? 1 : run->planes),
                                    .segment_bytes = run->bytes};
    }
    at->place = place_of(memory->kind);
    at->has_spans = true;
    bool pins = at->place == KVF_HOST && one_in(3);
    kvf_pool_desc desc = {sizeof desc,
                          at->place,
                          .items = items_of(run),
                          .planes = at->planes,
                          .plane_count = run->planes,
                          .flags = pins ? KVF_POOL_PIN : 0};
    TELL(run, " [%s%s]", kind_name(memory->kind), pins ? ", pin" : "");
    RETRY(run, kvf_pool_wrap(run->context, &desc, &at->pool));
}

static void create_station(relay *run, station *at, const char *const *paths)
{
    static const uint32_t file_flags[] = {0, KVF_POOL_BUFFERED, KVF_POOL_DIRECT};
    at->place = run->stream != NULL && one_in(2) ? KVF_DEVICE : one_in(2) ? KVF_HOST : KVF_FILE;
    for (uint32_t i = 0; i < run->planes; i++) {
        at->planes[i] = (kvf_plane){.base = i * run->bytes,
                                    .item_stride = run->planes * run->bytes,
                                    .segment_bytes = run->bytes};
    }
    kvf_pool_desc desc = {sizeof desc, at->place, .items = items_of(run), .planes = at->planes,
                          .plane_count = run->planes};
    if (at->place == KVF_FILE) {
        desc.paths = paths;
        desc.path_count = (uint32_t)random_between(1, 2);
        desc.flags = RANDOM_OF(file_flags);
    } else if (at->place == KVF_HOST && one_in(3)) {
        desc.flags = KVF_POOL_GROW;
        desc.initial_items = 1;
    }
    if (at->place != KVF_DEVICE && run->bytes % 2 == 0 && one_in(2)) {
        desc.packed = KVF_PACKING_BF16;
        tally.packed_pools++;
    }
    at->has_spans = desc.packed == KVF_PACKING_NONE && desc.path_count <= 1;
    TELL(run, " [created in place %d, flags %u, packing %d]", at->place, desc.flags, desc.packed);
    RETRY(run, kvf_pool_create(run->context, &desc, &at->pool));
    kvf_pool_info info = {.size = sizeof info};
    insist(run, kvf_pool_query(run->context, at->pool, &info) == KVF_OK);
    memcpy(at->planes, info.planes, run->planes * sizeof *info.planes);
}

static void open_station(relay *run, uint32_t index)
{
    station *at = &run->stations[index];
    *at = (station){.ids = (int64_t *)run->pinned_ids->address + index * (MAX_ITEMS + SPARE_ITEMS)};
    random_order(at->ids, items_of(run));
    bool is_last = index == run->station_count - 1;
    const buffer *memory = run->memory[is_last ? MAX_STATIONS - 1 : index];
    if (index == 0 && run->has_blocks && one_in(2)) {
        TELL(run, " [shelf]");
        for (uint64_t i = 0; i < run->count; i++) {
            at->ids[i] = (int64_t)(run->first_number + i);
        }
    } else if (index == 0) {
        wrap_station(run, at, memory);
        for (uint64_t i = 0; i < run->count * run->planes; i++) {
            write_item((uint8_t *)address_of(at, i % run->planes, i / run->planes),
                       run->first_number + i / run->planes, i % run->planes, run->bytes);
        }
    } else if (is_last) {
        memset((void *)memory->address, BLANK,
               items_of(run) * run->planes * run->bytes + 2 * GUARD_BYTES);
        wrap_station(run, at, memory);
    } else if (one_in(3) && (run->stream != NULL || memory->kind != ON_DEVICE)) {
        wrap_station(run, at, memory);
    } else {
        create_station(run, at, run->paths[index]);
    }
}

/* ---- Copies ---- */

static void note_losses(relay *run, const kvf_ticket_info *info)
{
    insist(run, (info->status != KVF_OK) == (info->failed_count != 0));
    for (uint64_t i = 0; i < info->failed_count; i++) {
        insist(run, info->failed[i] < run->count);
        run->lost[info->failed[i]] = run->any_lost = true;
    }
}

static void read_tickets(relay *run)
{
    for (uint32_t i = 0; i < run->ticket_count; i++) {
        kvf_status status = kvf_ticket_wait(run->tickets[i], 3 * PATIENCE);
        insist(run, status == KVF_OK || is_injected(run, status) ||
                        (status == KVF_ERROR_DAMAGED && run->site->faulty &&
                         (run->any_lost || run->may_drop)));
        kvf_ticket_info info = {.size = sizeof info};
        RETRY(run, kvf_ticket_query(run->tickets[i], &info));
        note_losses(run, &info);
        tally.routes[info.route]++;
        kvf_ticket_release(run->tickets[i]);
    }
    run->ticket_count = 0;
}

/* A pool waits for its copies, but knows nothing of spans over its memory. */
static void close_station(relay *run, station *at)
{
    if (at->lent_spans) {
        read_tickets(run);
    }
    insist(run, at->pool == 0 || kvf_pool_close(run->context, at->pool) == KVF_OK);
    at->pool = 0;
}

static kvf_items items_at(const relay *run, const station *at)
{
    return (kvf_items){sizeof(kvf_items), at->pool != 0 ? at->pool : run->shelf, at->ids,
                       .count = run->count};
}

static kvf_status copy_spans(const relay *run, uint32_t to, uint32_t plane,
                             const kvf_copy_options *options, kvf_ticket **ticket)
{
    uint64_t starts[2][MAX_ITEMS];
    uint64_t bytes[MAX_ITEMS];
    int32_t fds[2][MAX_ITEMS];
    kvf_spans sides[2];
    for (uint32_t side = 0; side < 2; side++) {
        const station *at = &run->stations[to - side];
        int fd = at->place == KVF_FILE ? open(run->paths[to - side][0], O_RDWR | O_CLOEXEC) : -1;
        for (uint64_t i = 0; i == 0 || i < run->count; i++) {
            starts[side][i] = address_of(at, plane, i);
            fds[side][i] = fd;
            bytes[i] = run->bytes;
        }
        sides[side] =
            (kvf_spans){sizeof *sides, at->place, starts[side], fd >= 0 ? fds[side] : NULL};
    }
    kvf_status status =
        kvf_copy_spans(run->context, &sides[0], &sides[1], bytes, run->count, options, ticket);
    for (int side = 0; side < 2; side++) {
        insist(run, fds[side][0] < 0 || close(fds[side][0]) == 0);
    }
    tally.span_copies += status == KVF_OK;
    return status;
}

static kvf_status copy_items(relay *run, uint32_t to, uint32_t plane, uint32_t planes,
                             const kvf_copy_options *options, kvf_ticket **ticket)
{
    for (;;) {
        kvf_items sides[2];
        bool device_ids = false;
        for (uint32_t side = 0; side < 2; side++) {
            sides[side] = items_at(run, &run->stations[to - side]);
            sides[side].first_plane = plane;
            sides[side].plane_count = planes;
            sides[side].id_place = run->stream != NULL && one_in(6) ? KVF_DEVICE : KVF_HOST;
            device_ids |= sides[side].id_place == KVF_DEVICE;
        }
        kvf_status status = kvf_copy(run->context, &sides[0], &sides[1], options, ticket);
        tally.device_id_copies += status == KVF_OK && device_ids;
        if (status == KVF_ERROR_INVALID && run->stations[to - 1].pool == 0 &&
            run->shelf != run->site->shelf) {
            run->shelf = run->site->shelf;
            tally.closed_shelves++;
        } else if (status != KVF_ERROR_UNAVAILABLE || !device_ids) {
            return status;
        }
    }
}

/* What is forced may be declined; what the planner chooses may not. */
static kvf_status copy_planes(relay *run, uint32_t to, uint32_t plane, uint32_t planes,
                              bool by_spans, kvf_ticket **ticket)
{
    for (int forced = 4;; forced--) {
        kvf_copy_options options = {sizeof options, .stream = run->stream};
        if (forced > 0) {
            options.route = (kvf_route)random_between(KVF_ROUTE_AUTO, KVF_ROUTE_FILE);
            options.io =
                (kvf_io)random_between(KVF_IO_AUTO, rig.is_fake ? KVF_IO_CUFILE : KVF_IO_URING);
            options.max_blocks = (uint32_t)random_below(4);
            options.flags = one_in(8) ? KVF_COPY_NO_KERNELS : 0;
            options.flags |=
                run->stations[to].place == KVF_FILE && one_in(30) ? KVF_COPY_DURABLE : 0;
        }
        kvf_status status = by_spans ? copy_spans(run, to, plane, &options, ticket)
                                     : copy_items(run, to, plane, planes, &options, ticket);
        if (status != KVF_ERROR_UNAVAILABLE || forced == 0) {
            return status;
        }
    }
}

static void pass_by_copies(relay *run, uint32_t to)
{
    for (uint32_t plane = 0, planes; plane < run->planes; plane += planes) {
        planes = one_in(2) ? run->planes - plane : 1;
        station *dst = &run->stations[to];
        station *src = dst - 1;
        bool by_spans =
            dst->has_spans && src->has_spans && run->stream != NULL && planes == 1 && one_in(3);
        bool drops = run->may_drop && !by_spans && one_in(2);
        dst->lent_spans |= by_spans;
        src->lent_spans |= by_spans;
        kvf_ticket *ticket = NULL;
        RETRY(run,
              copy_planes(run, to, plane, planes, by_spans, drops && one_in(2) ? NULL : &ticket));
        kvf_ticket_info info = {.size = sizeof info};
        if (ticket != NULL && kvf_ticket_query(ticket, &info) == KVF_OK) {
            TELL(run, " %s/%s", kvf_route_name(info.route), kvf_io_name(info.io));
        }
        if (drops) {
            kvf_ticket_release(ticket);
            tally.dropped_tickets++;
        } else {
            run->tickets[run->ticket_count++] = ticket;
        }
    }
}

/* Other threads put, get, evict and delete the same keys meanwhile, so any block may be a miss. */
static void pass_by_store(relay *run, uint32_t to)
{
    kvf_store *store = run->site->store;
    kvf_key keys[BLOCK_NUMBERS];
    for (uint64_t i = 0; i < run->count; i++) {
        keys[i] = key_of(run->first_number + i);
    }
    TELL(run, " store");
    kvf_items src = items_at(run, &run->stations[to - 1]);
    kvf_items dst = items_at(run, &run->stations[to]);
    kvf_copy_options options = {sizeof options, .stream = run->stream};
    kvf_store_ticket *put = NULL;
    kvf_store_ticket *get = NULL;
    if (one_in(4)) {
        RETRY(run, kvf_store_delete(store, keys, random_between(1, run->count)));
    }
    RETRY(run, kvf_store_put(store, keys, &src, &options, &put));
    RETRY(run, kvf_store_get(store, keys, &dst, &options, &get));
    kvf_status status = kvf_store_ticket_wait(get, 3 * PATIENCE);
    insist(run, status == KVF_OK || status == KVF_ERROR_MISS || is_injected(run, status));
    kvf_ticket_info info = {.size = sizeof info};
    RETRY(run, kvf_store_ticket_query(get, &info));
    note_losses(run, &info);
    tally.store_hits += run->count - info.failed_count;
    kvf_store_ticket_release(get);
    status = finish(put);
    insist(run, status == KVF_OK || is_injected(run, status));
}

static void pass(relay *run, uint32_t to)
{
    bool by_store = run->has_blocks && run->stations[to - 1].pool != 0 && one_in(2);
    if (by_store && run->site->faulty) {
        read_tickets(run); /* a key must never get wrong bytes */
    }
    if (by_store && !run->any_lost) {
        pass_by_store(run, to);
    } else {
        pass_by_copies(run, to);
    }
}

/* ---- A whole relay ---- */

static void choose_items(relay *run)
{
    if (run->has_blocks) {
        run->planes = BLOCK_PLANES;
        run->bytes = BLOCK_PLANE_BYTES;
        run->count = random_size(1, 40);
        run->first_number = random_below(BLOCK_NUMBERS - run->count + 1);
        return;
    }
    uint64_t budget = (run->memory[0]->capacity - 2 * GUARD_BYTES) / (one_in(4) ? 1 : 16);
    run->planes = (uint32_t)random_between(1, MAX_PLANES);
    uint64_t room = budget / run->planes;
    static const uint64_t alignments[] = {1, 2, 16, 512, 4096};
    run->bytes = random_size(RANDOM_OF(alignments), room / (SPARE_ITEMS + 1));
    uint64_t most = room / run->bytes - SPARE_ITEMS;
    run->count = random_between(1, most < MAX_ITEMS ? most : MAX_ITEMS);
    run->first_number = random_below(UINT32_MAX);
}

void relay_start(relay *run, soak_site *site, uint64_t seed)
{
    seed_random(seed);
    void *const streams[] = {run->own_stream, run->own_stream, run->own_stream,
                             site->stream,    KVF_NULL_STREAM, NULL};
    run->site = site;
    run->context = site->context;
    run->shelf = site->shelf;
    run->stream = RANDOM_OF(streams);
    run->has_own_context = one_in(8);
    run->has_blocks = !run->has_own_context && one_in(3);
    /* In a shared context, nobody could tell whose copy an unread error belongs to. */
    run->may_drop = !site->faulty || (run->has_own_context && one_in(2));
    run->station_count = (uint32_t)random_between(3, MAX_STATIONS);
    run->any_lost = false;
    memset(run->lost, 0, sizeof run->lost);
    choose_items(run);
    snprintf(run->story, sizeof run->story,
             "relay %#llx%s, stream %p, %llu x %u x %llu bytes:", (unsigned long long)seed,
             site->faulty ? " with faults" : "", run->stream, (unsigned long long)run->count,
             run->planes, (unsigned long long)run->bytes);
    if (run->has_own_context) {
        RETRY(run, kvf_context_create(&site->settings, &run->context));
        tally.own_contexts++;
    }
    open_station(run, 0);
    for (uint32_t to = 1; to < run->station_count; to++) {
        open_station(run, to);
        pass(run, to);
        if (one_in(4)) {
            close_station(run, &run->stations[to - 1]);
            tally.early_closes++;
        }
    }
}

/* The spare items and the guards must still be blank. */
static void check_arrivals(relay *run)
{
    const station *last = &run->stations[run->station_count - 1];
    const uint8_t *actual = (const uint8_t *)run->memory[MAX_STATIONS - 1]->address;
    uint64_t bytes = items_of(run) * run->planes * run->bytes + 2 * GUARD_BYTES;
    memset(run->expected, BLANK, bytes);
    for (uint64_t position = 0; position < run->count; position++) {
        for (uint32_t plane = 0; plane < run->planes; plane++) {
            uint64_t offset = address_of(last, plane, position) - (uintptr_t)actual;
            if (run->lost[position]) {
                memcpy(run->expected + offset, actual + offset, run->bytes);
            } else {
                write_item(run->expected + offset, run->first_number + position, plane, run->bytes);
            }
        }
        ++*(run->lost[position] ? &tally.lost_items : &tally.exact_items);
    }
    insist(run, memcmp(actual, run->expected, bytes) == 0);
}

void relay_finish(relay *run)
{
    kvf_status unread = KVF_OK;
    if (run->has_own_context) {
        unread = kvf_context_close(run->context);
        insist(run, unread == KVF_OK || (run->may_drop && run->site->faulty));
    }
    for (uint64_t i = 0; i < run->count && unread != KVF_OK; i++) {
        run->lost[i] = run->any_lost = true;
    }
    bool is_open = !run->has_own_context && run->site->context != NULL;
    if (is_open) {
        close_station(run, &run->stations[run->station_count - 1]);
    }
    read_tickets(run);
    check_arrivals(run);
    for (uint32_t i = 0; i < run->station_count; i++) {
        if (is_open) {
            close_station(run, &run->stations[i]);
        }
        unlink(run->paths[i][0]);
        unlink(run->paths[i][1]);
    }
}
