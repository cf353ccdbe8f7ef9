#include "store/backend/s3/client.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "store/backend/s3/listing.h"

/* Of one call. S3 takes tens of milliseconds to begin a reply, and gives a connection 100 MB/s. */
#define LANES 16
#define MOST_TRIES 4
#define FIRST_BACKOFF_NS (50 * KVF_MILLISECOND)
#define POLL_MS 10
/* So much progress renews a call's deadline. A link that is shared or far is then not taken for a
 * stalled one, and a server that trickles still is. */
#define RENEWING_BYTES (256 * KVF_KIB)
#define BYTES_A_REQUEST (4 * KVF_KIB)
#define PROBE_NS (250 * KVF_MILLISECOND)
#define DOUBT_NS (60000 * KVF_MILLISECOND)

typedef struct lane {
    kvf_attempt attempt; /* with no request, the lane is free */
    bool is_running;
    uint32_t tries;
    int64_t starts_at;
} lane;

/* One call's connections. */
struct kvf_s3_session {
    SLIST_ENTRY(kvf_s3_session) link;
    void *multi;
    lane lanes[LANES];
};

typedef struct call {
    kvf_s3_client *client;
    kvf_s3_session *session;
    kvf_s3_request *waiting, *end;
    uint32_t unfinished;
    uint64_t moved;
    kvf_error error;
} call;

static void free_session(kvf_s3_session *session)
{
    for (int i = 0; i < LANES; i++) {
        kvf_attempt_close(&session->lanes[i].attempt);
    }
    kvf_curl.curl_multi_cleanup(session->multi);
    free(session);
}

static kvf_s3_session *borrow(kvf_s3_client *client)
{
    pthread_mutex_lock(&client->lock);
    kvf_s3_session *session = SLIST_FIRST(&client->idle);
    if (session != NULL) {
        SLIST_REMOVE_HEAD(&client->idle, link);
    }
    pthread_mutex_unlock(&client->lock);
    if (session != NULL || (session = calloc(1, sizeof *session)) == NULL) {
        return session;
    }
    if ((session->multi = kvf_curl.curl_multi_init()) == NULL) {
        free(session);
        return NULL;
    }
    kvf_curl.curl_multi_setopt(session->multi, KVF_CURLMOPT_MAXCONNECTS, (long)LANES);
    return session;
}

static void give_back(kvf_s3_client *client, kvf_s3_session *session)
{
    pthread_mutex_lock(&client->lock);
    SLIST_INSERT_HEAD(&client->idle, session, link);
    pthread_mutex_unlock(&client->lock);
}

/* One failure ends what has not begun, since the rest would meet the same. */
static void finish(call *self, lane *own, kvf_status status)
{
    own->attempt.request = NULL;
    self->unfinished--;
    self->moved += BYTES_A_REQUEST;
    kvf_error_keep(&self->error, status == KVF_PENDING ? KVF_ERROR_UNAVAILABLE : status);
    if (status != KVF_OK) {
        self->unfinished -= (uint32_t)(self->end - self->waiting);
        self->waiting = self->end;
    }
}

static kvf_status start(call *self, lane *own)
{
    const kvf_s3_client *client = self->client;
    kvf_attempt *attempt = &own->attempt;
    kvf_status status =
        attempt->handle == NULL ? kvf_attempt_open(attempt, &client->settings) : KVF_OK;
    if (status != KVF_OK) {
        kvf_attempt_close(attempt);
        return status;
    }
    attempt->moved = &self->moved;
    KVF_TRY(kvf_attempt_prepare(attempt, &client->settings,
                                client->token_header[0] != '\0' ? client->token_header : NULL));
    own->is_running = kvf_curl.curl_multi_add_handle(self->session->multi, attempt->handle) == 0;
    return own->is_running ? KVF_OK : kvf_out_of_memory("a request");
}

static void start_what_is_due(call *self)
{
    for (lane *own = self->session->lanes; own < self->session->lanes + LANES; own++) {
        if (own->attempt.request == NULL && self->waiting < self->end) {
            own->attempt.request = self->waiting++;
            own->tries = 0;
            own->starts_at = 0;
        }
        if (own->attempt.request != NULL && !own->is_running && own->starts_at <= kvf_now()) {
            kvf_status status = start(self, own);
            if (status != KVF_OK) {
                finish(self, own, status);
            }
        }
    }
}

static void stop(const call *self, lane *own)
{
    const kvf_attempt *attempt = &own->attempt;
    kvf_curl.curl_multi_remove_handle(self->session->multi, attempt->handle);
    own->is_running = false;
    if (attempt->request->method == KVF_HTTP_PUT && attempt->has_sent_all &&
        attempt->http_status < 200) {
        self->client->doubt_until = kvf_deadline(DOUBT_NS);
    }
    if (attempt->server_time != 0) {
        self->client->server_time = attempt->server_time;
    }
}

/* A broken connection is mostly one that the server closed while it was idle, so the first retry
 * after that is at once. The others back off, with jitter so that machines fall out of step. */
static void conclude(call *self, lane *own, int result)
{
    stop(self, own);
    kvf_status status = kvf_attempt_conclude(&own->attempt, result);
    if (status == KVF_PENDING && ++own->tries < MOST_TRIES) {
        int64_t backoff = own->tries == 1 && result != 0 ? 1 : FIRST_BACKOFF_NS << (own->tries - 1);
        own->starts_at = kvf_deadline(backoff / 2 + kvf_now() % backoff);
        return;
    }
    self->client->is_up = status == KVF_OK;
    finish(self, own, status);
}

