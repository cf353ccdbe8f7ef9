#include "models.h"

#include "command.h"
#include "core/parse.h"

#include <stdio.h>
#include <string.h>

static const model presets[] = {
    {"llama-3.1-8b", 32, 2, 8, 128, 2, 16}, {"llama-3.1-70b-tp8", 80, 2, 1, 128, 2, 16},
    {"deepseek-v3", 61, 1, 1, 576, 2, 64},  {"deepseek-v3-fp8", 61, 1, 1, 656, 1, 64},
    {"dsa-indexer", 61, 1, 1, 132, 1, 64},  {"qwen3-32b-tp2", 64, 2, 4, 128, 2, 16},
    {"gpt-oss-120b", 36, 2, 8, 64, 2, 16},  {"qwen3-next-80b", 12, 2, 2, 256, 2, 544},
};

_Static_assert(LENGTH(presets) <= MAX_MODELS, "room for every preset");

const char *preset_name(unsigned preset)
{
    return preset < LENGTH(presets) ? presets[preset].name : NULL;
}

/* As on a model hub, or as a folder: meta-llama/Meta-Llama-3.1-8B-Instruct. A preset that is one
 * rank's share also matches without its ending. */
bool is_preset(kvf_text typed, unsigned preset)
{
    /* None of these changes the geometry of the cache. */
    static const char *const variants[] = {"a3b", "instruct", "chat", "base", "thinking", "0324"};
    typed.end -= typed.at < typed.end && typed.end[-1] == '/';
    const char *slash = memrchr(typed.at, '/', kvf_text_bytes(typed));
    typed.at = slash != NULL ? slash + 1 : typed.at;
    kvf_skip_name(&typed, "meta");
    const char *name = presets[preset].name;
    const char *share = strstr(name, "-tp");
    char model_name[32];
    snprintf(model_name, sizeof model_name, "%.*s", share ? (int)(share - name) : INT_MAX, name);
    if (!kvf_skip_name(&typed, model_name)) {
        return false;
    }
    for (size_t i = 0; i < LENGTH(variants); i++) {
        kvf_skip_name(&typed, variants[i]);
    }
    kvf_skip_name(&typed, share != NULL ? share : "");
    return typed.at == typed.end;
}

static bool override(uint64_t *dimension, uint64_t given)
{
    *dimension = given != 0 ? given : *dimension;
    return given != 0;
}

model model_with(model m, const model *given)
{
    bool custom = override(&m.layers, given->layers);
    custom |= override(&m.planes_per_layer, given->planes_per_layer);
    custom |= override(&m.heads, given->heads);
    custom |= override(&m.head_size, given->head_size);
    custom |= override(&m.element_size, given->element_size);
    override(&m.page_tokens, given->page_tokens);
    m.name = custom ? "custom" : m.name;
    return m;
}

model preset_with(unsigned preset, const model *given)
{
    return model_with(presets[preset], given);
}
