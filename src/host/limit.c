#include "host/limit.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>

#include "core/error.h"
#include "core/util.h"

#define NO_LIMIT UINT64_MAX

static uint64_t read_limit(const char *path)
{
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return NO_LIMIT;
    }
    char text[32];
    char *end = text;
    uint64_t limit = fgets(text, sizeof text, file) != NULL ? strtoull(text, &end, 10) : 0;
    fclose(file);
    return end != text ? limit : NO_LIMIT; /* it may say "max" */
}

/* Every group above limits it too. In a container, only the top one may be there to read. */
static uint64_t lowest_limit(const char *mount, char *group, const char *name)
{
    uint64_t limit = NO_LIMIT;
    for (char *end = group + strcspn(group, "\n"); end != NULL; end = strrchr(group, '/')) {
        *end = '\0';
        char path[PATH_MAX + 64];
        snprintf(path, sizeof path, "%s%s/%s", mount, group, name);
        limit = kvf_min(limit, read_limit(path));
    }
    return limit;
}

/* A line is number:controllers:group, and version 2 names no controller. */
static uint64_t cgroup_limit(void)
{
    uint64_t limit = NO_LIMIT;
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (file == NULL) {
        return limit;
    }
    for (char line[PATH_MAX]; fgets(line, sizeof line, file) != NULL;) {
        char *group = line;
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (group != NULL && controllers[0] == '\0') {
            limit = kvf_min(limit, lowest_limit("/sys/fs/cgroup", group, "memory.max"));
        } else if (group != NULL && strstr(controllers, "memory") != NULL) {
            limit = kvf_min(limit,
                            lowest_limit("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes"));
        }
    }
    fclose(file);
    return limit;
}

kvf_status kvf_memory_check_room(uint64_t bytes)
{
    struct sysinfo facts;
    uint64_t machine = sysinfo(&facts) == 0 ? (uint64_t)facts.totalram * facts.mem_unit : NO_LIMIT;
    uint64_t limit = bytes > machine ? machine : kvf_min(machine, cgroup_limit());
    return bytes <= limit
               ? KVF_OK
               : kvf_fail(KVF_ERROR_NO_MEMORY, "the pool needs %" PRIu64 " bytes, and %s %" PRIu64,
                          bytes, limit == machine ? "the machine has" : "the cgroup's limit is",
                          limit);
}
