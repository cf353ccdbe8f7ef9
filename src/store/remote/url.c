#include "store/remote/url.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"

#define DEFAULT_PORT 6379
#define FORM "valkey://[[user]:password@]host[:port][,host[:port]...][/database]"

#define bad_url(why) kvf_fail(KVF_ERROR_INVALID, "the remote URL " why "; its form is " FORM)

bool kvf_parse_integer(const char *text, size_t bytes, int64_t *value)
{
    size_t first = bytes > 0 && text[0] == '-';
    int64_t number = 0;
    for (size_t i = first; i < bytes; i++) {
        if (text[i] < '0' || text[i] > '9' || __builtin_mul_overflow(number, 10, &number) ||
            __builtin_add_overflow(number, text[i] - '0', &number)) {
            return false;
        }
    }
    *value = first ? -number : number;
    return bytes > first;
}

bool kvf_endpoint_set(kvf_endpoint *endpoint, const char *host, size_t host_bytes, int64_t port)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:%";
    if (host_bytes == 0 || host_bytes >= sizeof endpoint->host || port < 1 || port > UINT16_MAX) {
        return false;
    }
    memmove(endpoint->host, host, host_bytes);
    endpoint->host[host_bytes] = '\0';
    endpoint->port = (uint16_t)port;
    return strspn(endpoint->host, allowed) == host_bytes;
}

static kvf_status unescape(kvf_secret *secret, const char *at, const char *end)
{
    for (; at < end; at++) {
        if (secret->count == sizeof secret->bytes) {
            return bad_url("has a user or password of more than 4096 bytes");
        }
        char byte = *at;
        if (byte == '%') {
            if (end - at < 3 || !isxdigit((unsigned char)at[1]) ||
                !isxdigit((unsigned char)at[2])) {
                return bad_url("has a %% that two hexadecimal digits do not follow");
            }
            byte = (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        }
        secret->bytes[secret->count++] = byte;
    }
    return KVF_OK;
}

static kvf_status parse_credentials(kvf_url *url, const char *at, const char *end)
{
    const char *colon = memchr(at, ':', (size_t)(end - at));
    if (colon == NULL) {
        return bad_url("has no colon before its @");
    }
    KVF_TRY(unescape(&url->user, at, colon));
    return unescape(&url->password, colon + 1, end);
}

static kvf_status parse_seed(kvf_endpoint *seed, const char *at, const char *end)
{
    bool bracketed = *at == '[';
    const char *host = at + bracketed;
    const char *host_end = memchr(host, bracketed ? ']' : ':', (size_t)(end - host));
    if (host_end == NULL && bracketed) {
        return bad_url("has a [ with no ]");
    }
    host_end = host_end != NULL ? host_end : end;
    const char *colon = host_end + bracketed;
    int64_t port = DEFAULT_PORT;
    if (colon < end &&
        (*colon != ':' || !kvf_parse_integer(colon + 1, (size_t)(end - colon - 1), &port) ||
         port < 1 || port > UINT16_MAX)) {
        return bad_url("has a port that is not from 1 to 65535");
    }
    return kvf_endpoint_set(seed, host, (size_t)(host_end - host), port)
               ? KVF_OK
               : bad_url("has a host that is neither a name nor an address");
}

static const char *skip_scheme(kvf_url *url, const char *text)
{
    static const char *const schemes[] = {"valkey://", "redis://", "valkeys://", "rediss://"};
    for (size_t i = 0; i < KVF_LENGTH(schemes); i++) {
        if (strncmp(text, schemes[i], strlen(schemes[i])) == 0) {
            url->tls = i >= 2;
            return text + strlen(schemes[i]);
        }
    }
    return NULL;
}

kvf_status kvf_url_parse(kvf_url *url, const char *text)
{
    memset(url, 0, sizeof *url);
    const char *at = skip_scheme(url, text);
    if (at == NULL) {
        return bad_url("does not start with valkey://, valkeys://, redis:// or rediss://");
    }
    const char *credentials_end = strrchr(at, '@');
    if (credentials_end != NULL) {
        KVF_TRY(parse_credentials(url, at, credentials_end));
        at = credentials_end + 1;
    }
    char separator = ',';
    while (separator == ',') {
        if (url->seed_count == KVF_MAX_SEEDS) {
            return bad_url("has more than 16 hosts");
        }
        const char *end = at + strcspn(at, ",/");
        KVF_TRY(parse_seed(&url->seeds[url->seed_count++], at, end));
        separator = *end;
        at = end + (separator != '\0');
    }
    int64_t database = 0;
    if (*at != '\0' &&
        (!kvf_parse_integer(at, strlen(at), &database) || database < 0 || database > INT32_MAX)) {
        return bad_url("has a path that is not the number of a database");
    }
    url->database = (uint32_t)database;
    return KVF_OK;
}
