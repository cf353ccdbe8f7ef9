/* Replies, by hiredis's reader, from any source of bytes. The connections are ours: hiredis 0.14
 * has no TLS, and no version has clusters or deadlines. A reply builds no objects, and its size is
 * bounded. */
#ifndef KVF_STORE_REMOTE_RESP_H
#define KVF_STORE_REMOTE_RESP_H

#include <sys/uio.h>

#include "store/remote/url.h"

#define KVF_HASH_SLOTS 16384

typedef struct kvf_source {
    kvf_status (*receive)(void *state, void *into, size_t capacity, size_t *count); /* at least 1 */
    void *state;
} kvf_source;

/* It starts zeroed, and keeps a buffer as large as its largest reply. */
typedef struct kvf_resp {
    struct redisReader *reader;
} kvf_resp;

typedef enum kvf_reply_type {
    KVF_REPLY_UNKNOWN,
    KVF_REPLY_STATUS,
    KVF_REPLY_ERROR,
    KVF_REPLY_INTEGER,
    KVF_REPLY_STRING,
    KVF_REPLY_ARRAY,
    KVF_REPLY_NIL,
    KVF_REPLY_OVERSIZED /* with an error */
} kvf_reply_type;

typedef void (*kvf_owner_fn)(void *user, uint32_t first, uint32_t last, const kvf_endpoint *owner);

/* Zero it, and say what to do with a string or an array. */
typedef struct kvf_reply {
    /* A string of exactly this size goes here, and `delivered` says so. */
    struct iovec value[2];
    /* An array is the answer of the server `from` to CLUSTER SLOTS. Bad ranges are left out. */
    kvf_owner_fn assign;
    void *user;
    const kvf_endpoint *from;

    kvf_reply_type type;
    bool delivered;
    int64_t integer;
    char text[320]; /* of a status or an error: cut short, with ? for what is not printable */
} kvf_reply;

/* After an error the source is out of step, and must be dropped. */
kvf_status kvf_resp_read(kvf_resp *resp, kvf_source source, kvf_reply *reply);
/* After the last reply that a source owes. Fails if it sent more. */
kvf_status kvf_resp_finish(kvf_resp *resp);
void kvf_resp_free(kvf_resp *resp);

bool kvf_reply_is_error(const kvf_reply *reply, const char *code);

/* Reads a MOVED or ASK. `to` starts as the server that replied, whose host may be left out. */
bool kvf_reply_redirects(const kvf_reply *reply, kvf_endpoint *to);

#endif
