/* The hit rate of a trace against the size of the host tier. */
#include "command.h"
#include "core/error.h"
#include "flags.h"
#include "json.h"
#include "simulate/replay.h"
#include "size/geometry.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_MEMORY (MIB * GIB)
/* A sweep starts near this share of the trace's blocks, and ends this near to the best hit rate. */
#define FIRST_SIZE_DIVISOR 256
#define NEAR_ENOUGH 0.005

static const struct {
    const char *key, *title;
    bool is_packed;
    kvf_eviction eviction;
} columns[] = {
    {"packed_density", "packed density", true, KVF_EVICTION_DENSITY},
    {"packed_lru", "packed LRU", true, KVF_EVICTION_LRU},
    {"raw_density", "raw density", false, KVF_EVICTION_DENSITY},
    {"raw_lru", "raw LRU", false, KVF_EVICTION_LRU},
};

typedef struct simulation {
    geometry model;
    uint64_t block_tokens, block_bytes;
    kvf_packing packing;
    kvf_header raw, packed;
    size_list memory;
    workload load;
    bool as_json;
    json out;
} simulation;

static const char *pattern_name(unsigned pattern)
{
    static const char *const names[] = {[CALLS_LOOKUP] = "lookup",
                                        [CALLS_GET] = "get",
                                        [CALLS_LEASE] = "lease",
                                        [CALLS_VLLM] = "vllm"};
    return pattern < LENGTH(names) ? names[pattern] : NULL;
}

static kvf_status make_header(kvf_header *header, const cache_part *part, uint64_t tokens,
                              kvf_packing packing)
{
    kvf_group_desc group = part_group(part, tokens);
    group.packed = packing;
    const kvf_status status = kvf_header_make(header, &group, 1, (kvf_bytes){0});
    free((void *)group.planes);
    return status;
}

static kvf_status describe_blocks(simulation *s)
{
    const cache_part *parts = s->model.parts;
    /* Parts may pack differently, so a block of several is replayed as plain bytes of their size.
     */
    cache_part whole[ENCODINGS] = {{.layers = 1, .planes_per_layer = 1},
                                   {.layers = 1, .planes_per_layer = 1}};
    for (const cache_part *p = parts; p < parts + s->model.part_count; p++) {
        uint64_t bytes[ENCODINGS];
        KVF_TRY(measure_part(p, s->block_tokens, bytes));
        whole[RAW].plane_bytes += bytes[RAW];
        whole[PACKED].plane_bytes += bytes[PACKED];
    }
    s->block_bytes = whole[RAW].plane_bytes;
    s->packing = part_packing(parts);
    if (s->model.part_count == 1) {
        KVF_TRY(make_header(&s->raw, parts, s->block_tokens, KVF_PACKING_NONE));
        return make_header(&s->packed, parts, s->block_tokens, s->packing);
    }
    KVF_TRY(make_header(&s->raw, &whole[RAW], 1, KVF_PACKING_NONE));
    return make_header(&s->packed, &whole[PACKED], 1, KVF_PACKING_NONE);
}

static bool check_memory(const simulation *s)
{
    for (unsigned i = 0; i < s->memory.count; i++) {
        const uint64_t blocks = s->memory.sizes[i] / s->block_bytes;
        if (blocks == 0 || blocks > KVF_STORE_MAX_BLOCKS) {
            complain("--memory: %s must hold from 1 to %llu blocks of %s",
                     format_size(s->memory.sizes[i]).text, KVF_STORE_MAX_BLOCKS,
                     format_size(s->block_bytes).text);
            return false;
        }
    }
    return true;
}

static double best_hit_rate(const trace *t)
{
    return (double)(t->blocks.count - t->distinct) / (double)t->blocks.count;
}

static void print_head(simulation *s)
{
    const trace *t = &s->load.trace;
    if (s->as_json) {
        json_open(&s->out, NULL, '{');
        json_text(&s->out, "model", s->model.name);
        json_text(&s->out, "packed", kvf_packing_name(s->packing));
        json_number(&s->out, "block_tokens", (double)s->block_tokens);
        json_number(&s->out, "block_bytes", (double)s->block_bytes);
        json_number(&s->out, "requests", (double)t->lengths.count);
        json_number(&s->out, "blocks", (double)t->blocks.count);
        json_number(&s->out, "distinct_blocks", (double)t->distinct);
        json_number(&s->out, "best_hit_rate", best_hit_rate(t));
        json_open(&s->out, "rows", '[');
        return;
    }
    printf("%" PRIu64 " requests ask for %" PRIu64 " blocks, of which %" PRIu64 " are distinct.\n",
           t->lengths.count, t->blocks.count, t->distinct);
    printf("A block of %" PRIu64 " tokens is %s of %s; packing: %s.\n", s->block_tokens,
           format_size(s->block_bytes).text, s->model.name, kvf_packing_name(s->packing));
    printf("With unlimited memory the prefix hit rate is %.1f%%.\n\n", 100 * best_hit_rate(t));
    printf("%10s%12s", "memory", "raw blocks");
    for (size_t i = 0; i < LENGTH(columns); i++) {
        printf("%16s", columns[i].title);
    }
    putchar('\n');
}

