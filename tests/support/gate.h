/* Holds a stream still, so that a test decides what comes first. */
#ifndef KVF_SUPPORT_GATE_H
#define KVF_SUPPORT_GATE_H

#include "support/rig.h"

typedef struct gate gate;

/* Work that is enqueued on the stream from now on waits until the gate opens. */
gate *gate_close(void *stream);
/* Fails if the gate had to open by itself, which means that a call waited for the stream. */
void gate_open(gate *closed);
/* The gate opens by itself after that long. */
void stall_stream(void *stream, int64_t milliseconds);

#endif
