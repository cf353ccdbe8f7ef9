/* Everything at once. In each epoch, threads run relays through one context and one store while the
 * main thread injects faults, forks and closes a pool under them; then it destroys the context with
 * their last relays in flight. KVF_TEST_SOAK_SECONDS sets how long epochs follow each other. */
#include "soak/relay.h"
#include "store/support.h"
#include "support/shortage.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 8, DEFAULT_SECONDS = 3, SECONDS_AN_EPOCH = 100, UNKNOWN_ERROR = 999 };

static const kvf_plane block[BLOCK_PLANES] = {{.segment_bytes = BLOCK_PLANE_BYTES},
                                              {.segment_bytes = BLOCK_PLANE_BYTES}};

/* ---- Faults. Relaxed, so that they give the thread sanitizer no order of their own. ---- */

static _Atomic uint64_t fault_odds, fault_draws;
static _Thread_local bool is_spared;

static bool strikes(void)
{
    uint64_t odds = atomic_load_explicit(&fault_odds, memory_order_relaxed);
    return odds != 0 && !is_spared &&
           mix(atomic_fetch_add_explicit(&fault_draws, 1, memory_order_relaxed)) % odds == 0;
}

bool runs_out(void)
{
    return strikes();
}

static ssize_t transfer(ssize_t (*call)(int, const struct iovec *, int, off_t), int fd,
                        const struct iovec *parts, int count, off_t offset)
{
    if (strikes()) {
        errno = offset % 3 == 0 ? EINTR : EIO;
        return -1;
    }
    return call(fd, parts, strikes() ? (count + 1) / 2 : count, offset);
}

WRAPPED(ssize_t, preadv64, (int fd, const struct iovec *parts, int count, off_t offset))
{
    return transfer(__real_preadv64, fd, parts, count, offset);
}

WRAPPED(ssize_t, pwritev64, (int fd, const struct iovec *parts, int count, off_t offset))
{
    return transfer(__real_pwritev64, fd, parts, count, offset);
}

/* ---- An epoch ---- */

static soak_site site;
static _Atomic bool is_ending;
static _Atomic uint64_t relays;

typedef struct runner {
    relay *run;
    uint64_t seed;
    pthread_t thread;
} runner;

static void *run_relays(void *argument)
{
    runner *self = argument;
    if (self->seed % 2 == 0) {
        extra.cuCtxSetCurrent(rig.primary); /* the other threads have no current device */
    }
    for (uint64_t turn = 0;; turn++) {
        relay_start(self->run, &site, mix(self->seed + turn));
        atomic_fetch_add_explicit(&relays, 1, memory_order_relaxed);
        if (is_ending) {
            return NULL;
        }
        relay_finish(self->run);
    }
}

static void replace_shelf(void)
{
    kvf_pool_desc desc = {sizeof desc, KVF_HOST, .items = BLOCK_NUMBERS, .planes = block,
                          .plane_count = BLOCK_PLANES};
    kvf_pool_info info = {.size = sizeof info};
    kvf_pool shelf = 0;
    kvf_status status = kvf_pool_create(site.context, &desc, &shelf);
    if (status == KVF_ERROR_DRIVER && site.faulty && site.shelf != 0) {
        return;
    }
    assert_ok(status);
    assert_ok(kvf_pool_query(site.context, shelf, &info));
    for (uint32_t i = 0; i < BLOCK_NUMBERS * BLOCK_PLANES; i++) {
        write_item((uint8_t *)info.planes[0].base + i * BLOCK_PLANE_BYTES, i / BLOCK_PLANES,
                   i % BLOCK_PLANES, BLOCK_PLANE_BYTES);
    }
    shelf = atomic_exchange(&site.shelf, shelf);
    assert_ok(shelf != 0 ? kvf_pool_close(site.context, shelf) : KVF_OK);
}

