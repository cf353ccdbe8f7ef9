/* A TCP connection whose calls block until a deadline, and raise no signal. */
#ifndef KVF_STORE_REMOTE_SOCKET_H
#define KVF_STORE_REMOTE_SOCKET_H

#include <sys/uio.h>

#include "store/remote/url.h"

typedef struct kvf_socket {
    int fd; /* -1: closed */
    int64_t deadline;
    bool failed, timed_out;
} kvf_socket;

/* These fail with KVF_ERROR_UNAVAILABLE. */
kvf_status kvf_socket_connect(kvf_socket *socket, const kvf_endpoint *endpoint);
kvf_status kvf_socket_send(kvf_socket *socket, struct iovec *parts,
                           size_t count); /* uses them up */
kvf_status kvf_socket_receive(void *socket, void *into, size_t capacity, size_t *count);

void kvf_socket_close(kvf_socket *socket);

#endif
