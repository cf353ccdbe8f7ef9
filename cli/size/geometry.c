#include "size/geometry.h"

#include "core/parse.h"
#include "size/layers.h"
#include "store/cache/cache.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define USUAL_BLOCK_TOKENS 16
#define MLA_BLOCK_TOKENS 64
/* FP8 values of sparse attention have an FP32 scale for each run of so many. */
#define VALUES_A_SCALE 128

static const uint64_t value_bytes[] = {[BF16] = 2, [FP16] = 2, [FP8] = 1, [FP32] = 4, [OPAQUE] = 1};

const char *value_type_name(unsigned type)
{
    static const char *const names[] = {"auto", "bf16", "fp16", "fp8", "fp32"};
    return type < LENGTH(names) ? names[type] : NULL;
}

bool is_value_type(kvf_text typed, unsigned type)
{
    kvf_packing packing = KVF_PACKING_NONE;
    kvf_skip(&typed, "torch.");
    if (type == FP32) {
        return kvf_is_name(typed, "float32") || kvf_is_name(typed, "fp32");
    }
    return kvf_parse_packing(typed, &packing) == NULL &&
           strcmp(kvf_packing_name(packing), value_type_name(type)) == 0;
}

const char *model_type_name(unsigned index)
{
    return model_type_at(index) != NULL ? model_type_at(index)->name : NULL;
}

/* It saturates, far above the limit of a block, so later sums cannot wrap. */
static uint64_t times(uint64_t a, uint64_t b)
{
    const uint64_t most = UINT64_C(1) << 40;
    return b != 0 && a > most / b ? most : a * b;
}

static void add_part(geometry *g, cache_part part, uint64_t values)
{
    part.plane_bytes = times(values, value_bytes[part.type]);
    if (part.layers > 0 && values > 0) {
        g->parts[g->part_count++] = part;
    }
}

/* OWN_TYPE if it names none. */
static value_type type_named(json_object *name)
{
    for (value_type type = BF16; name != NULL && type <= FP32; type++) {
        if (is_value_type(kvf_text_of(json_object_get_string(name)), type)) {
            return type;
        }
    }
    return OWN_TYPE;
}

static bool quantizes_kv(const config *c)
{
    json_object *settings = config_outer_field(c, "quantization_config");
    json_object *inner = NULL;
    const config view = {
        .file = settings,
        .text = json_object_object_get_ex(settings, "quantization", &inner) ? inner : settings};
    return config_outer_field(&view, "kv_cache_scheme kv_cache_quant_algo") != NULL;
}

static value_type own_kv_type(config *c)
{
    json_object *name = config_outer_field(c, "dtype torch_dtype");
    const value_type type = type_named(name);
    if (quantizes_kv(c)) {
        config_refuse(c, "it has settings for a quantized cache, which an engine may or may not "
                         "use; give --kv-type");
    } else if (type != BF16 && type != FP16) {
        config_refuse(c, "its dtype is %s, so the engine chooses the cache's type; give --kv-type",
                      name != NULL ? json_object_get_string(name) : "missing");
    }
    return type;
}

static void add_attention(geometry *g, config *c, const model_type *type, layer_counts layers,
                          value_type kv_type)
{
    cache_part part = {"full attention", layers.full, 2, .type = kv_type};
    uint64_t values = 0;
    if (type->attention == GQA) {
        static const char heads[] = "num_attention_heads n_head";
        const uint64_t kv_heads = config_count(
            c, config_field(c, "num_key_value_heads") != NULL ? "num_key_value_heads" : heads, 0);
        values =
            kv_heads *
            (config_field(c, "head_dim") != NULL
                 ? config_count(c, "head_dim", 0)
                 : larger(config_count(c, "hidden_size n_embd", 0) / config_count(c, heads, 0), 1));
        g->block_tokens = USUAL_BLOCK_TOKENS;
    } else {
        const uint64_t latent = config_count(c, "kv_lora_rank", 0);
        const uint64_t rope = config_count(c, "qk_rope_head_dim", 0);
        /* In FP8, sparse attention keeps scales, and leaves the rotary part in BF16. */
        const bool is_mixed = type->attention == SPARSE_MLA && kv_type == FP8;
        part = (cache_part){"latent attention", layers.full, 1, .type = kv_type};
        values = is_mixed ? latent + latent / VALUES_A_SCALE * 4 + 2 * rope : latent + rope;
        g->block_tokens = MLA_BLOCK_TOKENS;
    }
    add_part(g, part, values);
    part.name = type->rule == CHUNKS ? "chunked attention" : "sliding window";
    part.layers = layers.windowed;
    part.window = layers.window;
    add_part(g, part, values);
    if (type->attention == SPARSE_MLA) {
        values = config_count(c, "index_head_dim", 0);
        add_part(g, (cache_part){"indexer", layers.full, 1, .type = OPAQUE},
                 values + values / VALUES_A_SCALE * 4);
    }
}

typedef struct state_shape {
    uint64_t channels, kernel; /* of the convolution */
    uint64_t recurrent_values;
} state_shape;

