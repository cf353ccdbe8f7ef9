/* Times several methods on one request. The speed of a link or a disk drifts by more than the gaps
 * that are measured, so they take turns, and each round has another go first. */
#ifndef KVF_CLI_BENCH_RACE_H
#define KVF_CLI_BENCH_RACE_H

#include "bench/measure.h"

typedef struct contender {
    const method *method;
    request request;
    result *result;
    uint64_t runs;
    double seconds[MAX_REPEATS], submit_seconds[MAX_REPEATS];
} contender;

typedef struct race {
    contender contenders[12]; /* the first is the subject */
    unsigned count;
    bool warm; /* a source file stays in the page cache */
} race;

/* The method and the result must outlive the race. */
void race_enter_as(race *all, const method *m, const request *r, result *measured);
void race_enter(race *all, row *into, const method *m, const request *r);

/* Warms each up, verifies its first timed run on a poisoned destination, and keeps its median. */
void run_race(bench *b, race *all, uint64_t rounds);

static inline uint64_t rounds_or(const bench *b, uint64_t usual)
{
    return b->options.repeats != 0 ? b->options.repeats : usual;
}

#endif
