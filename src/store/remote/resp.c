#include "store/remote/resp.h"

#include <string.h>

#include "core/error.h"

#define MOST_SKIPPED (4 * KVF_MIB) /* elements and bytes of one reply */

#define bad_reply(why) kvf_fail(KVF_ERROR_UNAVAILABLE, "its reply " why)

static kvf_status refill(kvf_resp *resp)
{
    resp->end -= resp->start;
    memmove(resp->buffer, resp->buffer + resp->start, resp->end);
    resp->start = 0;
    if (resp->end == sizeof resp->buffer) {
        return bad_reply("has a line that is too long");
    }
    size_t count = 0;
    KVF_TRY(resp->receive(resp->source, resp->buffer + resp->end, sizeof resp->buffer - resp->end,
                          &count));
    resp->end += count;
    return KVF_OK;
}

static kvf_status read_line(kvf_resp *resp, const char **line, size_t *length)
{
    const char *end = NULL;
    while ((end = memchr(resp->buffer + resp->start, '\n', resp->end - resp->start)) == NULL) {
        KVF_TRY(refill(resp));
    }
    *line = resp->buffer + resp->start;
    if (end == *line || end[-1] != '\r') {
        return bad_reply("has a line that does not end as it should");
    }
    *length = (size_t)(end - *line) - 1;
    resp->start += *length + 2;
    return KVF_OK;
}

static void keep_text(kvf_reply *reply, const char *text, size_t length)
{
    length = kvf_min(length, sizeof reply->text - 1);
    for (size_t i = 0; i < length; i++) {
        reply->text[i] = text[i] >= ' ' && text[i] <= '~' ? text[i] : '?';
    }
    reply->text[length] = '\0';
}

kvf_status kvf_resp_next(kvf_resp *resp, kvf_reply *reply)
{
    const char *line = NULL;
    size_t length = 0;
    KVF_TRY(read_line(resp, &line, &length));
    reply->type = (kvf_reply_type)(unsigned char)line[0];
    reply->number = 0;
    reply->text[0] = '\0';
    switch (reply->type) {
    case KVF_REPLY_STATUS:
    case KVF_REPLY_ERROR:
        keep_text(reply, line + 1, length - 1);
        return KVF_OK;
    case KVF_REPLY_INTEGER:
    case KVF_REPLY_STRING:
    case KVF_REPLY_ARRAY:
        break;
    default:
        return bad_reply("is not in the protocol of Valkey and Redis");
    }
    bool is_length = reply->type != KVF_REPLY_INTEGER;
    if (!kvf_parse_integer(line + 1, length - 1, &reply->number) ||
        (is_length && reply->number < -1)) {
        return bad_reply("has a bad number");
    }
    if (is_length && reply->number == -1) {
        reply->type = KVF_REPLY_NIL;
    }
    return KVF_OK;
}

kvf_status kvf_resp_read(kvf_resp *resp, void *into, uint64_t bytes)
{
    for (uint64_t done = 0; done < bytes;) {
        size_t count = kvf_min(resp->end - resp->start, bytes - done);
        if (count > 0) {
            if (into != NULL) {
                memcpy((char *)into + done, resp->buffer + resp->start, count);
            }
            resp->start += count;
        } else if (into != NULL && bytes - done >= sizeof resp->buffer) {
            KVF_TRY(resp->receive(resp->source, (char *)into + done, bytes - done, &count));
        } else {
            KVF_TRY(refill(resp));
        }
        done += count;
    }
    return KVF_OK;
}

kvf_status kvf_resp_end_string(kvf_resp *resp)
{
    char end[2];
    KVF_TRY(kvf_resp_read(resp, end, sizeof end));
    return memcmp(end, "\r\n", sizeof end) == 0 ? KVF_OK
                                                : bad_reply("has a string of the wrong length");
}

kvf_status kvf_resp_skip(kvf_resp *resp, const kvf_reply *reply)
{
    kvf_reply element;
    for (uint64_t awaited = 0, allowed = MOST_SKIPPED;; awaited--) {
        if (reply->type == KVF_REPLY_STRING || reply->type == KVF_REPLY_ARRAY) {
            if ((uint64_t)reply->number > allowed) {
                return bad_reply("is too large");
            }
            allowed -= (uint64_t)reply->number;
        }
        if (reply->type == KVF_REPLY_STRING) {
            KVF_TRY(kvf_resp_read(resp, NULL, (uint64_t)reply->number));
            KVF_TRY(kvf_resp_end_string(resp));
        } else if (reply->type == KVF_REPLY_ARRAY) {
            awaited += (uint64_t)reply->number;
        }
        if (awaited == 0) {
            return KVF_OK;
        }
        KVF_TRY(kvf_resp_next(resp, &element));
        reply = &element;
    }
}

