/* The benchmark's files. They live in a new directory, which goes when the program does. */
#ifndef KVF_CLI_BENCH_SCRATCH_H
#define KVF_CLI_BENCH_SCRATCH_H

#include "bench/bench.h"

/* These set errno when they return false. */
bool scratch_is_usable(const char *parent);
bool scratch_create(const char *parent);

/* Opens a new, empty file. */
bool scratch_open(region *file);
void scratch_close(region *file);

/* Safe in a signal handler, and when there is nothing to remove. */
void scratch_remove(void);

#endif
