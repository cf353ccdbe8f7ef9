/* Names of the public enums. */
#include "core/counters.h"
#include "core/util.h"
#include "kvferry.h"

#define NAME_OF(names, value) ((size_t)(value) < KVF_LENGTH(names) ? (names)[value] : "unknown")

const char *kvf_version(void)
{
    return KVF_VERSION;
}

const char *kvf_status_name(kvf_status status)
{
    static const char *const names[] = {"ok",
                                        "pending",
                                        "invalid argument",
                                        "out of range",
                                        "out of memory",
                                        "unavailable",
                                        "driver error",
                                        "device lost",
                                        "I/O error",
                                        "graph capture",
                                        "forked",
                                        "damaged data",
                                        "miss",
                                        "interrupted"};
    return NAME_OF(names, status);
}

const char *kvf_route_name(kvf_route route)
{
    static const char *const names[] = {"auto", "dma", "staged", "kernel", "cpu", "file"};
    return NAME_OF(names, route);
}

const char *kvf_io_name(kvf_io io)
{
    static const char *const names[] = {"auto", "threads", "io_uring", "cufile"};
    return NAME_OF(names, io);
}

const char *kvf_packing_name(kvf_packing packing)
{
    static const char *const names[] = {"none", "bf16", "fp16", "fp8"};
    return NAME_OF(names, packing);
}

const char *kvf_counter_name(uint32_t counter)
{
#define COUNTER_NAME(constant, name, warning) name,
    static const char *const names[] = {KVF_COUNTERS(COUNTER_NAME)};
    return counter < KVF_LENGTH(names) ? names[counter] : NULL;
}
