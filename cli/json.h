/* Streams one JSON value to stdout. A key is NULL inside an array and at the top. */
#ifndef KVF_CLI_JSON_H
#define KVF_CLI_JSON_H

#include <stdbool.h>

typedef struct json {
    bool needs_comma;
} json;

void json_open(json *out, const char *key, char bracket);
void json_close(json *out, char bracket);

/* NULL, and a number that is not finite, become null. */
void json_text(json *out, const char *key, const char *text);
void json_number(json *out, const char *key, double number);
void json_bool(json *out, const char *key, bool value);

#endif
