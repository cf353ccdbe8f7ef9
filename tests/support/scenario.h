/* Seeded random copies, each tried on every route and compared with the reference copy. */
#ifndef KVF_SUPPORT_SCENARIO_H
#define KVF_SUPPORT_SCENARIO_H

#include "support/model.h"

typedef struct scenario {
    uint64_t rounds;
    uint64_t salt;   /* gives each test cases of its own */
    bool with_files; /* one side, at least, is in a file */
    kvf_io io;
} scenario;

/* Without a device, they keep to pageable memory and files. */
void run_random_pools(scenario plan);
void run_random_spans(scenario plan);

#endif
