/* Threads drive one store against a dictionary. Each owns some keys, which it puts, deletes and
 * puts again with other bytes, and it reads the keys of all. */
#include "store/support.h"

#include <pthread.h>
#include <stdio.h>

enum { THREADS = 4, OWNED = 24, KEYS = THREADS * OWNED, MOST = 8, WORDS = 75, UNTOUCHED = 7 };

static const kvf_plane planes[] = {{.segment_bytes = 132}, {.segment_bytes = WORDS * 8 - 132}};

typedef struct rows {
    kvf_pool pool;
    uint64_t (*words)[WORDS];
} rows;

typedef struct driver {
    pthread_t thread;
    kvf_store *store;
    bool lossless; /* no block is ever evicted from the last tier */
    uint32_t index;
    uint64_t chance, hits, misses;
    uint64_t versions[OWNED];
    bool present[OWNED];
    rows source, target;
    kvf_store_ticket *put; /* the latest, which may still read `source` */
    char failure[512];
} driver;

typedef struct batch {
    uint64_t count, numbers[MOST];
    kvf_key keys[MOST];
    int32_t ids[MOST];
} batch;

#define expect(self, condition) note(self, condition, #condition)

static void note(driver *self, bool holds, const char *condition)
{
    if (!holds && self->failure[0] == '\0') {
        snprintf(self->failure, sizeof self->failure, "not %s (%s)", condition, kvf_last_error());
    }
}

static uint64_t draw(driver *self, uint64_t limit)
{
    return mix(self->chance++) % limit;
}

static uint64_t word_of(uint64_t number, uint64_t version, uint64_t at)
{
    return at == 0 ? version : mix(number << 40 | version << 8 | at);
}

static bool owns(const driver *self, uint64_t number)
{
    return number / OWNED == self->index;
}

static batch draw_batch(driver *self, bool own)
{
    batch drawn = {.count = 1 + draw(self, MOST)};
    for (uint64_t i = 0, turn = draw(self, MOST); i < drawn.count; i++) {
        drawn.numbers[i] = own ? self->index * OWNED + draw(self, OWNED) : draw(self, KEYS);
        drawn.keys[i] = key_of(drawn.numbers[i]);
        drawn.ids[i] = (int32_t)((i * 3 + turn) % MOST);
    }
    return drawn;
}

static kvf_items items_of(const rows *side, const batch *drawn)
{
    return (kvf_items){sizeof(kvf_items), side->pool, drawn->ids, drawn->count,
                       .id_type = KVF_INT32};
}

static void put_some(driver *self)
{
    expect(self, finish(self->put) == KVF_OK);
    self->put = NULL;
    batch drawn = draw_batch(self, true);
    for (uint64_t i = 0; i < drawn.count; i++) {
        uint64_t number = drawn.numbers[i];
        self->present[number % OWNED] = true;
        for (uint64_t at = 0; at < WORDS; at++) {
            self->source.words[drawn.ids[i]][at] =
                word_of(number, self->versions[number % OWNED], at);
        }
    }
    kvf_items src = items_of(&self->source, &drawn);
    expect(self, kvf_store_put(self->store, drawn.keys, &src, NULL, &self->put) == KVF_OK);
}

static void check_row(driver *self, uint64_t number, const uint64_t *row, bool hit)
{
    for (uint64_t at = 0; at < WORDS; at++) {
        expect(self, row[at] == (hit ? word_of(number, row[0], at) : UNTOUCHED));
    }
    if (owns(self, number)) {
        bool present = self->present[number % OWNED];
        expect(self, hit ? present && row[0] == self->versions[number % OWNED]
                         : !present || !self->lossless);
    }
    self->hits += hit;
    self->misses += !hit;
}

static void get_some(driver *self)
{
    batch drawn = draw_batch(self, draw(self, 2) == 0);
    for (uint64_t at = 0; at < MOST * WORDS; at++) {
        self->target.words[at / WORDS][at % WORDS] = UNTOUCHED;
    }
    kvf_items dst = items_of(&self->target, &drawn);
    kvf_store_ticket *ticket = NULL;
    kvf_ticket_info info = {.size = sizeof info};
    expect(self, kvf_store_get(self->store, drawn.keys, &dst, NULL, &ticket) == KVF_OK);
    kvf_status status = kvf_store_ticket_wait(ticket, PATIENCE);
    expect(self, kvf_store_ticket_query(ticket, &info) == KVF_OK);
    expect(self, status == (info.failed_count > 0 ? KVF_ERROR_MISS : KVF_OK));
    for (uint64_t i = 0, next = 0; i < drawn.count; i++) {
        bool failed = next < info.failed_count && info.failed[next] == i;
        next += failed;
        check_row(self, drawn.numbers[i], self->target.words[drawn.ids[i]], !failed);
    }
    kvf_store_ticket_release(ticket);
}

