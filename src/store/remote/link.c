#include "store/remote/link.h"

#include <stdio.h>
#include <string.h>

#include "core/error.h"

kvf_status kvf_link_send(kvf_link *link, struct iovec *parts, size_t count)
{
    return link->session.ssl != NULL ? kvf_tls_send(&link->session, parts, count)
                                     : kvf_socket_send(&link->socket, parts, count);
}

kvf_status kvf_link_ask(kvf_link *link, const char *command, size_t bytes, kvf_reply *reply)
{
    KVF_TRY(kvf_link_send(link, &(struct iovec){(void *)command, bytes}, 1));
    kvf_resp resp = {0};
    kvf_status status = kvf_resp_read(&resp, link->source, reply);
    kvf_resp_free(&resp);
    return status;
}

static char *append_secret(char *to, const kvf_secret *secret)
{
    to += sprintf(to, "$%zu\r\n", secret->count);
    return stpcpy(mempcpy(to, secret->bytes, secret->count), "\r\n");
}

/* What a server says to AUTH is never passed on, because some quote the arguments. */
static kvf_status authenticate(kvf_link *link, const kvf_url *url)
{
    char command[2 * KVF_MAX_SECRET_BYTES + 64];
    char *end = command + sprintf(command, "*%d\r\n$4\r\nAUTH\r\n", url->user.count > 0 ? 3 : 2);
    end = url->user.count > 0 ? append_secret(end, &url->user) : end;
    end = append_secret(end, &url->password);
    kvf_reply reply = {0};
    kvf_status status = kvf_link_ask(link, command, (size_t)(end - command), &reply);
    explicit_bzero(command, sizeof command);
    KVF_TRY(status);
    if (reply.type == KVF_REPLY_STATUS) {
        return KVF_OK;
    }
    /* A full server says so to whatever comes first. */
    if (strstr(reply.text, "ERR max number of clients") == reply.text) {
        return kvf_fail(KVF_ERROR_UNAVAILABLE, "it has too many clients");
    }
    return reply.type == KVF_REPLY_ERROR
               ? kvf_fail(KVF_ERROR_INVALID, "it refuses the user or the password")
               : kvf_fail(KVF_ERROR_UNAVAILABLE, "its reply does not fit the command");
}

static kvf_status select_database(kvf_link *link, uint32_t database)
{
    char number[16];
    char command[64];
    int digits = snprintf(number, sizeof number, "%u", database);
    snprintf(command, sizeof command, "*2\r\n$6\r\nSELECT\r\n$%d\r\n%s\r\n", digits, number);
    kvf_reply reply = {0};
    KVF_TRY(kvf_link_ask(link, command, strlen(command), &reply));
    return reply.type == KVF_REPLY_STATUS
               ? KVF_OK
               : kvf_fail(KVF_ERROR_INVALID, "it refuses database %u: %s", database, reply.text);
}

static kvf_status greet(kvf_link *link)
{
    kvf_reply reply = {0};
    static const char ping[] = "*1\r\n$4\r\nPING\r\n";
    KVF_TRY(kvf_link_ask(link, ping, strlen(ping), &reply));
    if (kvf_reply_is_error(&reply, "NOAUTH")) {
        return kvf_fail(KVF_ERROR_INVALID, "it needs a password");
    }
    return reply.type == KVF_REPLY_STATUS || kvf_reply_is_error(&reply, "NOPERM")
               ? KVF_OK
               : kvf_fail(KVF_ERROR_UNAVAILABLE, "it is not ready: %s", reply.text);
}

kvf_status kvf_link_open(kvf_link *link, const kvf_endpoint *endpoint, const kvf_url *url,
                         const kvf_tls *tls, int64_t deadline)
{
    *link = (kvf_link){.socket = {.fd = -1, .deadline = deadline},
                       .session = {.tls = tls, .socket = &link->socket},
                       .source = {kvf_socket_receive, &link->socket}};
    KVF_TRY(kvf_socket_connect(&link->socket, endpoint));
    if (tls != NULL) {
        link->source = (kvf_source){kvf_tls_receive, &link->session};
        KVF_TRY(kvf_tls_start(&link->session, endpoint->host));
    }
    if (url->password.count > 0 || url->user.count > 0) {
        KVF_TRY(authenticate(link, url));
    }
    KVF_TRY(greet(link));
    return url->database != 0 ? select_database(link, url->database) : KVF_OK;
}

void kvf_link_close(kvf_link *link)
{
    kvf_tls_stop(&link->session);
    kvf_socket_close(&link->socket);
}