static void print_row(simulation *s, uint64_t bytes, const double *rates)
{
    const uint64_t blocks = bytes / s->block_bytes;
    if (s->as_json) {
        json_open(&s->out, NULL, '{');
        json_number(&s->out, "memory_bytes", (double)bytes);
        json_number(&s->out, "raw_blocks", (double)blocks);
        for (size_t i = 0; i < LENGTH(columns); i++) {
            json_number(&s->out, columns[i].key, rates[i]);
        }
        json_close(&s->out, '}');
        return;
    }
    printf("%10s%12" PRIu64, format_size(bytes).text, blocks);
    for (size_t i = 0; i < LENGTH(columns); i++) {
        printf("%15.1f%%", 100 * rates[i]);
    }
    putchar('\n');
    fflush(stdout);
}

/* `rate` is that of a store with the default policy and no packing. */
static kvf_status run_size(simulation *s, uint64_t bytes, double *rate)
{
    double rates[LENGTH(columns)];
    for (size_t i = 0; i < LENGTH(columns); i++) {
        uint64_t hits = 0;
        KVF_TRY(replay(&s->load, columns[i].is_packed ? &s->packed : &s->raw, bytes,
                       columns[i].eviction, &hits));
        rates[i] = (double)hits / (double)s->load.trace.blocks.count;
        if (!columns[i].is_packed && columns[i].eviction == KVF_EVICTION_DENSITY) {
            *rate = rates[i];
        }
    }
    print_row(s, bytes, rates);
    return KVF_OK;
}

static kvf_status run_sizes(simulation *s)
{
    const trace *t = &s->load.trace;
    double rate = -1;
    for (unsigned i = 0; i < s->memory.count; i++) {
        KVF_TRY(run_size(s, s->memory.sizes[i], &rate));
    }
    const uint64_t least = larger(t->longest, t->distinct / FIRST_SIZE_DIVISOR) * s->block_bytes;
    /* Requests that overlap miss each other's blocks at any size. A lease gets half the tier. */
    const uint64_t enough = larger(t->distinct, 2 * t->longest) * s->block_bytes;
    for (uint64_t bytes = 1;
         s->memory.count == 0 && rate < best_hit_rate(t) - NEAR_ENOUGH && bytes / 2 < enough;
         bytes *= 2) {
        if (bytes >= least) {
            KVF_TRY(run_size(s, bytes, &rate));
        }
    }
    return KVF_OK;
}

static int simulate(simulation *s, const char *path)
{
    if (describe_blocks(s) != KVF_OK) {
        complain("with this model and --block-tokens, %s", kvf_last_error());
        return EXIT_USAGE;
    }
    if (!check_memory(s)) {
        return EXIT_USAGE;
    }
    if (!trace_read(&s->load.trace, path)) {
        return EXIT_FAILURE;
    }
    print_head(s);
    if (run_sizes(s) != KVF_OK) {
        complain("%s", kvf_last_error());
        return EXIT_FAILURE;
    }
    if (s->as_json) {
        puts("]}");
    }
    return EXIT_SUCCESS;
}

int simulate_command(int argc, char **argv)
{
    simulation s = {.block_tokens = 512,
                    .load = {.chunk_blocks = KVF_STORE_MAX_KEYS, .concurrency = 1}};
    path_value path = {0};
    model_options options = NO_MODEL_OPTIONS;
    const flag flags[] = {
        {"TRACE", "JSON lines with hash_ids, plain or gzip; - is standard input", .path = &path},
        {"--memory", "sizes of the host tier (doubling, until the hit rate stops rising)",
         .sizes = &s.memory, .least = 1, .most = MOST_MEMORY},
        {"--block-tokens", "tokens in a block of the trace (512)", .number = &s.block_tokens,
         .least = 1, .most = 65536},
        {"--model", "a config.json, its folder, or a preset (llama-3.1-8b)", .path = &options.path,
         .choices = preset_name},
        TYPE_FLAGS(options),
        MODEL_FLAGS(options.given),
        {"--calls", "what each request calls (lookup)", .one_of = &s.load.pattern,
         .choices = pattern_name},
        {"--chunk-blocks", "the most blocks in one put (all)", .number = &s.load.chunk_blocks,
         .least = 1, .most = KVF_STORE_MAX_KEYS},
        {"--concurrency", "requests whose calls take turns (1)", .number = &s.load.concurrency,
         .least = 1, .most = 4096},
        {"--json", "print JSON", .on = &s.as_json},
    };
    const flags_outcome outcome = flags_read(flags, LENGTH(flags), argc, argv);
    if (outcome != FLAGS_READ) {
        return outcome == FLAGS_BAD ? EXIT_USAGE : EXIT_SUCCESS;
    }
    if (path.name == NULL) {
        complain("simulate needs a trace, or - for standard input");
        return EXIT_USAGE;
    }
    int status = geometry_read(&s.model, &options);
    status = status == EXIT_SUCCESS ? simulate(&s, path.name) : status;
    trace_free(&s.load.trace);
    kvf_header_free(&s.raw);
    kvf_header_free(&s.packed);
    return status;
}
