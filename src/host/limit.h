/* How much memory the process may have. */
#ifndef KVF_HOST_LIMIT_H
#define KVF_HOST_LIMIT_H

#include "kvferry.h"

/* Refuses a size that the machine, or a cgroup, could only meet by killing a process. */
kvf_status kvf_memory_check_room(uint64_t bytes);

#endif
