#include "daemon.h"

#include <stdio.h>
#include <unistd.h>

/* Not under XDG_RUNTIME_DIR, which a service lacks and a logout removes. */
const char *socket_of(path_value *given)
{
    if (given->name == NULL) {
        snprintf(given->buffer, sizeof given->buffer, "/tmp/kvferry-%u.sock", geteuid());
        given->name = given->buffer;
    }
    return given->name;
}

const char *eviction_name(unsigned choice)
{
    static const char *const names[] = {"density", "lru", NULL};
    return names[choice];
}