static bool conclude_what_has_ended(call *self)
{
    bool has_any = false;
    for (const kvf_curl_message *ended;
         (ended = kvf_curl.curl_multi_info_read(self->session->multi, &(int){0})) != NULL;) {
        lane *own = self->session->lanes;
        while (own->attempt.handle != ended->easy_handle) {
            own++;
        }
        conclude(self, own, ended->data.result);
        has_any = true;
    }
    return has_any;
}

static kvf_status check_stop(kvf_s3_client *client)
{
    if (client->interrupt.is_requested != NULL &&
        client->interrupt.is_requested(client->interrupt.state)) {
        return kvf_fail(KVF_ERROR_INTERRUPTED, "the opening was interrupted");
    }
    return client->is_aborted ? kvf_fail(KVF_ERROR_UNAVAILABLE, "the store is closing") : KVF_OK;
}

static kvf_status drive(call *self)
{
    kvf_s3_client *client = self->client;
    void *multi = self->session->multi;
    for (int64_t deadline = kvf_deadline(client->timeout_ns); self->unfinished > 0;) {
        KVF_TRY(check_stop(client));
        if (self->moved >= RENEWING_BYTES) {
            self->moved = 0;
            deadline = kvf_deadline(client->timeout_ns);
        }
        if (kvf_now() >= deadline) {
            client->is_up = false;
            client->has_timed_out = true;
            return kvf_fail(KVF_ERROR_UNAVAILABLE, "it has timed out");
        }
        start_what_is_due(self);
        if (kvf_curl.curl_multi_perform(multi, &(int){0}) != 0 ||
            (!conclude_what_has_ended(self) &&
             kvf_curl.curl_multi_poll(multi, NULL, 0, POLL_MS, NULL) != 0)) {
            return kvf_out_of_memory("libcurl");
        }
    }
    return KVF_OK;
}

static kvf_status run(kvf_s3_client *client, kvf_s3_request *requests, uint32_t count)
{
    call self = {client, borrow(client), requests, requests + count, .unfinished = count};
    if (self.session == NULL) {
        return kvf_out_of_memory("a connection");
    }
    kvf_error_keep(&self.error, drive(&self));
    for (lane *own = self.session->lanes; own < self.session->lanes + LANES; own++) {
        if (own->is_running) {
            stop(&self, own);
        }
        own->attempt.request = NULL;
    }
    give_back(client, self.session);
    return kvf_error_raise(&self.error);
}

kvf_status kvf_s3_run(kvf_s3_client *client, kvf_s3_request *requests, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        requests[i].outcome = KVF_FAILED;
    }
    return count == 0 ? KVF_OK
           : client->has_timed_out
               ? kvf_fail(KVF_ERROR_UNAVAILABLE, "it has timed out, and is not back")
               : run(client, requests, count);
}

/* Without the right to list, S3 would also answer "forbidden" for every object that it lacks. */
static kvf_status probe(kvf_s3_client *client)
{
    char query[KVF_S3_QUERY_BYTES];
    kvf_s3_list_query(query, &client->settings, &(kvf_listing){.folder = "", .page_keys = 1});
    kvf_s3_request request = {.query = query};
    return run(client, &request, 1);
}

static void look_for_server(void *state)
{
    kvf_s3_client *client = state;
    if ((client->has_timed_out || !client->is_up) && !client->is_aborted) {
        int64_t deadline = kvf_deadline(client->timeout_ns);
        client->has_timed_out = probe(client) != KVF_OK && kvf_now() >= deadline;
    }
}

kvf_status kvf_s3_client_open(kvf_s3_client *client, const kvf_store_desc *desc,
                              kvf_interrupt interrupt)
{
    pthread_mutex_init(&client->lock, NULL);
    kvf_ticker_init(&client->prober, "kvf-s3-probe", PROBE_NS, look_for_server, client);
    KVF_TRY(kvf_s3_read_settings(&client->settings, desc));
    KVF_TRY(kvf_curl_load());
    if (client->settings.session_token[0] != '\0') {
        snprintf(client->token_header, sizeof client->token_header, "x-amz-security-token: %s",
                 client->settings.session_token);
    }
    client->timeout_ns = kvf_remote_timeout(desc);
    client->server_time = time(NULL) * INT64_C(1000000000) - kvf_now();
    client->interrupt = interrupt;
    kvf_status status = probe(client);
    client->interrupt = (kvf_interrupt){0};
    if (status == KVF_ERROR_INVALID) {
        return kvf_fail(status, "cannot use the S3 server: %s", kvf_last_error());
    }
    return status == KVF_ERROR_INTERRUPTED ? status : kvf_ticker_start(&client->prober);
}

void kvf_s3_client_close(kvf_s3_client *client)
{
    client->is_aborted = true;
    kvf_ticker_stop(&client->prober);
    for (kvf_s3_session *session = SLIST_FIRST(&client->idle), *next; session != NULL;
         session = next) {
        next = SLIST_NEXT(session, link);
        free_session(session);
    }
    pthread_mutex_destroy(&client->lock);
    explicit_bzero(&client->settings, sizeof client->settings);
    explicit_bzero(client->token_header, sizeof client->token_header);
}
