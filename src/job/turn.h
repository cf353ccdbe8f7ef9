/* Order among copies that have no stream: each starts after the earlier copies that write what it
 * uses or read what it writes. Others pass it, so a backlog of writes does not hold up a read. */
#ifndef KVF_JOB_TURN_H
#define KVF_JOB_TURN_H

#include "job/job.h"

kvf_status kvf_turn_create(kvf_job *job);
void kvf_turn_free(kvf_turn *turn);

/* For an admitted job. If this returns false, the job is started when its turn comes. */
bool kvf_turn_is_now(kvf_job *job);

/* Starts the copies that waited only for this one. Needs the context's lock. */
void kvf_turns_pass(kvf_job *retiring);

#endif
