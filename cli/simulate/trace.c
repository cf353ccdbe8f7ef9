#include "simulate/trace.h"

#include "command.h"
#include "core/text.h"
#include "store/format/digest.h"

#include <errno.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <kvferry_store.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

/* From here on a floating-point number may have lost digits. */
#define EXACT_DOUBLES 0x1p53
#define QUOTED_BYTES 40

typedef struct reader {
    trace *trace;
    const char *name;
    uint64_t line_number;
    const char *line;
    json_tokener *tokener;
} reader;

PRINTF_LIKE(2) static bool refuse(const reader *r, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char why[256];
    kvf_format_line(why, sizeof why, format, arguments);
    va_end(arguments);
    complain("%s, line %" PRIu64 ": %s", r->name, r->line_number, why);
    return false;
}

static void append(word_list *list, uint64_t word)
{
    if (list->count == list->capacity) {
        list->capacity = larger(2 * list->capacity, KIB);
        uint64_t *grown = allocate(list->capacity, sizeof word);
        if (list->at != NULL) {
            memcpy(grown, list->at, list->count * sizeof word);
        }
        free(list->at);
        list->at = grown;
    }
    list->at[list->count++] = word;
}

/* json-c reads a number beyond 64 bits as the nearest that fits. */
static bool was_clamped(const reader *r, json_object *id)
{
    return (json_object_get_uint64(id) == UINT64_MAX || json_object_get_int64(id) == INT64_MIN) &&
           strstr(r->line, json_object_get_string(id)) == NULL;
}

/* 7, 7.0 and "7" are one id. */
static bool hash_id(const reader *r, json_object *id, uint64_t *hash)
{
    char digits[24];
    const char *text = digits;
    if (json_object_is_type(id, json_type_string)) {
        *hash = kvf_xxh3(json_object_get_string(id), (size_t)json_object_get_string_len(id), *hash);
        return true;
    }
    const double number = json_object_get_double(id);
    if (json_object_is_type(id, json_type_int)) {
        if (was_clamped(r, id)) {
            return refuse(r, "an id has more than 64 bits; write such ids as strings");
        }
        text = json_object_get_string(id);
    } else if (json_object_is_type(id, json_type_double) && number > -EXACT_DOUBLES &&
               number < EXACT_DOUBLES && number == (double)(int64_t)number) {
        snprintf(digits, sizeof digits, "%" PRId64, (int64_t)number);
    } else {
        return refuse(r, "the id %s is not an exact whole number or a string",
                      json_object_to_json_string(id));
    }
    *hash = kvf_xxh3(text, strlen(text), *hash);
    return true;
}

static bool add_request(const reader *r, json_object *request)
{
    json_object *ids = NULL;
    if (!json_object_object_get_ex(request, "hash_ids", &ids) ||
        !json_object_is_type(ids, json_type_array)) {
        return refuse(r, "it has no list named hash_ids");
    }
    const size_t count = json_object_array_length(ids);
    if (count > KVF_STORE_MAX_KEYS) {
        return refuse(r, "it has %zu ids, and a call takes %llu", count, KVF_STORE_MAX_KEYS);
    }
    uint64_t hash = 0;
    for (size_t i = 0; i < count; i++) {
        if (!hash_id(r, json_object_array_get_idx(ids, i), &hash)) {
            return false;
        }
        append(&r->trace->blocks, hash);
    }
    append(&r->trace->lengths, count);
    r->trace->longest = larger(r->trace->longest, count);
    return true;
}

