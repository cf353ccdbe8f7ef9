/* Waiting for a stream, also where the driver refuses to. */
#include <stdio.h>

#include "accel/accel.h"
#include "core/error.h"
#include "host/thread.h"

#define MAX_SILENCE (1000 * KVF_MILLISECOND)

kvf_status kvf_accel_drain(kvf_accel *accel, void *stream, kvf_stream_call wait,
                           kvf_stream_call query)
{
    kvf_status status = wait(accel, stream);
    if (status == KVF_OK) {
        return KVF_OK;
    }
    char cause[KVF_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", kvf_last_error());
    for (int64_t since = kvf_now(), heard = since; kvf_now() - heard < MAX_SILENCE;) {
        kvf_status state = query(accel, stream);
        if (state == KVF_PENDING) {
            heard = kvf_now();
        } else if (state != KVF_OK && state != KVF_ERROR_DEVICE_LOST) {
            state = wait(accel, stream);
        }
        if (state == KVF_OK || state == KVF_ERROR_DEVICE_LOST) {
            return state == KVF_OK ? kvf_fail(status, "%s", cause) : state;
        }
        kvf_pause(since, 0);
    }
    return kvf_fail(KVF_ERROR_DEVICE_LOST, "the driver does not say whether a stream is busy: %s",
                    cause);
}