static state_shape mamba_shape(config *c, const model_type *type)
{
    uint64_t inner = 0;
    if (type->rule == PATTERN) {
        inner = config_count(c, "mamba_num_heads", 0) * config_count(c, "mamba_head_dim", 0);
    } else if (config_field(c, "mamba_d_ssm") != NULL) {
        inner = config_count(c, "mamba_d_ssm", 0);
    } else {
        inner = config_count(c, "mamba_expand expand", 0) * config_count(c, "hidden_size", 0);
    }
    const uint64_t size = config_count(c, "mamba_d_state ssm_state_size state_size", 0);
    const uint64_t groups =
        type->state == MAMBA2 ? config_count(c, "mamba_n_groups n_groups", 0) : 0;
    return (state_shape){inner + 2 * groups * size, config_count(c, "mamba_d_conv conv_kernel", 0),
                         times(inner, size)};
}

static state_shape shape_of_state(config *c, const model_type *type)
{
    if (type->state == SHORT_CONV) {
        return (state_shape){config_count(c, "hidden_size", 0), config_count(c, "conv_L_cache", 0),
                             0};
    }
    if (type->state != GATED_DELTA_NET) {
        return mamba_shape(c, type);
    }
    const uint64_t key = config_count(c, "linear_key_head_dim", 0);
    const uint64_t values =
        config_count(c, "linear_num_value_heads", 0) * config_count(c, "linear_value_head_dim", 0);
    return (state_shape){2 * key * config_count(c, "linear_num_key_heads", 0) + values,
                         config_count(c, "linear_conv_kernel_dim", 0), times(values, key)};
}

/* A state has the type that the model runs in, even if the KV is in FP8. */
static void add_states(geometry *g, config *c, const model_type *type, uint64_t layers,
                       value_type kv_type)
{
    const bool is_half = type_named(config_outer_field(c, "dtype torch_dtype")) == FP16;
    cache_part part = {"convolution state", layers, 1, .is_state = true,
                       .type = kv_type != FP8 ? kv_type
                               : is_half      ? FP16
                                              : BF16};
    const state_shape shape = shape_of_state(c, type);
    const unsigned first = g->part_count;
    add_part(g, part, times(shape.channels, shape.kernel - 1));
    const value_type named = type_named(config_field(c, "mamba_ssm_cache_dtype mamba_ssm_dtype"));
    part.name = "recurrent state";
    part.type = named != OWN_TYPE ? named : part.type;
    add_part(g, part, shape.recurrent_values);
    /* vLLM lengthens its blocks until one layer's KV is as large as one layer's state. */
    uint64_t bytes = 0;
    for (unsigned i = first; i < g->part_count; i++) {
        bytes += g->parts[i].plane_bytes;
    }
    if (first > 0) {
        const uint64_t step = g->block_tokens * g->parts->planes_per_layer * g->parts->plane_bytes;
        g->block_tokens *= kvf_divide_up(larger(bytes, 1), step);
    }
}

static const model_type *own_type(config *c)
{
    const char *name = json_object_get_string(config_field(c, "model_type"));
    for (unsigned i = 0; name != NULL && model_type_at(i) != NULL; i++) {
        if (strcmp(name, model_type_at(i)->name) == 0) {
            return model_type_at(i);
        }
    }
    config_refuse(c,
                  "its model_type is %s%s; if its layers are those of a known type, such as "
                  "llama, name that with --model-type",
                  name != NULL ? name : "missing",
                  name != NULL ? ", whose cache is not known" : "");
    return NULL;
}

/* Fields that change the cache in ways that this type does not account for. */
static void refuse_strangers(config *c, const model_type *type)
{
    const char *const fields[] = {
        "per_layer_config",
        "block_configs",
        "global_head_dim",
        "num_kv_shared_layers",
        "cross_attention_layers",
        "is_encoder_decoder",
        "multi_query",
        "multi_query_group_num",
        type->attention == GQA ? "kv_lora_rank" : "",
        type->attention == GQA ? "v_head_dim" : "",
        type->attention != SPARSE_MLA ? "index_head_dim" : "",
        type->state == NO_STATE ? "mamba_d_state" : "",
    };
    for (size_t i = 0; i < LENGTH(fields); i++) {
        const char *value = json_object_to_json_string_ext(config_field(c, fields[i]), 0);
        if (strcmp(value, "null") != 0 && strcmp(value, "false") != 0 &&
            strspn(value, "0[]{}") < strlen(value)) {
            config_refuse(c, "it sets %s, whose effect on the cache of a %s model is not known",
                          fields[i], type->name);
        }
    }
}

