/* An index of what the oldest copies in flight touch, so that a long backlog is not read through
 * for each new copy. All calls need the context's lock. */
#ifndef KVF_JOB_BACKLOG_H
#define KVF_JOB_BACKLOG_H

#include "job/job.h"

/* Adds this copy and all before it. False where memory runs out. */
bool kvf_backlog_add_up_to(kvf_job *last);
void kvf_backlog_remove(kvf_job *job);

/* The latest copy, up to one in the index, that `job` must wait for; or NULL. Where two copies name
 * the same memory in different ways, it goes by whole pools. */
kvf_job *kvf_backlog_find_conflict(const kvf_job *job, const kvf_job *last);

#endif
