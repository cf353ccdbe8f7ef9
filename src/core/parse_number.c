/* Counts, sizes, durations and devices. The arithmetic is exact, and ignores the locale. */
#include "core/parse.h"

#define TOO_LARGE "it is too large"

typedef unsigned __int128 wide;

/* digits * 10^exponent */
typedef struct decimal {
    wide digits;
    int64_t exponent;
    bool has_comma;
} decimal;

typedef struct unit {
    const char *names[6];
    uint64_t value;
} unit;

static size_t count_digits(const char *at, const char *end)
{
    size_t count = 0;
    while (at + count < end && at[count] >= '0' && at[count] <= '9') {
        count++;
    }
    return count;
}

static size_t read_digits(kvf_text *text, decimal *number, bool is_fraction)
{
    size_t count = count_digits(text->at, text->end);
    for (size_t i = 0; i < count; i++, text->at++) {
        bool has_room = number->digits <= UINT64_MAX; /* leaves some for the unit */
        number->digits = has_room ? number->digits * 10 + (*text->at - '0') : number->digits;
        number->exponent += !has_room - is_fraction;
    }
    return count;
}

static const char *read_groups(kvf_text *text, decimal *number, size_t first_digits)
{
    bool can_be_thousands = first_digits <= 3 && number->digits > 0;
    while (first_digits > 0 && text->at < text->end && (*text->at == '_' || *text->at == ',')) {
        bool is_comma = *text->at++ == ',';
        size_t digits = read_digits(text, number, false);
        if (is_comma && (digits != 3 || !can_be_thousands)) {
            return "a comma can only separate thousands";
        }
        if (digits == 0) {
            return "no digit follows its _";
        }
        number->has_comma |= is_comma;
    }
    return NULL;
}

static void read_exponent(kvf_text *text, decimal *number)
{
    kvf_text rest = *text;
    if (!kvf_skip(&rest, "e")) {
        return;
    }
    bool negative = !kvf_skip(&rest, "+") && kvf_skip(&rest, "-");
    decimal exponent = {0};
    if (read_digits(&rest, &exponent, false) > 0) {
        int64_t size = exponent.digits < INT32_MAX ? (int64_t)exponent.digits : INT32_MAX;
        number->exponent += negative ? -size : size;
        *text = rest;
    }
}

/* Leaves what follows the number in `text`. */
static const char *read_decimal(kvf_text *text, decimal *number)
{
    *text = kvf_trim(*text);
    if (!kvf_skip(text, "+") && kvf_skip(text, "-")) {
        return "it is negative";
    }
    size_t digits = read_digits(text, number, false);
    const char *why = read_groups(text, number, digits);
    if (kvf_skip(text, ".")) {
        digits += read_digits(text, number, true);
    }
    read_exponent(text, number);
    *text = kvf_trim(*text);
    if (why == NULL && (digits == 0 || kvf_skip(text, ".") || kvf_skip(text, ",") ||
                        count_digits(text->at, text->end) > 0)) {
        return "it is not a number";
    }
    return why;
}

/* Rounds down, and says whether it had to. */
static const char *scale(decimal number, uint64_t factor, uint64_t *value, bool *is_whole)
{
    wide product = number.digits * factor;
    *is_whole = true;
    for (; number.exponent < 0 && product > 0; number.exponent++, product /= 10) {
        *is_whole &= product % 10 == 0;
    }
    for (; number.exponent > 0 && product > 0 && product <= UINT64_MAX; number.exponent--) {
        product *= 10;
    }
    *value = (uint64_t)product;
    return product <= UINT64_MAX ? NULL : TOO_LARGE;
}

static const unit *find_unit(kvf_text text, const unit *units, size_t count)
{
    for (const unit *next = units; next < units + count; next++) {
        for (size_t i = 0; i < KVF_LENGTH(next->names) && next->names[i] != NULL; i++) {
            kvf_text rest = text;
            if (kvf_skip(&rest, next->names[i]) && rest.at == rest.end) {
                return next;
            }
        }
    }
    return NULL;
}

static const char *read_quantity(kvf_text text, const unit *units, size_t count, uint64_t *value,
                                 bool *is_whole)
{
    decimal number = {0};
    const char *why = read_decimal(&text, &number);
    if (why != NULL) {
        return why;
    }
    const unit *found = find_unit(text, units, count);
    if (found == NULL) {
        return count == 1 ? "something follows the number" : "its unit is unknown";
    }
    /* 1,500 GB is one and a half in half of the world. */
    if (number.has_comma && found->value > 1 && number.exponent == 0 && number.digits < 1000000) {
        return "its comma could be a decimal point, so write a point or leave it out";
    }
    return scale(number, found->value, value, is_whole);
}

const char *kvf_parse_count(kvf_text text, uint64_t *count)
{
    bool is_whole = false;
    const char *why = read_quantity(text, &(unit){{""}, 1}, 1, count, &is_whole);
    return why != NULL || is_whole ? why : "it has a fraction";
}

const char *kvf_parse_size(kvf_text text, uint64_t *bytes)
{
    static const unit units[] = {
        {{"", "b", "byte", "bytes"}, 1},           {{"k", "kb", "ki", "kib"}, KVF_KIB},
        {{"m", "mb", "mi", "mib"}, KVF_MIB},       {{"g", "gb", "gi", "gib"}, KVF_MIB << 10},
        {{"t", "tb", "ti", "tib"}, KVF_MIB << 20}, {{"p", "pb", "pi", "pib"}, KVF_MIB << 30},
    };
    bool is_whole = false;
    const char *why = read_quantity(text, units, KVF_LENGTH(units), bytes, &is_whole);
    /* A share of a large size may be rounded. In a small one, a fraction means a missing unit. */
    return why != NULL || is_whole || *bytes >= KVF_KIB ? why : "it has a fraction of a byte";
}

const char *kvf_parse_duration(kvf_text text, uint64_t *nanoseconds)
{
    static const unit units[] = {
        {{"ms", "msec"}, 1000000},
        {{"", "s", "sec", "secs", "second", "seconds"}, 1000000000},
        {{"m", "min", "minute", "minutes"}, 60000000000},
        {{"h", "hour", "hours"}, 3600000000000},
    };
    return read_quantity(text, units, KVF_LENGTH(units), nanoseconds, &(bool){false});
}

const char *kvf_parse_device(kvf_text text, int32_t *device)
{
    text = kvf_trim(text);
    bool is_named = kvf_skip(&text, "cuda") || kvf_skip(&text, "npu");
    if (is_named && text.at == text.end) {
        *device = KVF_CURRENT_DEVICE;
        return NULL;
    }
    if (is_named && !kvf_skip(&text, ":")) {
        return "no colon follows its type";
    }
    uint64_t number = 0;
    const char *why = kvf_parse_count(text, &number);
    *device = (int32_t)kvf_min(number, INT32_MAX);
    return why != NULL || number <= INT32_MAX ? why : TOO_LARGE;
}
