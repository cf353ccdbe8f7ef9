/* Reads the replies of the RESP2 protocol from any source of bytes. A long string goes straight to
 * the caller's memory, and no reply makes it allocate or recurse. After an error the source is out
 * of step, and must be dropped. */
#ifndef KVF_STORE_REMOTE_RESP_H
#define KVF_STORE_REMOTE_RESP_H

#include "store/remote/url.h"

#define KVF_HASH_SLOTS 16384

/* Reads from 1 to `capacity` bytes. */
typedef kvf_status (*kvf_receive_fn)(void *source, void *into, size_t capacity, size_t *count);

typedef struct kvf_resp {
    kvf_receive_fn receive;
    void *source;
    size_t start, end;
    char buffer[4096]; /* also the longest line */
} kvf_resp;

typedef enum kvf_reply_type {
    KVF_REPLY_STATUS = '+',
    KVF_REPLY_ERROR = '-',
    KVF_REPLY_INTEGER = ':',
    KVF_REPLY_STRING = '$',
    KVF_REPLY_ARRAY = '*',
    KVF_REPLY_NIL = '_'
} kvf_reply_type;

/* The first line of a reply. */
typedef struct kvf_reply {
    kvf_reply_type type;
    int64_t number; /* the integer, or the length of the string or array */
    char text[320]; /* of a status or an error: cut short, with ? for what is not printable */
} kvf_reply;

kvf_status kvf_resp_next(kvf_resp *resp, kvf_reply *reply);
/* The next bytes of a string; `into` may be NULL. Follow the last with kvf_resp_end_string. */
kvf_status kvf_resp_read(kvf_resp *resp, void *into, uint64_t bytes);
kvf_status kvf_resp_end_string(kvf_resp *resp);
/* Drops the rest of the reply. Fails for one of more than a few MiB. */
kvf_status kvf_resp_skip(kvf_resp *resp, const kvf_reply *reply);

bool kvf_reply_is_error(const kvf_reply *reply, const char *code);

/* Reads a MOVED or ASK. `to` starts as the server that replied, whose host may be left out. */
bool kvf_reply_redirects(const kvf_reply *reply, kvf_endpoint *to);

/* Reads the rest of an answer of the server `from` to CLUSTER SLOTS. */
typedef void (*kvf_owner_fn)(void *user, uint32_t first, uint32_t last, const kvf_endpoint *owner);
kvf_status kvf_resp_slots(kvf_resp *resp, const kvf_reply *reply, const kvf_endpoint *from,
                          kvf_owner_fn assign, void *user);

#endif
