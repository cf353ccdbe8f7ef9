#include "flags.h"

#include "command.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char digits[] = "0123456789";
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

/* Every unit is a power of 1024, however it is spelt. Returns 0 for one that is unknown. */
static uint64_t unit_bytes(const char *unit)
{
    if (*unit == '\0' || strcasecmp(unit, "b") == 0) {
        return 1;
    }
    const char *letter = strchr(unit_letters, toupper((unsigned char)*unit));
    static const char *const endings[] = {"", "b", "i", "ib"};
    for (size_t i = 0; letter != NULL && i < LENGTH(endings); i++) {
        if (strcasecmp(unit + 1, endings[i]) == 0) {
            return KIB << (10 * (letter - unit_letters));
        }
    }
    return 0;
}

static bool read_size(const flag *f, const char *value)
{
    const char *number = value + strspn(value, " ");
    const char *end = number + strspn(number, digits);
    const bool whole = *end != '.';
    end += whole ? 0 : 1 + strspn(end + 1, digits);
    const uint64_t unit = unit_bytes(end + strspn(end, " "));
    if (strcspn(number, digits) >= (size_t)(end - number) || unit == 0 || (unit == 1 && !whole)) {
        complain("%s: '%s' is not a size, such as 4096, 64KiB or 4G", f->name, value);
        return false;
    }
    const double bytes = strtod(number, NULL) * (double)unit;
    if (bytes < (double)f->least || bytes > (double)f->most) {
        complain("%s: '%s' is not between %s and %s", f->name, value, format_size(f->least).text,
                 format_size(f->most).text);
        return false;
    }
    *f->size = (uint64_t)bytes;
    return true;
}

static bool read_number(const flag *f, const char *value)
{
    const uint64_t number = strtoull(value, NULL, 10);
    if (value[strspn(value, digits)] != '\0' || number < f->least || number > f->most) {
        complain("%s: '%s' is not a whole number from %" PRIu64 " to %" PRIu64, f->name, value,
                 f->least, f->most);
        return false;
    }
    *f->number = number;
    return true;
}

static void print_choices(FILE *to, const flag *f)
{
    for (unsigned i = 0; f->choices(i) != NULL; i++) {
        fprintf(to, "%s%s", i == 0 ? "" : ", ", f->choices(i));
    }
    fputc('\n', to);
}

static bool find_choice(const flag *f, const char *word, size_t length, unsigned *choice)
{
    for (unsigned i = 0; f->choices(i) != NULL; i++) {
        if (strlen(f->choices(i)) == length && strncasecmp(f->choices(i), word, length) == 0) {
            *choice = i;
            return true;
        }
    }
    fprintf(stderr, "kvferry: %s: '%.*s' is not one of ", f->name, (int)length, word);
    print_choices(stderr, f);
    return false;
}

static bool read_choices(const flag *f, const char *list)
{
    do {
        const size_t length = strcspn(list, ",");
        unsigned choice = 0;
        if (!find_choice(f, list, length, &choice)) {
            return false;
        }
        *f->some_of |= 1u << choice;
        list += length;
    } while (*list++ == ',');
    return true;
}

static bool read_value(const flag *f, const char *value)
{
    if (value == NULL || *value == '\0') {
        complain("%s needs a value", f->name);
        return false;
    }
    if (f->size != NULL) {
        return read_size(f, value);
    }
    if (f->number != NULL) {
        return read_number(f, value);
    }
    if (f->one_of != NULL) {
        return find_choice(f, value, strlen(value), f->one_of);
    }
    if (f->some_of != NULL) {
        return read_choices(f, value);
    }
    if (*f->text != NULL) {
        complain("%s is given twice: '%s' and '%s'", f->name, *f->text, value);
        return false;
    }
    *f->text = value;
    return true;
}

static const char *placeholder(const flag *f)
{
    if (f->on != NULL || f->name[0] != '-') {
        return "";
    }
    if (f->choices != NULL) {
        return f->some_of != NULL ? "LIST" : "NAME";
    }
    if (f->text != NULL) {
        return "PATH";
    }
    return f->size != NULL ? "SIZE" : "N";
}

static void print_help(const flag *flags, size_t count, const char *command)
{
    printf("usage: kvferry %s [%s] [flags]\n\n", command, flags[0].name);
    for (const flag *f = flags; f < flags + count; f++) {
        printf("  %s %-*s%s\n", f->name, 23 - (int)strlen(f->name), placeholder(f), f->help);
        if (f->choices != NULL) {
            printf("%28s", "");
            print_choices(stdout, f);
        }
    }
}

static const flag *find_flag(const flag *flags, size_t count, const char *argument)
{
    const size_t length = strcspn(argument, "=");
    for (const flag *f = flags; f < flags + count; f++) {
        const bool named = strlen(f->name) == length && strncmp(f->name, argument, length) == 0;
        if (argument[0] == '-' ? named : f->name[0] != '-') {
            return f;
        }
    }
    return NULL;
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
            complain("unknown flag '%s'; see kvferry %s --help", argument, argv[1]);
            return FLAGS_BAD;
        }
        const char *equals = strchr(argument, '=');
        if (f->on != NULL && equals != NULL) {
            complain("%s takes no value", f->name);
            return FLAGS_BAD;
        }
        if (f->on != NULL) {
            *f->on = true;
            continue;
        }
        const char *value = argument;
        if (argument[0] == '-' && equals != NULL) {
            value = equals + 1;
        } else if (argument[0] == '-') {
            value = i + 1 < argc && strncmp(argv[i + 1], "--", 2) != 0 ? argv[++i] : NULL;
        }
        if (!read_value(f, value)) {
            return FLAGS_BAD;
        }
    }
    return FLAGS_READ;
}
