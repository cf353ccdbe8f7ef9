#include "bench/race.h"

#include <fcntl.h>

enum { FIRST_PROBE_PIECES = 256, FILE_WARM_UP_ITEMS = 32, ROUNDS_FOR_ALL = 3 };

static const double slow_seconds = 0.030;
static const double out_of_the_running = 1.25;

void race_enter_as(race *all, const method *m, const request *r, result *measured)
{
    all->contenders[all->count++] = (contender){.method = m, .request = *r, .result = measured};
}

void race_enter(race *all, row *into, const method *m, const request *r)
{
    race_enter_as(all, m, r,
                  m->role == SUBJECT ? &into->results[0] : row_result(into, m->name, m->role));
}

/* Shortens the request to what the method moves in the time allowed, which also warms it up. */
static bool fit_prefix(bench *b, request *r, const method *m, result *timed)
{
    uint64_t most = r->pieces.count;
    if (m->most_runs != 0 && count_runs(b, r) > m->most_runs) {
        most = larger(smaller(m->most_runs / r->pieces.planes, most), 1);
    }
    r->pieces.count = (uint32_t)smaller(larger(FIRST_PROBE_PIECES / r->pieces.planes, 1), most);
    if (!m->run(b, r, m, timed)) { /* a first call pays for set-up, so it predicts nothing */
        return false;
    }
    for (;;) {
        if (!m->run(b, r, m, timed)) {
            return false;
        }
        const uint64_t count = r->pieces.count;
        const uint64_t fits = (uint64_t)((double)count * slow_seconds / timed->seconds);
        if (count == most || timed->seconds > slow_seconds / 6) {
            r->pieces.count = (uint32_t)(fits >= most ? most : larger(fits * 3 / 4, count));
            return true;
        }
        r->pieces.count = (uint32_t)smaller(smaller(count * 16, fits / 2), most);
    }
}

static void warm_up(bench *b, const race *all, contender *c)
{
    const method *m = c->method;
    const bool on_disk = request_touches(&c->request, KVF_FILE);
    request start = c->request;
    if (on_disk && !all->warm) {
        start.pieces.count = (uint32_t)smaller(start.pieces.count, FILE_WARM_UP_ITEMS);
    }
    if (m->may_be_slow && !on_disk) {
        fit_prefix(b, &c->request, m, c->result);
    } else if (!on_disk || !m->unverified) {
        m->run(b, &start, m, c->result);
    }
}

static double fastest(const contender *c)
{
    double seconds = c->seconds[0];
    for (uint64_t i = 1; i < c->runs; i++) {
        seconds = c->seconds[i] < seconds ? c->seconds[i] : seconds;
    }
    return seconds / (double)request_bytes(&c->request);
}

/* Further rounds could not bring it near the subject. */
static bool is_beaten(const race *all, const contender *c)
{
    return c->runs >= ROUNDS_FOR_ALL && !request_touches(&c->request, KVF_FILE) &&
           fastest(c) > out_of_the_running * fastest(&all->contenders[0]);
}

static void run_turn(bench *b, const race *all, contender *c)
{
    const request *r = &c->request;
    const method *m = c->method;
    const bool checked = !m->unverified && c->runs == 0;
    if (c->result->state != MEASURED || is_beaten(all, c) ||
        (checked && !check(b, r, CHECK_POISON, c->result))) {
        return;
    }
    if (r->src.region.place == KVF_FILE && !all->warm) {
        posix_fadvise(r->src.region.fd, 0, 0, POSIX_FADV_DONTNEED);
    }
    if (m->run(b, r, m, c->result) && checked) {
        c->result->verified = check(b, r, CHECK_VERIFY, c->result);
    }
    c->seconds[c->runs] = c->result->seconds;
    c->submit_seconds[c->runs++] = c->result->submit_seconds;
}

void run_race(bench *b, race *all, uint64_t rounds)
{
    contender *end = all->contenders + all->count;
    for (contender *c = all->contenders; c < end; c++) {
        if (c->result->state == MEASURED) {
            warm_up(b, all, c);
        }
    }
    for (uint64_t round = 0; round < rounds; round++) {
        for (unsigned i = 0; i < all->count; i++) {
            run_turn(b, all, &all->contenders[(i + round) % all->count]);
        }
    }
    for (contender *c = all->contenders; c < end; c++) {
        if (c->result->state == MEASURED) {
            const bool moves_request = !c->method->unverified || c->method->engine != NULL;
            c->result->seconds = median(c->seconds, c->runs);
            c->result->submit_seconds = median(c->submit_seconds, c->runs);
            c->result->bytes = moves_request ? request_bytes(&c->request) : 0;
            c->result->prefix = c->request.pieces.count < c->request.id_count;
        }
    }
}
