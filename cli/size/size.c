/* kvferry size: how many tokens of a model fit in some memory. */
#include "command.h"
#include "core/error.h"
#include "flags.h"
#include "json.h"
#include "size/geometry.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct sizing {
    geometry model;
    uint64_t block_tokens, prompt_tokens;
    size_list memory;
    uint64_t block_bytes[ENCODINGS];  /* of all parts */
    uint64_t prompt_bytes[ENCODINGS]; /* with only the last of its windows and states */
} sizing;

static uint64_t bytes_of(const cache_part *part)
{
    return part->layers * part->planes_per_layer * part->plane_bytes;
}

static kvf_status measure(sizing *s)
{
    const uint64_t blocks = kvf_divide_up(s->prompt_tokens, s->block_tokens);
    for (const cache_part *p = s->model.parts; p < s->model.parts + s->model.part_count; p++) {
        uint64_t bytes[ENCODINGS];
        KVF_TRY(measure_part(p, s->block_tokens, bytes));
        const uint64_t last = p->is_state ? 1 : kvf_divide_up(p->window, s->block_tokens);
        for (int i = 0; i < ENCODINGS; i++) {
            s->block_bytes[i] += bytes[i];
            s->prompt_bytes[i] += bytes[i] * (last > 0 ? smaller(last, blocks) : blocks);
        }
    }
    return KVF_OK;
}

static uint64_t tokens_in(const sizing *s, uint64_t memory, int encoding)
{
    return memory / larger(s->block_bytes[encoding], 1) * s->block_tokens;
}

static uint64_t prompts_in(const sizing *s, uint64_t memory, int encoding)
{
    return memory / larger(s->prompt_bytes[encoding], 1);
}

static void print_json(const sizing *s)
{
    json out = {0};
    json_open(&out, NULL, '{');
    json_text(&out, "model", s->model.name);
    json_bool(&out, "preset", s->model.is_preset);
    json_number(&out, "block_tokens", (double)s->block_tokens);
    json_number(&out, "prompt_tokens", (double)s->prompt_tokens);
    json_open(&out, "parts", '[');
    for (const cache_part *p = s->model.parts; p < s->model.parts + s->model.part_count; p++) {
        json_open(&out, NULL, '{');
        json_text(&out, "name", p->name);
        json_number(&out, "layers", (double)p->layers);
        json_text(&out, "type", part_type_name(p));
        json_number(&out, p->is_state ? "state_bytes" : "token_bytes", (double)bytes_of(p));
        if (p->window > 0) {
            json_number(&out, "window", (double)p->window);
        }
        json_close(&out, '}');
    }
    json_close(&out, ']');
    json_open(&out, "rows", '[');
    for (const uint64_t *m = s->memory.sizes; m < s->memory.sizes + s->memory.count; m++) {
        json_open(&out, NULL, '{');
        json_number(&out, "memory_bytes", (double)*m);
        json_number(&out, "raw_tokens", (double)tokens_in(s, *m, RAW));
        json_number(&out, "packed_tokens", (double)tokens_in(s, *m, PACKED));
        json_number(&out, "raw_prompts", (double)prompts_in(s, *m, RAW));
        json_number(&out, "packed_prompts", (double)prompts_in(s, *m, PACKED));
        json_close(&out, '}');
    }
    puts("]}");
}

static void print_grouped(uint64_t number)
{
    printf(" %15s", format_grouped(number).text);
}

static void print_text(const sizing *s)
{
    bool has_ends = false;
    printf("The cache of %s has:\n", s->model.name);
    for (const cache_part *p = s->model.parts; p < s->model.parts + s->model.part_count; p++) {
        printf("  %-18s%4" PRIu64 " layers, %s, %s %s", p->name, p->layers, part_type_name(p),
               format_size(bytes_of(p)).text, p->is_state ? "a state" : "a token");
        if (p->window > 0) {
            printf(", of which a hit needs the last %" PRIu64, p->window);
        }
        putchar('\n');
        has_ends = has_ends || p->is_state || p->window > 0;
    }
    printf("\n%10s%16s%16s%16s%16s\n", "memory", "raw tokens", "packed tokens", "raw prompts",
           "packed prompts");
    for (const uint64_t *m = s->memory.sizes; m < s->memory.sizes + s->memory.count; m++) {
        printf("%10s", format_size(*m).text);
        print_grouped(tokens_in(s, *m, RAW));
        print_grouped(tokens_in(s, *m, PACKED));
        print_grouped(prompts_in(s, *m, RAW));
        print_grouped(prompts_in(s, *m, PACKED));
        putchar('\n');
    }
    printf("\nA block has %" PRIu64 " tokens, and a prompt %" PRIu64 ".\n", s->block_tokens,
           s->prompt_tokens);
    if (has_ends) {
        puts("Tokens count every block's windows and states, and prompts only the last ones.");
    }
    if (s->model.is_preset) {
        puts("A preset knows no windows or states. For a model with those, give its config.json.");
    }
}

int size_command(int argc, char **argv)
{
    sizing s = {.prompt_tokens = 32768};
    model_options options = NO_MODEL_OPTIONS;
    bool as_json = false;
    const flag flags[] = {
        {"MODEL", "a config.json, its folder, or a preset; omit -tpN for all ranks",
         .path = &options.path, .choices = preset_name},
        {"--memory", "sizes of a tier (64GiB, 256GiB, 1TiB)", .sizes = &s.memory, .least = 1,
         .most = MIB * GIB},
        {"--block-tokens", "tokens in a block (as is usual for the model)",
         .number = &s.block_tokens, .least = 1, .most = 65536},
        {"--prompt-tokens", "tokens in a prompt (32768)", .number = &s.prompt_tokens, .least = 1,
         .most = 64 * MIB},
        TYPE_FLAGS(options),
        {"--json", "print JSON", .on = &as_json},
    };
    const flags_outcome outcome = flags_read(flags, LENGTH(flags), argc, argv);
    if (outcome != FLAGS_READ) {
        return outcome == FLAGS_BAD ? EXIT_USAGE : EXIT_SUCCESS;
    }
    if (options.path.name == NULL) {
        complain("size needs a model's config.json, its folder, or a preset");
        return EXIT_USAGE;
    }
    const int status = geometry_read(&s.model, &options);
    if (status != EXIT_SUCCESS) {
        return status;
    }
    s.block_tokens = s.block_tokens > 0 ? s.block_tokens : s.model.block_tokens;
    if (s.block_tokens == 0) {
        complain("the model has only states; give the tokens between two with --block-tokens");
        return EXIT_USAGE;
    }
    if (measure(&s) != KVF_OK) {
        complain("with blocks of %" PRIu64 " tokens, %s", s.block_tokens, kvf_last_error());
        return EXIT_FAILURE;
    }
    s.memory = s.memory.count > 0 ? s.memory : (size_list){{64 * GIB, 256 * GIB, 1024 * GIB}, 3};
    (as_json ? print_json : print_text)(&s);
    return EXIT_SUCCESS;
}