/* Whatever locks the other threads held at the fork, the child must be refused and not hang. */
static void fork_once(void)
{
    pid_t child = fork();
    if (child == 0) {
        alarm(SECONDS_AN_EPOCH / 2);
        _exit(kvf_store_close(site.store) != KVF_ERROR_FORKED ||
              kvf_pool_close(site.context, site.shelf) != KVF_ERROR_FORKED ||
              kvf_context_close(site.context) != KVF_ERROR_FORKED);
    }
    int outcome = -1;
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_int_equal(outcome, 0);
}

static void meddle(void)
{
    if (site.faulty && rig.is_fake) {
        fake.fail_call(NULL, (int64_t)random_between(1, 60), (int64_t)random_between(1, 2),
                       UNKNOWN_ERROR);
    }
    if (one_in(8)) {
        replace_shelf();
    }
    if (one_in(60)) {
        fork_once();
    }
    kvf_status status = kvf_context_synchronize(site.context, (int64_t)random_below(MILLISECOND));
    assert_status(status, status == KVF_PENDING ? KVF_PENDING : KVF_OK);
    sleep_ms(2);
}

static void open_site(const kvf_store_desc *store, bool faulty)
{
    static const uint64_t sizes[] = {MIB, MIB, 3 * MIB, 16 * MIB};
    site.settings = (kvf_context_desc){.size = sizeof site.settings,
                                       .accelerator = KVF_ACCELERATOR_CUDA,
                                       .flags = (uint32_t)random_below(4),
                                       .cpu_threads = (uint32_t)random_between(1, 4),
                                       .device_staging_bytes = RANDOM_OF(sizes),
                                       .host_staging_bytes = RANDOM_OF(sizes),
                                       .pin_chunk_bytes = RANDOM_OF(sizes) / 4,
                                       .favor = (kvf_favor)random_below(KVF_FAVOR_MODEL + 1)};
    site.faulty = faulty;
    site.shelf = 0;
    if (rig.is_fake) {
        fake.set("jitter_us", one_in(2) ? 100 : 0);
        fake.set("queue_depth", one_in(4) ? 8 : 1021);
        fake.set("aliases", one_in(3));
    }
    assert_ok(kvf_context_create(&site.settings, &site.context));
    assert_ok(kvf_store_open(site.context, store, &site.store));
    replace_shelf();
}

static void run_epoch(runner *runners, const kvf_store_desc *store, bool faulty)
{
    open_site(store, faulty);
    is_ending = false;
    uint64_t enough = relays + random_between(THREADS, 4 * THREADS);
    for (int i = 0; i < THREADS; i++) {
        runners[i].seed = random_below(UINT64_MAX);
        runners[i].thread = spawn(run_relays, &runners[i]);
    }
    fault_odds = faulty ? random_between(30, 300) : 0;
    fork_once();
    while (atomic_load_explicit(&relays, memory_order_relaxed) < enough) {
        meddle();
    }
    is_ending = true;
    for (int i = 0; i < THREADS; i++) {
        pthread_join(runners[i].thread, NULL);
    }
    kvf_status status = kvf_store_close(site.store);
    assert_ok(faulty ? KVF_OK : status);
    assert_ok(kvf_context_close(site.context));
    site.context = NULL;
    for (int i = 0; i < THREADS; i++) {
        relay_finish(runners[i].run);
    }
    fault_odds = 0;
    if (rig.is_fake) {
        fake.fail_call(NULL, 1, 0, 0);
    }
}

/* ---- What must return to its start ---- */

typedef struct holdings {
    int64_t heap_bytes, pages, descriptors, driver_resources;
} holdings;

static holdings held(void)
{
    return (holdings){heap_bytes(), mapped_pages, open_descriptors(),
                      rig.is_fake ? fake.get("resources") : 0};
}

/* The C library keeps a little for each thread that it has had, and the real driver keeps what it
 * likes, so those get some room. AddressSanitizer finds the smallest leak. */
