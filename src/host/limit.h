/* How much memory and how many cores the process may have. */
#ifndef KVF_HOST_LIMIT_H
#define KVF_HOST_LIMIT_H

#include "kvferry.h"

/* Refuses a size that the machine, or a cgroup, could only meet by killing a process. */
kvf_status kvf_memory_check_room(uint64_t bytes);

/* What the machine and the cgroups have left, with caches and without swap. */
uint64_t kvf_memory_available(void);

/* The cores' worth of time that the cgroups allow, rounded up; UINT64_MAX: no quota. */
uint64_t kvf_cpu_quota(void);

#endif