static void look_some_up(driver *self)
{
    batch drawn = draw_batch(self, true);
    uint64_t leading = 0;
    uint64_t hits = UINT64_MAX;
    while (leading < drawn.count && self->present[drawn.numbers[leading] % OWNED]) {
        leading++;
    }
    expect(self, kvf_store_lookup(self->store, drawn.keys, drawn.count, &hits) == KVF_OK);
    expect(self, self->lossless ? hits == leading : hits <= leading);
}

static void delete_some(driver *self)
{
    batch drawn = draw_batch(self, true);
    expect(self, kvf_store_delete(self->store, drawn.keys, drawn.count) == KVF_OK);
    for (uint64_t i = 0; i < drawn.count; i++) {
        self->present[drawn.numbers[i] % OWNED] = false;
        self->versions[drawn.numbers[i] % OWNED]++;
    }
}

static void *drive(void *state)
{
    static void (*const actions[])(driver *) = {put_some, put_some,     get_some,   get_some,
                                                get_some, look_some_up, delete_some};
    driver *self = state;
    for (uint64_t round = 0; round < rig.rounds && self->failure[0] == '\0'; round++) {
        actions[draw(self, COUNT_OF(actions))](self);
        expect(self, draw(self, 200) != 0 || flush_store(self->store) == KVF_OK);
    }
    expect(self, finish(self->put) == KVF_OK);
    self->put = NULL;
    return NULL;
}

static rows new_rows(void)
{
    kvf_pool_desc desc = {sizeof desc, KVF_HOST, .items = MOST, .planes = planes, .plane_count = 2};
    kvf_pool_info info = {.size = sizeof info};
    rows made = {0};
    assert_ok(kvf_pool_create(rig.context, &desc, &made.pool));
    assert_ok(kvf_pool_query(rig.context, made.pool, &info));
    made.words = (void *)(uintptr_t)info.planes[0].base;
    return made;
}

static void drive_together(driver *drivers, const kvf_store_desc *desc, tiers shape)
{
    kvf_store *store = NULL;
    assert_ok(kvf_store_open(rig.context, desc, &store));
    for (driver *next = drivers; next < drivers + THREADS; next++) {
        next->store = store;
        assert_int_equal(pthread_create(&next->thread, NULL, drive, next), 0);
    }
    for (driver *next = drivers; next < drivers + THREADS; next++) {
        pthread_join(next->thread, NULL);
    }
    for (driver *next = drivers; next < drivers + THREADS; next++) {
        require(next->failure[0] == '\0', "%s", next->failure);
        assert_true(next->hits > 0 && next->misses > 0);
    }
    assert_true(store_counter(store, "host_blocks") <= shape.host);
    assert_true(store_counter(store, "disk_blocks") <= shape.disk);
    assert_int_equal(store_counter(store, "damaged") + store_counter(store, "remote_errors"), 0);
    assert_ok(kvf_store_close(store));
}

/* The store is opened twice, and the dictionary holds across the restart. */
static void run_model(tiers shape, bool lossless)
{
    describe_case("host %d, disk %d", (int)shape.host, (int)shape.disk);
    kvf_store_desc desc = store_desc(shape, planes, COUNT_OF(planes));
    driver *drivers = scratch(THREADS * sizeof *drivers);
    for (uint32_t i = 0; i < THREADS; i++) {
        drivers[i] = (driver){.lossless = lossless,
                              .index = i,
                              .chance = mix(rig.seed * THREADS + i),
                              .source = new_rows(),
                              .target = new_rows()};
    }
    drive_together(drivers, &desc, shape);
    if (shape.disk > 0 || shape.remote) {
        drive_together(drivers, &desc, shape);
    }
}

/* A deleted block holds its slot while it is in flight, hence the room to spare. */
TEST(with_room_for_all_a_store_is_a_dictionary)
{
    run_model((tiers){.host = 4 * KEYS}, true);
    run_model((tiers){.host = 1, .disk = 4 * KEYS}, true);
    run_model((tiers){.host = 20, .disk = 4 * KEYS}, true);
    run_model((tiers){.disk = 4 * KEYS}, true);
}

TEST(with_a_server_below_it_is_one_too)
{
    run_model((tiers){.remote = true}, true);
    run_model((tiers){.host = 5, .disk = 12, .remote = true}, true);
}

TEST(with_little_room_it_gives_the_right_bytes_or_a_miss)
{
    run_model((tiers){.host = 12}, false);
    run_model((tiers){.host = 3, .disk = 20}, false);
    run_model((tiers){.host = 30, .disk = 2}, false);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(with_room_for_all_a_store_is_a_dictionary),
        CASE(with_a_server_below_it_is_one_too),
        CASE(with_little_room_it_gives_the_right_bytes_or_a_miss),
    };
    return run_suite("store_model", NO_DRIVER, tests, COUNT_OF(tests));
}
