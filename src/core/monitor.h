/* The thread that notices a lost device, and retires copies that nobody waits for. It calls the
 * driver and may block there, so no stream ever depends on it. */
#ifndef KVF_CORE_MONITOR_H
#define KVF_CORE_MONITOR_H

#include "kvferry.h"

/* Needs the context's attach_lock. */
kvf_status kvf_monitor_start(kvf_context *context);
void kvf_monitor_stop(kvf_context *context);

#endif
