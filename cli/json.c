#include "json.h"

#include "core/text.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>

static void print_quoted(const char *string)
{
    putchar('"');
    for (kvf_text text = kvf_text_of(string); text.at < text.end;) {
        uint32_t code = 0;
        const size_t bytes = kvf_character_bytes(text, &code);
        if (bytes == 0) {
            fputs("\\ufffd", stdout); /* a path need not be UTF-8 */
        } else if (code == '"' || code == '\\') {
            printf("\\%c", *text.at);
        } else if (kvf_is_control(code)) {
            printf("\\u%04x", code);
        } else {
            fwrite(text.at, 1, bytes, stdout);
        }
        text.at += bytes == 0 ? 1 : bytes;
    }
    putchar('"');
}

static void start_value(json *out, const char *key)
{
    if (out->needs_comma) {
        fputs(", ", stdout);
    }
    if (key != NULL) {
        print_quoted(key);
        fputs(": ", stdout);
    }
    out->needs_comma = true;
}

void json_open(json *out, const char *key, char bracket)
{
    start_value(out, key);
    putchar(bracket);
    out->needs_comma = false;
}

void json_close(json *out, char bracket)
{
    putchar(bracket);
    out->needs_comma = true;
}

void json_text(json *out, const char *key, const char *text)
{
    start_value(out, key);
    if (text == NULL) {
        fputs("null", stdout);
    } else {
        print_quoted(text);
    }
}

void json_number(json *out, const char *key, double number)
{
    start_value(out, key);
    if (!isfinite(number)) {
        fputs("null", stdout);
    } else if (fabs(number) < 1e18 && number == (double)(int64_t)number) {
        printf("%.0f", number);
    } else {
        printf("%.6g", number);
    }
}

void json_bool(json *out, const char *key, bool value)
{
    start_value(out, key);
    fputs(value ? "true" : "false", stdout);
}