static bool read_line(reader *r, kvf_text line)
{
    if (memchr(line.at, '\0', kvf_text_bytes(line)) != NULL) {
        return refuse(r, "it has zero bytes, as UTF-16 and archives have; a trace is UTF-8 text, "
                         "plain or gzip");
    }
    kvf_skip(&line, "\xef\xbb\xbf");
    const char *start = line.at + strspn(line.at, " \t\r\n");
    if (start == line.end) {
        return true;
    }
    if (*start != '{') {
        return refuse(r, "a trace has one JSON object on each line, and this starts with '%.*s'",
                      (int)smaller(strcspn(start, "\r\n"), QUOTED_BYTES), start);
    }
    r->line = line.at;
    json_tokener_reset(r->tokener);
    json_object *request =
        json_tokener_parse_ex(r->tokener, line.at, (int)smaller(kvf_text_bytes(line) + 1, INT_MAX));
    const enum json_tokener_error error = json_tokener_get_error(r->tokener);
    bool read = false;
    if (error != json_tokener_success) {
        refuse(r, "it is not one whole JSON object: %s", json_tokener_error_desc(error));
    } else if (json_tokener_get_parse_end(r->tokener) < kvf_text_bytes(line)) {
        refuse(r, "more follows its first JSON value; a trace has one object on each line");
    } else {
        read = add_request(r, request);
    }
    json_object_put(request);
    return read;
}

/* A zero byte ends its line, so that a large file that is not text is refused at once. */
static ssize_t inflate_some(void *file, char *to, size_t bytes)
{
    const int got = gzread(file, to, (unsigned)smaller(bytes, INT_MAX));
    char *zero = got > 1 ? memchr(to, '\0', (size_t)got - 1) : NULL;
    if (zero != NULL) {
        zero[1] = '\n';
    }
    return got;
}

/* A stream that is cut short ends in half a line, which is not the cause to name. */
static bool is_sound(const reader *r, gzFile file)
{
    int error = Z_OK;
    const char *why = gzerror(file, &error);
    const char *after_name = strrchr(why, ':');
    return error == Z_OK || refuse(r, "it cannot be read%s", after_name != NULL ? after_name : "");
}

static bool read_lines(reader *r, gzFile file)
{
    FILE *lines = fopencookie(file, "r", (cookie_io_functions_t){.read = inflate_some});
    if (lines == NULL) {
        return refuse(r, "%s", strerror(errno));
    }
    char *line = NULL;
    size_t capacity = 0;
    bool read = true;
    for (ssize_t bytes; read && (bytes = getline(&line, &capacity, lines)) > 0; r->line_number++) {
        read = (line[bytes - 1] == '\n' || is_sound(r, file)) &&
               read_line(r, (kvf_text){line, line + bytes});
    }
    read = read && is_sound(r, file) && (feof(lines) || refuse(r, "%s", strerror(errno)));
    free(line);
    fclose(lines);
    return read;
}

static int compare_words(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static uint64_t count_distinct(const word_list *list)
{
    uint64_t *sorted = allocate(list->count, sizeof *sorted);
    memcpy(sorted, list->at, list->count * sizeof *sorted);
    qsort(sorted, list->count, sizeof *sorted, compare_words);
    uint64_t distinct = 1;
    for (uint64_t i = 1; i < list->count; i++) {
        distinct += sorted[i] != sorted[i - 1];
    }
    free(sorted);
    return distinct;
}

bool trace_read(trace *t, const char *path)
{
    *t = (trace){0};
    const bool is_stdin = strcmp(path, "-") == 0;
    reader r = {.trace = t, .name = is_stdin ? "standard input" : path, .line_number = 1};
    gzFile file = is_stdin ? gzdopen(STDIN_FILENO, "r") : gzopen(path, "r");
    r.tokener = file != NULL ? json_tokener_new() : NULL;
    if (r.tokener == NULL) {
        complain("%s: %s", r.name, strerror(errno));
        gzclose(file);
        return false;
    }
    const bool read = read_lines(&r, file);
    json_tokener_free(r.tokener);
    gzclose(file);
    if (read && t->blocks.count == 0) {
        complain("%s has no blocks", r.name);
        return false;
    }
    t->distinct = read ? count_distinct(&t->blocks) : 0;
    return read;
}

void trace_free(trace *t)
{
    free(t->lengths.at);
    free(t->blocks.at);
}