bool kvf_reply_is_error(const kvf_reply *reply, const char *code)
{
    size_t length = strlen(code);
    return reply->type == KVF_REPLY_ERROR && strcspn(reply->text, " ") == length &&
           memcmp(reply->text, code, length) == 0;
}

static bool move_endpoint(kvf_endpoint *endpoint, const char *host, size_t host_bytes, int64_t port)
{
    return host_bytes == 0
               ? kvf_endpoint_set(endpoint, endpoint->host, strlen(endpoint->host), port)
               : kvf_endpoint_set(endpoint, host, host_bytes, port);
}

bool kvf_reply_redirects(const kvf_reply *reply, kvf_endpoint *to)
{
    if (!kvf_reply_is_error(reply, "MOVED") && !kvf_reply_is_error(reply, "ASK")) {
        return false;
    }
    const char *space = strrchr(reply->text, ' ');
    const char *colon = space != NULL ? strrchr(space, ':') : NULL;
    int64_t port = 0;
    return colon != NULL && kvf_parse_integer(colon + 1, strlen(colon + 1), &port) &&
           move_endpoint(to, space + 1, (size_t)(colon - space - 1), port);
}

/* ---- CLUSTER SLOTS: [[first, last, [host, port, ...], replicas...], ...] ---- */

static kvf_status expect(kvf_resp *resp, kvf_reply_type type, int64_t least, int64_t most,
                         int64_t *number)
{
    kvf_reply reply;
    KVF_TRY(kvf_resp_next(resp, &reply));
    *number = reply.number;
    return reply.type == type && reply.number >= least && reply.number <= most
               ? KVF_OK
               : bad_reply("to CLUSTER SLOTS is malformed");
}

static kvf_status skip_elements(kvf_resp *resp, int64_t count)
{
    return kvf_resp_skip(resp, &(kvf_reply){.type = KVF_REPLY_ARRAY, .number = count});
}

/* `known` is false for an owner that the server has no address for. */
static kvf_status read_owner(kvf_resp *resp, kvf_endpoint *owner, bool *known)
{
    int64_t fields = 0;
    int64_t port = 0;
    kvf_reply name;
    char host[sizeof owner->host];
    KVF_TRY(expect(resp, KVF_REPLY_ARRAY, 2, INT32_MAX, &fields));
    KVF_TRY(kvf_resp_next(resp, &name));
    size_t host_bytes = 0;
    if (name.type == KVF_REPLY_STRING && (uint64_t)name.number < sizeof host) {
        host_bytes = (size_t)name.number;
        KVF_TRY(kvf_resp_read(resp, host, host_bytes));
        KVF_TRY(kvf_resp_end_string(resp));
    } else if (name.type != KVF_REPLY_NIL) {
        return bad_reply("to CLUSTER SLOTS has a bad host");
    }
    KVF_TRY(expect(resp, KVF_REPLY_INTEGER, 0, UINT16_MAX, &port));
    *known = move_endpoint(owner, host, host_bytes, port);
    return skip_elements(resp, fields - 2);
}

kvf_status kvf_resp_slots(kvf_resp *resp, const kvf_reply *reply, const kvf_endpoint *from,
                          kvf_owner_fn assign, void *user)
{
    if (reply->type != KVF_REPLY_ARRAY || reply->number > KVF_HASH_SLOTS) {
        return bad_reply("to CLUSTER SLOTS is malformed");
    }
    for (int64_t range = 0; range < reply->number; range++) {
        int64_t fields = 0;
        int64_t first = 0;
        int64_t last = 0;
        kvf_endpoint owner = *from;
        bool known = false;
        KVF_TRY(expect(resp, KVF_REPLY_ARRAY, 3, INT32_MAX, &fields));
        KVF_TRY(expect(resp, KVF_REPLY_INTEGER, 0, KVF_HASH_SLOTS - 1, &first));
        KVF_TRY(expect(resp, KVF_REPLY_INTEGER, first, KVF_HASH_SLOTS - 1, &last));
        KVF_TRY(read_owner(resp, &owner, &known));
        KVF_TRY(skip_elements(resp, fields - 3));
        if (known) {
            assign(user, (uint32_t)first, (uint32_t)last, &owner);
        }
    }
    return KVF_OK;
}
