/* Calls in libraries that are opened at run time. */
#ifndef KVF_HOST_LIBRARY_H
#define KVF_HOST_LIBRARY_H

#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

/* Stores the symbol's address, or NULL, at `call`, a function pointer. */
static inline bool kvf_library_find(void *library, const char *name, void *call)
{
    void *address = dlsym(library, name);
    memcpy(call, &address, sizeof address);
    return address != NULL;
}

#endif