static void assert_returned(holdings start)
{
    await(library_threads() == 0);
    holdings now = held();
    assert_int_equal(now.pages, start.pages);
    assert_int_equal(now.driver_resources, start.driver_resources);
    assert_in_range(now.descriptors, 0, start.descriptors + (rig.is_fake ? 0 : 32));
    assert_in_range(now.heap_bytes, 0, start.heap_bytes + (rig.is_fake ? MIB : 256 * MIB));
}

static bool has_seen_everything(bool has_kernels)
{
    bool seen = tally.exact_items > tally.lost_items && tally.lost_items > 0 &&
                tally.refusals > 0 && tally.dropped_tickets > 0 && tally.early_closes > 0 &&
                tally.own_contexts > 0 && tally.store_hits > 0 && tally.packed_pools > 0 &&
                tally.span_copies > 0 && tally.device_id_copies > 0;
    for (kvf_route route = KVF_ROUTE_DMA; route <= KVF_ROUTE_FILE; route++) {
        bool is_kernel = route == KVF_ROUTE_STAGED || route == KVF_ROUTE_KERNEL;
        seen &= tally.routes[route] > 0 || (is_kernel && !has_kernels);
    }
    return seen;
}

static void report(uint64_t epochs)
{
    printf("note: %llu epochs, %llu relays", (unsigned long long)epochs,
           (unsigned long long)relays);
#define PRINT_EVENT(name) printf(", %llu " #name, (unsigned long long)tally.name);
    SOAK_EVENTS(PRINT_EVENT)
#undef PRINT_EVENT
    printf("\n");
}

/* cmocka answers a crash with a jump to the main thread's stack, which would hide its cause. */
static struct sigaction first_crash_handler;

TEST(all_routes_and_tiers_at_once_lose_no_byte_and_leave_nothing_behind)
{
    sigaction(SIGSEGV, &first_crash_handler, NULL);
    const char *setting = getenv("KVF_TEST_SOAK_SECONDS");
    time_t end = time(NULL) + (setting != NULL ? strtol(setting, NULL, 10) : DEFAULT_SECONDS);
    bool has_kernels = context_info().no_kernels == NULL;
    assert_ok(destroy_context());
    is_spared = true;
    /* A machine with a GPU may have no server to start. */
    bool remote = rig.is_fake || getenv("KVF_TEST_SERVER") != NULL;
    const kvf_store_desc stores[] = {
        store_desc((tiers){.host = 24, .disk = 60, .remote = remote}, block, BLOCK_PLANES),
        store_desc((tiers){.disk = 120}, block, BLOCK_PLANES),
        store_desc((tiers){.host = 50, .disk = 80, .packed = KVF_PACKING_BF16}, block,
                   BLOCK_PLANES)};
    runner runners[THREADS];
    for (uint64_t i = 0; i < THREADS; i++) {
        runners[i].run = relay_new(i);
    }
    site.stream = rig.stream;
    holdings start = held();
    uint64_t epoch = 0;
    for (; time(NULL) < end || epoch < COUNT_OF(stores) || !has_seen_everything(has_kernels);
         epoch++) {
        describe_case("seed %llu, epoch %llu", (unsigned long long)rig.seed,
                      (unsigned long long)epoch);
        require(time(NULL) < end || epoch < 40, "some routes or events never come about");
        alarm(SECONDS_AN_EPOCH);
        seed_random(mix(rig.seed) + epoch);
        run_epoch(runners, &stores[epoch % COUNT_OF(stores)], epoch % 2 == 1);
        if (epoch == 0 && !rig.is_fake) {
            start.descriptors = open_descriptors(); /* the driver opens some at first use */
        }
        assert_returned(start);
    }
    report(epoch);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(all_routes_and_tiers_at_once_lose_no_byte_and_leave_nothing_behind),
    };
    sigaction(SIGSEGV, NULL, &first_crash_handler);
    setenv("CMOCKA_TEST_ABORT", "1", true); /* other threads use the stack that a failure unwinds */
    return run_suite("soak", ANY_DRIVER, tests, COUNT_OF(tests));
}