static bool geometry_of_config(geometry *g, const char *path, const model_type *type,
                               value_type kv_type)
{
    config c;
    type = !config_open(&c, path) ? NULL : type != NULL ? type : own_type(&c);
    if (type != NULL) {
        char defaults[256];
        snprintf(defaults, sizeof defaults, "{%s}", type->defaults);
        c.defaults = json_tokener_parse(defaults);
        *g = (geometry){.name = type->name};
        refuse_strangers(&c, type);
        const layer_counts layers = count_layers(&c, type);
        kv_type = kv_type != OWN_TYPE ? kv_type : own_kv_type(&c);
        if (!c.has_failed && layers.full + layers.windowed > 0) {
            add_attention(g, &c, type, layers, kv_type);
        }
        if (!c.has_failed && layers.stateful > 0) {
            add_states(g, &c, type, layers.stateful, kv_type);
        }
        if (g->part_count == 0) {
            config_refuse(&c, "its cache is empty");
        }
    }
    config_close(&c);
    return !c.has_failed;
}

static bool geometry_of_preset(geometry *g, const model *m, value_type kv_type)
{
    const value_type own = m->element_size == 1 ? FP8 : m->element_size == 2 ? BF16 : OPAQUE;
    if (own == FP8 && kv_type != OWN_TYPE && kv_type != FP8) {
        complain("--kv-type: the preset %s is in FP8", m->name);
        return false;
    }
    *g = (geometry){.name = m->name, .block_tokens = m->page_tokens, .is_preset = true};
    const value_type type = kv_type != OWN_TYPE ? kv_type : own;
    add_part(g, (cache_part){"attention", m->layers, m->planes_per_layer, .type = type},
             type == OPAQUE ? model_row_bytes(m) : m->heads * m->head_size);
    return true;
}

/* A preset for one rank's share stands for the whole model, unless the share was typed. */
static int read_preset(geometry *g, unsigned preset, const char *typed,
                       const model_options *options)
{
    if (options->type != UINT_MAX) {
        complain("--model-type needs a config.json, and %s is a preset", typed);
        return EXIT_USAGE;
    }
    if (options->kv_type != OWN_TYPE && options->given.element_size != 0) {
        complain("give either --kv-type or --element-size");
        return EXIT_USAGE;
    }
    static char name[32];
    model m = preset_with(preset, &(model){0});
    const char *share = strstr(m.name, "-tp");
    if (share != NULL && strcasestr(typed, share + 1) == NULL) {
        m.heads *= strtoul(share + strlen("-tp"), NULL, 10);
        snprintf(name, sizeof name, "%.*s", (int)(share - m.name), m.name);
        m.name = name;
    }
    m = model_with(m, &options->given);
    return geometry_of_preset(g, &m, options->kv_type) ? EXIT_SUCCESS : EXIT_USAGE;
}

static int read_config(geometry *g, const model_options *options)
{
    const model *m = &options->given;
    if ((m->layers | m->heads | m->head_size | m->element_size | m->planes_per_layer) != 0) {
        complain("--layers and the other dimensions change a preset, not a config.json");
        return EXIT_USAGE;
    }
    return geometry_of_config(g, options->path.name, model_type_at(options->type), options->kv_type)
               ? EXIT_SUCCESS
               : EXIT_FAILURE;
}

int geometry_read(geometry *g, const model_options *options)
{
    const char *typed = options->path.name;
    if (typed == NULL) {
        return read_preset(g, 0, preset_name(0), options);
    }
    if (access(typed, F_OK) == 0 || errno != ENOENT) {
        return read_config(g, options);
    }
    for (unsigned i = 0; preset_name(i) != NULL; i++) {
        if (is_preset(kvf_text_of(typed), i)) {
            return read_preset(g, i, typed, options);
        }
    }
    complain("'%s' is no file or folder, nor a preset that --help lists; give the path of the "
             "model's config.json",
             typed);
    return EXIT_FAILURE;
}

const char *part_type_name(const cache_part *part)
{
    return part->type != OPAQUE ? value_type_name(part->type) : "bytes";
}

kvf_packing part_packing(const cache_part *part)
{
    return part->type == BF16   ? KVF_PACKING_BF16
           : part->type == FP16 ? KVF_PACKING_FP16
           : part->type == FP8  ? KVF_PACKING_FP8
                                : KVF_PACKING_NONE;
}

kvf_group_desc part_group(const cache_part *part, uint64_t tokens)
{
    const uint32_t count = (uint32_t)(part->layers * part->planes_per_layer);
    kvf_plane *planes = allocate(count, sizeof *planes);
    for (uint32_t i = 0; i < count; i++) {
        planes[i].segment_bytes = part->plane_bytes * (part->is_state ? 1 : tokens);
    }
    return (kvf_group_desc){.planes = planes, .plane_count = count, .packed = part_packing(part)};
}

kvf_status measure_part(const cache_part *part, uint64_t tokens, uint64_t bytes[ENCODINGS])
{
    const kvf_group_desc group = part_group(part, tokens);
    kvf_schema schema;
    const kvf_status status = kvf_schema_make(&schema, &group, (kvf_bytes){0}, 0);
    if (status == KVF_OK) {
        bytes[RAW] = schema.raw_bytes;
        bytes[PACKED] = smaller(kvf_nominal_bytes(&schema), schema.raw_bytes);
    }
    kvf_schema_free(&schema);
    free((void *)group.planes);
    return status;
}
