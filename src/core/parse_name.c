/* Words: the choices of a setting, switches and types. */
#include "core/parse.h"

static bool is_separator(char letter)
{
    return letter == ' ' || letter == '-' || letter == '_' || letter == '.';
}

bool kvf_skip_name(kvf_text *text, const char *name)
{
    kvf_text rest = *text;
    for (; *name != '\0'; name++) {
        while (rest.at < rest.end && is_separator(*rest.at)) {
            rest.at++;
        }
        if (!is_separator(*name) && !kvf_skip(&rest, (char[]){*name, '\0'})) {
            return false;
        }
    }
    *text = rest;
    return true;
}

bool kvf_is_name(kvf_text text, const char *name)
{
    text = kvf_trim(text);
    /* -1 is not 1. */
    return text.at < text.end && !is_separator(*text.at) && kvf_skip_name(&text, name) &&
           text.at == text.end;
}

static bool is_among(kvf_text text, const char *const *names)
{
    while (*names != NULL && !kvf_is_name(text, *names)) {
        names++;
    }
    return *names != NULL;
}

const char *kvf_parse_switch(kvf_text text, bool *on)
{
    static const char *const yes[] = {"true", "t", "yes", "y", "on", "1", "enabled", NULL};
    static const char *const no[] = {"false", "f", "no", "n", "off", "0", "disabled", NULL};
    *on = is_among(text, yes);
    return *on || is_among(text, no) ? NULL : "it is not true, yes, on or 1, or their opposite";
}

const char *kvf_parse_packing(kvf_text text, kvf_packing *packing)
{
    static const char *const names[][14] = {
        [KVF_PACKING_NONE] = {"none"},
        [KVF_PACKING_BF16] = {"bf16", "bfloat16"},
        [KVF_PACKING_FP16] = {"fp16", "f16", "float16", "half"},
        [KVF_PACKING_FP8] = {"fp8", "f8", "float8", "e4m3", "e5m2", "fp8_e4m3", "fp8_e4m3fn",
                             "fp8_e5m2", "float8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz",
                             "float8_e5m2", "float8_e5m2fnuz"},
    };
    text = kvf_trim(text);
    kvf_skip(&text, "torch.");
    for (size_t i = 0; i < KVF_LENGTH(names); i++) {
        if (is_among(text, names[i])) {
            *packing = (kvf_packing)i;
            return NULL;
        }
    }
    bool on = true;
    *packing = KVF_PACKING_NONE;
    return kvf_parse_switch(text, &on) == NULL && !on ? NULL : "it names no type that packs";
}
