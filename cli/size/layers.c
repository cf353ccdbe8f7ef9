#include "size/layers.h"

#include <inttypes.h>
#include <string.h>

#define MAX_LAYERS 4096
#define LAYERS "num_hidden_layers n_layer"
#define LAYER_LIST "layer_types layers_block_type"

enum { FULL = 1, WINDOWED = 2, STATEFUL = 4 };

static unsigned named_layer(config *c, const model_type *type, json_object *item)
{
    static const struct {
        const char *name;
        unsigned keeps;
    } kinds[] = {
        {"full_attention", FULL},
        {"attention", FULL},
        {"indexed_attention", FULL},
        {"deepseek_sparse_attention", FULL},
        {"sliding_attention", WINDOWED},
        {"chunked_attention", WINDOWED},
        {"linear_attention", STATEFUL},
        {"mamba", STATEFUL},
        {"conv", STATEFUL},
        {"hybrid", FULL | STATEFUL},
        {"mlp", 0},
        {"moe", 0},
    };
    for (size_t i = 0; item != NULL && i < LENGTH(kinds); i++) {
        if (strcmp(json_object_get_string(item), kinds[i].name) == 0 &&
            ((kinds[i].keeps & STATEFUL) == 0 || type->state != NO_STATE)) {
            return kinds[i].keeps;
        }
    }
    config_refuse(c, "the cache of a layer of type %s in a %s model is not known",
                  json_object_to_json_string(item), type->name);
    return 0;
}

/* With no list, every layer of LFM2 attends, and none of Bamba. */
static bool is_among_indices(config *c, const model_type *type, uint64_t layer)
{
    json_object *list = config_list(c, "attn_layer_indices full_attn_idxs");
    for (size_t i = 0; list != NULL && i < json_object_array_length(list); i++) {
        if (json_object_get_uint64(json_object_array_get_idx(list, i)) == layer) {
            return true;
        }
    }
    return list == NULL && type->state == SHORT_CONV;
}

static bool is_chunked(config *c, uint64_t layer)
{
    json_object *list = config_list(c, "no_rope_layers");
    return list != NULL && json_object_array_length(list) > 0
               ? json_object_get_boolean(json_object_array_get_idx(list, layer))
               : (layer + 1) % config_count(c, "no_rope_layer_interval", 4) != 0;
}

static unsigned patterned_layer(config *c, uint64_t layer, uint64_t layers)
{
    const char *pattern = json_object_get_string(config_field(c, "hybrid_override_pattern"));
    if (pattern == NULL || strlen(pattern) != layers || strspn(pattern, "M*-E") != layers) {
        config_refuse(c, "hybrid_override_pattern must have one of M, *, - and E for each layer");
        return 0;
    }
    return pattern[layer] == 'M' ? STATEFUL : pattern[layer] == '*' ? FULL : 0;
}

static unsigned implied_layer(config *c, const model_type *type, uint64_t layer, uint64_t layers)
{
    switch (type->rule) {
    case ALIKE:
        return WINDOWED;
    case LATE_WINDOWS:
        if (!config_is_on(c, "use_sliding_window")) {
            return FULL;
        }
        if (config_field(c, "max_window_layers") == NULL) {
            config_refuse(c, "it has use_sliding_window, and lacks max_window_layers");
        }
        return layer >= config_number(c, "max_window_layers") ? WINDOWED : FULL;
    case EVERY_NTH:
        if ((layer + 1) % config_count(c, "full_attention_interval sliding_window_pattern", 0)) {
            return type->state != NO_STATE ? STATEFUL : WINDOWED;
        }
        return FULL;
    case CHUNKS:
        return is_chunked(c, layer) ? WINDOWED : FULL;
    case PERIOD_OFFSET:
        layer %= config_count(c, "attn_layer_period", 0);
        return layer == config_number(c, "attn_layer_offset") ? FULL : STATEFUL;
    case INDICES:
        return is_among_indices(c, type, layer) ? FULL : STATEFUL;
    case PATTERN:
        return patterned_layer(c, layer, layers);
    case SIDE_BY_SIDE:
        return FULL | STATEFUL;
    case STATES:
        return STATEFUL;
    default:
        config_refuse(c, "it lacks layer_types, so its layers cannot be told apart");
        return 0;
    }
}

static uint64_t window_of(config *c, const model_type *type)
{
    const bool is_off =
        config_field(c, "use_sliding_window") != NULL && !config_is_on(c, "use_sliding_window");
    return is_off
               ? 0
               : config_number(c, type->rule == CHUNKS ? "attention_chunk_size" : "sliding_window");
}

layer_counts count_layers(config *c, const model_type *type)
{
    json_object *list = config_list(c, LAYER_LIST);
    const uint64_t listed = list != NULL ? json_object_array_length(list) : 0;
    const uint64_t lettered =
        json_object_get_string_len(config_field(c, "hybrid_override_pattern"));
    const uint64_t layers = config_count(c, LAYERS, list != NULL ? listed : lettered);
    if (list != NULL && listed != layers) {
        config_refuse(c, "it has %" PRIu64 " layers, and lists the types of %" PRIu64, layers,
                      listed);
    } else if (layers > MAX_LAYERS) {
        config_refuse(c, "it has %" PRIu64 " layers, and the limit is %d", layers, MAX_LAYERS);
    }
    layer_counts counts = {.window = window_of(c, type)};
    for (uint64_t i = 0; i < layers && !c->has_failed; i++) {
        const unsigned keeps = list != NULL
                                   ? named_layer(c, type, json_object_array_get_idx(list, i))
                                   : implied_layer(c, type, i, layers);
        const bool has_window = keeps == WINDOWED && counts.window > 0;
        counts.windowed += has_window;
        counts.full += (keeps & (FULL | WINDOWED)) != 0 && !has_window;
        counts.stateful += (keeps & STATEFUL) != 0;
    }
    if (counts.full + counts.windowed + counts.stateful == 0) {
        config_refuse(c, "none of its layers has a cache");
    }
    return counts;
}
