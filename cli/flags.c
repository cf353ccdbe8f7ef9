#include "flags.h"

#include "command.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define CHOICES_BYTES 1024

static const char unit_letters[] = "KMGT";

size_text format_size(uint64_t bytes)
{
    size_text size;
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024 && unit < strlen(unit_letters); unit++) {
        value /= 1024;
    }
    if (unit == 0 || (bytes < 10 * KIB && bytes % KIB != 0)) {
        snprintf(size.text, sizeof size.text, "%" PRIu64 " B", bytes);
    } else {
        snprintf(size.text, sizeof size.text, "%.4g %ciB", value, unit_letters[unit - 1]);
    }
    return size;
}

count_text format_grouped(uint64_t count)
{
    char digits[24];
    count_text grouped = {""};
    char *to = grouped.text;
    const int length = snprintf(digits, sizeof digits, "%" PRIu64, count);
    for (int i = 0; i < length; i++) {
        if (i > 0 && (length - i) % 3 == 0) {
            *to++ = ',';
        }
        *to++ = digits[i];
    }
    return grouped;
}

static bool refuse(const flag *f, kvf_text value, const char *wanted, const char *why)
{
    complain("%s: '%.*s' is not %s%s%s", f->name, (int)kvf_text_bytes(value), value.at, wanted,
             why != NULL ? ": " : "", why != NULL ? why : "");
    return false;
}

static bool read_size(const flag *f, kvf_text value)
{
    const char *why = kvf_parse_size(value, f->size);
    if (why != NULL) {
        return refuse(f, value, "a size, such as 4096, 64KiB or 4G", why);
    }
    char wanted[64];
    snprintf(wanted, sizeof wanted, "between %s and %s", format_size(f->least).text,
             format_size(f->most).text);
    return (*f->size >= f->least && *f->size <= f->most) || refuse(f, value, wanted, NULL);
}

/* A comma after a digit belongs to the number, as in 1,024GiB. */
static bool read_sizes(const flag *f, kvf_text list)
{
    for (list = kvf_trim(list); list.at < list.end; kvf_skip(&list, ",")) {
        kvf_text word = {list.at, list.at + 1};
        while (word.end < list.end && (*word.end != ',' || isdigit((unsigned char)word.end[-1]))) {
            word.end++;
        }
        if (f->sizes->count == LENGTH(f->sizes->sizes)) {
            complain("%s takes at most %u sizes", f->name, f->sizes->count);
            return false;
        }
        flag one = *f;
        one.size = &f->sizes->sizes[f->sizes->count++];
        if (!read_size(&one, word)) {
            return false;
        }
        list.at = word.end;
    }
    return true;
}

static bool starts_with_size(const char *argument)
{
    uint64_t bytes = 0;
    return kvf_parse_size((kvf_text){argument, argument + strcspn(argument, ",")}, &bytes) == NULL;
}

static bool read_number(const flag *f, kvf_text value)
{
    const char *why = kvf_parse_count(value, f->number);
    char wanted[80];
    snprintf(wanted, sizeof wanted, "a whole number from %" PRIu64 " to %" PRIu64, f->least,
             f->most);
    return (why == NULL && *f->number >= f->least && *f->number <= f->most) ||
           refuse(f, value, wanted, why);
}

static bool read_device(const flag *f, kvf_text value)
{
    int32_t device = 0;
    const char *why = kvf_parse_device(value, &device);
    *f->device = device == KVF_CURRENT_DEVICE ? 0 : (uint64_t)device;
    return why == NULL || refuse(f, value, "a device, such as 0 or cuda:0", why);
}

static bool read_switch(const flag *f, kvf_text value)
{
    const char *why = kvf_parse_switch(value, f->on);
    return why == NULL || refuse(f, value, "true or false", NULL);
}

static bool read_path(const flag *f, const char *value)
{
    if (f->path->name != NULL) {
        complain("%s is given twice: '%s' and '%s'", f->name, f->path->name, value);
        return false;
    }
    const char *why = kvf_parse_path(value, f->path->buffer);
    f->path->name = f->path->buffer;
    return why == NULL || refuse(f, kvf_text_of(value), "the name of a file", why);
}

static bool read_text(const flag *f, const char *value)
{
    if (*f->text != NULL) {
        complain("%s is given twice", f->name); /* a URL may hold a password */
        return false;
    }
    *f->text = value;
    return true;
}

static bool read_paths(const flag *f, const char *value)
{
    if (f->paths->count == LENGTH(f->paths->paths)) {
        complain("%s takes at most %u paths", f->name, f->paths->count);
        return false;
    }
    flag one = *f;
    one.path = &f->paths->paths[f->paths->count++];
    return read_path(&one, value);
}

static bool read_duration(const flag *f, kvf_text value)
{
    const char *why = kvf_parse_duration(value, f->duration);
    return (why == NULL && *f->duration > 0 && *f->duration <= INT64_MAX) ||
           refuse(f, value, "a time above zero, such as 30s or 500ms", why);
}

static const char *list_choices(const flag *f, char *text, size_t size)
{
    size_t used = 0;
    for (unsigned i = 0; f->choices(i) != NULL && used < size; i++) {
        used += (size_t)snprintf(text + used, size - used, "%s%s", i ? ", " : "", f->choices(i));
    }
    return text;
}

