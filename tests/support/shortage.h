/* Stands in for the calls that get memory and threads: see `allocators` in CMakeLists.txt. */
#ifndef KVF_SUPPORT_SHORTAGE_H
#define KVF_SUPPORT_SHORTAGE_H

#include "support/rig.h"

/* The suite defines this. It is asked at each request, on any thread. */
bool runs_out(void);

extern _Atomic int64_t mapped_pages;

#endif
