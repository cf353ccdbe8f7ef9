/* One connection to one server, signed in. */
#ifndef KVF_STORE_REMOTE_LINK_H
#define KVF_STORE_REMOTE_LINK_H

#include "store/remote/resp.h"
#include "store/remote/tls.h"

typedef struct kvf_link {
    kvf_socket socket;
    kvf_tls_session session;
    kvf_source source;
} kvf_link;

/* `tls` may be NULL. Fails with KVF_ERROR_INVALID where the server refuses us, or we the server.
 * Call kvf_link_close even then. */
kvf_status kvf_link_open(kvf_link *link, const kvf_endpoint *endpoint, const kvf_url *url,
                         const kvf_tls *tls, int64_t deadline);
void kvf_link_close(kvf_link *link);

kvf_status kvf_link_send(kvf_link *link, struct iovec *parts, size_t count);
/* Sends one whole command, and reads its reply. */
kvf_status kvf_link_ask(kvf_link *link, const char *command, size_t bytes, kvf_reply *reply);

#endif
