/* Ways to carry out a request, and how they are timed. */
#ifndef KVF_CLI_BENCH_MEASURE_H
#define KVF_CLI_BENCH_MEASURE_H

#include "bench/request.h"

enum { MAX_REPEATS = 99 };

typedef struct method {
    const char *name;
    role role;
    /* Does the request once, and sets the result's times, or its state if it returns false. */
    bool (*run)(bench *b, const request *r, const struct method *m, result *timed);
    bool may_be_slow;   /* so it gets no more of the request than it moves in about 30 ms */
    bool unverified;    /* it does not leave the request's bytes in the destination */
    uint64_t most_runs; /* that one call may be given; 0: any number */
    uint64_t repeats;   /* 0: the user's choice */
    kvf_route route;
    kvf_io io;
    unsigned blocks;
    const char *engine;
} method;

/* A race with one contender. */
void measure(bench *b, const request *r, const method *m, result *measured);

/* The same, into a new result of the row. */
const result *measure_into(bench *b, const request *r, const method *m, row *into);

/* Starts a row's work: opens the request, and gives the library as the user asked for it. */
bool open_subject(bench *b, request *r, row *into, method *subject);

/* The same, and measures it alone. */
bool measure_subject(bench *b, request *r, row *into);

/* L: one large memcpy between the request's regions, timed as if it were of the request's size. */
extern const method one_memcpy;

/* GB/s of one large memcpy by the driver, measured once a run; NaN if that failed. */
double contiguous_rate(bench *b, kvf_place dst, kvf_place src);

double median(double *values, size_t count);

/* kvf_copy with the method's route and back end, from submit to the end of kvf_ticket_wait. */
bool run_kvferry(bench *b, const request *r, const method *m, result *timed);

/* The same, raising *peak_resident to the most memory that the process is seen to hold. */
bool watch_kvferry(bench *b, const request *r, const method *m, result *timed,
                   uint64_t *peak_resident);

kvf_copy_options copy_options(const bench *b, const request *r, const method *m);

/* Returns false, after giving the result the library's error, unless the status is KVF_OK. */
bool library_ok(kvf_status status, result *failure);

/* The baselines, written for this benchmark after the methods that serving engines use. */
extern const method memcpy_loop, batch_call, warp_kernel_2, warp_kernel_16, block_kernel, cpu_loop;

/* How many contiguous copies the request comes to, counted to just past the most in a batch. */
uint64_t count_runs(const bench *b, const request *r);

#endif
