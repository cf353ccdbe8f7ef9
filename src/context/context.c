#include "context/context.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

void kvf_log(kvf_context *context, kvf_log_level level, const char *format, ...)
{
    if (context->settings.log == NULL || level > context->settings.log_level) {
        return;
    }
    char message[2 * KVF_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    context->settings.log(context->settings.log_user, level, message);
}

void kvf_fall_back(kvf_context *context, kvf_counter counter, const char *detail)
{
#define COUNTER_WARNING(constant, name, warning) warning,
    static const char *const warnings[] = {KVF_COUNTERS(COUNTER_WARNING)};
    if (atomic_fetch_add_explicit(&context->counters[counter], 1, memory_order_relaxed) == 0) {
        kvf_log(context, KVF_LOG_WARNING, "%s%s%s", warnings[counter], detail != NULL ? ": " : "",
                detail != NULL ? detail : "");
    }
}

kvf_status kvf_context_check(const kvf_context *context)
{
    if (context == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "context is NULL");
    }
    bool forked = context->process != 0 ? context->process != getpid()
                                        : *(const char *)kvf_pointer(context->fork_page.start) == 0;
    if (forked) {
        return kvf_fail(KVF_ERROR_FORKED,
                        "this context belongs to the parent process; create one after the fork");
    }
    return KVF_OK;
}

kvf_status kvf_context_check_interrupt(const kvf_context *context)
{
    const kvf_context_desc *settings = &context->settings;
    return settings->interrupt != NULL && settings->interrupt(settings->interrupt_user) != 0
               ? kvf_fail(KVF_ERROR_INTERRUPTED, "the call was interrupted")
               : KVF_OK;
}

kvf_status kvf_io_transfer(kvf_context *context, const kvf_io_op *op, kvf_io_buffer *bounce,
                           int *os_error)
{
    bool bounced = false;
    kvf_count(context, KVF_COUNT_FILE_OPERATIONS, op->file->error == 0);
    kvf_status status = kvf_io_run(&context->io, op, bounce, &bounced);
    if (status != KVF_OK) {
        *os_error = kvf_last_os_error();
    }
    if (bounced && !op->never_aligned) {
        kvf_fall_back(context, KVF_COUNT_BOUNCE, NULL);
    }
    return status;
}
