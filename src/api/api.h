/* What the files behind the public calls share. */
#ifndef KVF_API_API_H
#define KVF_API_API_H

#include "kvferry.h"

/* context.c: the owner and each ticket hold the context, and the last to drop it frees it. */
void kvf_context_drop(kvf_context *context);

/* pools.c: for a context with no copy left. */
void kvf_pools_close(kvf_context *context);

/* monitor.c */
void kvf_monitor_init(kvf_context *context);

#endif