static bool find_choice(const flag *f, kvf_text word, unsigned *choice)
{
    for (unsigned i = 0; f->choices(i) != NULL; i++) {
        if (kvf_is_name(word, f->choices(i)) || (f->is_alias != NULL && f->is_alias(word, i))) {
            *choice = i;
            return true;
        }
    }
    char wanted[CHOICES_BYTES] = "one of ";
    list_choices(f, wanted + strlen(wanted), sizeof wanted - strlen(wanted));
    return refuse(f, word, wanted, NULL);
}

/* A comma may end the list, as one does when the shell splits "a, b". */
static bool read_choices(const flag *f, kvf_text list)
{
    list = kvf_trim(list);
    if (kvf_text_bytes(list) > 2 && *list.at == '[' && list.end[-1] == ']') { /* as in JSON */
        list = (kvf_text){list.at + 1, list.end - 1};
    }
    do {
        const char *comma = memchr(list.at, ',', kvf_text_bytes(list));
        const kvf_text word = {list.at, comma != NULL ? comma : list.end};
        unsigned choice = 0;
        if (!find_choice(f, kvf_trim(word), &choice)) {
            return false;
        }
        *f->some_of |= 1u << choice;
        list.at = word.end;
    } while (kvf_skip(&list, ",") && list.at < list.end);
    return true;
}

static bool read_value(const flag *f, const char *value)
{
    if (value == NULL || *value == '\0') {
        complain("%s needs a value", f->name);
        return false;
    }
    const kvf_text text = kvf_text_of(value);
    if (f->on != NULL) {
        return read_switch(f, text);
    }
    if (f->text != NULL) {
        return read_text(f, value);
    }
    if (f->paths != NULL) {
        return read_paths(f, value);
    }
    if (f->duration != NULL) {
        return read_duration(f, text);
    }
    if (f->size != NULL) {
        return read_size(f, text);
    }
    if (f->sizes != NULL) {
        return read_sizes(f, text);
    }
    if (f->number != NULL) {
        return read_number(f, text);
    }
    if (f->device != NULL) {
        return read_device(f, text);
    }
    if (f->one_of != NULL) {
        return find_choice(f, kvf_trim(text), f->one_of);
    }
    return f->some_of != NULL ? read_choices(f, text) : read_path(f, value);
}

static const char *placeholder(const flag *f)
{
    if (f->on != NULL || f->name[0] != '-') {
        return "";
    }
    if (f->choices != NULL) {
        return f->some_of != NULL ? "LIST" : "NAME";
    }
    if (f->path != NULL || f->paths != NULL) {
        return "PATH";
    }
    if (f->text != NULL || f->duration != NULL) {
        return f->text != NULL ? "TEXT" : "TIME";
    }
    return f->sizes != NULL ? "SIZES" : f->size != NULL ? "SIZE" : "N";
}

static void print_help(const flag *flags, size_t count, const char *command)
{
    printf("usage: kvferry %s ", command);
    if (flags[0].name[0] != '-') {
        printf("[%s] ", flags[0].name);
    }
    printf("[flags]\n\n");
    for (const flag *f = flags; f < flags + count; f++) {
        printf("  %s %-*s%s\n", f->name, 23 - (int)strlen(f->name), placeholder(f), f->help);
        if (f->choices != NULL) {
            char choices[CHOICES_BYTES];
            printf("%28s%s\n", "", list_choices(f, choices, sizeof choices));
        }
    }
}

static const flag *find_flag(const flag *flags, size_t count, const char *argument)
{
    kvf_text name = {argument, argument + strcspn(argument, "=")};
    const bool is_long = kvf_skip(&name, "--");
    for (const flag *f = flags; f < flags + count; f++) {
        const bool is_positional = f->name[0] != '-';
        if (argument[0] != '-' || argument[1] == '\0'
                ? is_positional
                : is_long && !is_positional && kvf_is_name(name, f->name)) {
            return f;
        }
    }
    return NULL;
}

/* Steps to the next argument, unless it is a flag. */
static const char *next_value(int argc, char **argv, int *at)
{
    return *at + 1 < argc && strncmp(argv[*at + 1], "--", 2) != 0 ? argv[++*at] : NULL;
}

static bool read_flag(const flag *f, int argc, char **argv, int *at)
{
    const char *value = argv[*at];
    if (f->name[0] == '-') {
        const char *equals = strchr(value, '=');
        value = equals != NULL ? equals + 1 : f->on != NULL ? "on" : next_value(argc, argv, at);
    }
    bool read = read_value(f, value);
    while (read && f->some_of != NULL && value[strlen(value) - 1] == ',' &&
           (value = next_value(argc, argv, at)) != NULL) {
        read = read_value(f, value);
    }
    while (read && f->sizes != NULL && *at + 1 < argc && starts_with_size(argv[*at + 1])) {
        read = read_value(f, argv[++*at]);
    }
    return read;
}

flags_outcome flags_read(const flag *flags, size_t count, int argc, char **argv)
{
    for (int i = 2; i < argc; i++) {
        const char *argument = argv[i];
        if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0) {
            print_help(flags, count, argv[1]);
            return FLAGS_HELPED;
        }
        const flag *f = find_flag(flags, count, argument);
        if (f == NULL) {
            complain("unknown %s '%s'; see kvferry %s --help",
                     argument[0] == '-' ? "flag" : "argument", argument, argv[1]);
            return FLAGS_BAD;
        }
        if (!read_flag(f, argc, argv, &i)) {
            return FLAGS_BAD;
        }
    }
    return FLAGS_READ;
}
