#include "json.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>

/* The length of the well-formed UTF-8 character at `text`, or 0. */
static int character_bytes(const unsigned char *text)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    int bytes = 0;
    while (bytes < 5 && (text[0] << bytes & 0x80) != 0) {
        bytes++;
    }
    if (bytes < 2 || bytes > 4) {
        return bytes == 0;
    }
    uint32_t code = text[0] & (0x7fu >> bytes);
    for (int i = 1; i < bytes; i++) {
        if ((text[i] & 0xc0) != 0x80) {
            return 0;
        }
        code = code << 6 | (text[i] & 0x3fu);
    }
    const bool surrogate = code >= 0xd800 && code < 0xe000;
    return code >= least[bytes] && code <= 0x10ffff && !surrogate ? bytes : 0;
}

static void print_quoted(const char *text)
{
    putchar('"');
    for (const unsigned char *at = (const unsigned char *)text; *at != '\0';) {
        const int bytes = character_bytes(at);
        if (bytes == 0) {
            fputs("\\ufffd", stdout); /* a path need not be UTF-8 */
        } else if (*at == '"' || *at == '\\') {
            printf("\\%c", *at);
        } else if (*at < ' ') {
            printf("\\u%04x", *at);
        } else {
            fwrite(at, 1, (size_t)bytes, stdout);
        }
        at += bytes == 0 ? 1 : bytes;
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
