/* What copies to and from a file are compared with. */
#ifndef KVF_CLI_BENCH_FILE_BASELINES_H
#define KVF_CLI_BENCH_FILE_BASELINES_H

#include "bench/measure.h"

/* One buffered pread an item, on one thread. */
extern const method pread_loop;

/* The library told to use cuFile, which gets one stream call for each run of items. */
extern const method cufile_calls;

/* fio on the request's file: direct, depth 64, as many random items of the same size. The last
 * registers its buffers; the others take their page faults while they are timed. */
extern const method fio_libaio, fio_uring, fio_fixed;

#endif
