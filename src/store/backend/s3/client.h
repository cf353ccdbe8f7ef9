/* Runs requests side by side, with retries and a deadline, and knows whether the server answers.
 * A thread finds out when a failed one is back, so that no caller has to wait for it twice. */
#ifndef KVF_STORE_BACKEND_S3_CLIENT_H
#define KVF_STORE_BACKEND_S3_CLIENT_H

#include <sys/queue.h>

#include "host/ticker.h"
#include "store/backend/s3/request.h"

typedef struct kvf_s3_session kvf_s3_session;

typedef struct kvf_s3_client {
    kvf_s3_settings settings;
    char token_header[sizeof(((kvf_s3_settings *)0)->session_token) + 32];
    int64_t timeout_ns;
    kvf_interrupt interrupt; /* of the opening */

    _Atomic bool is_up, has_timed_out, is_aborted;
    _Atomic int64_t server_time; /* less kvf_now */
    _Atomic int64_t doubt_until; /* a write that had no reply may land until then */

    pthread_mutex_t lock;
    SLIST_HEAD(, kvf_s3_session) idle;
    kvf_ticker prober;
} kvf_s3_client;

/* `client` starts zeroed. Close it even if this fails. A server that is down is no failure. */
kvf_status kvf_s3_client_open(kvf_s3_client *client, const kvf_store_desc *desc,
                              kvf_interrupt interrupt);
void kvf_s3_client_close(kvf_s3_client *client);

/* Sets each outcome, and returns the first failure. */
kvf_status kvf_s3_run(kvf_s3_client *client, kvf_s3_request *requests, uint32_t count);

/* By the server's clock, to about a second. */
static inline int64_t kvf_s3_milliseconds(const kvf_s3_client *client)
{
    return (kvf_now() + client->server_time) / KVF_MILLISECOND;
}

#endif
