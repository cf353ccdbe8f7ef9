/* Lets the suites, which are written in CUDA's calls, run on the fake CANN runtime. */
#ifndef KVF_SUPPORT_ASCEND_H
#define KVF_SUPPORT_ASCEND_H

#include "fake_ascend/extra_calls.h"
#include "support/rig.h"

extern kvf_acl acl;

/* Fills `acl`, and the members of `cuda` and `extra` that have a twin in CANN. The calls act on
 * device 0. Returns the library, or NULL. */
void *translate_to_ascend(const char *library_name);

#endif
