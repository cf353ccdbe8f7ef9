/* The store's counters, as numbers and as Prometheus text, and its log. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "store/store.h"

static const struct {
    const char *name, *meaning;
} counters[] = {
#define DESCRIBE(constant, name, meaning) {name, meaning},
    KVF_STORE_COUNTERS(DESCRIBE)
#undef DESCRIBE
};

void kvf_store_complain(kvf_store *store, kvf_tally kind, uint64_t count)
{
    if (store->tallies[kind] == 0 && store->log != NULL) {
        store->log(store->log_user, KVF_LOG_WARNING, kvf_last_error());
    }
    store->tallies[kind] += count;
}

const char *kvf_store_counter_name(uint32_t counter)
{
    return counter < KVF_TALLIES ? counters[counter].name : NULL;
}

kvf_status kvf_store_counters(kvf_store *store, uint64_t *values, uint32_t count)
{
    KVF_TRY(kvf_store_check(store));
    if (values == NULL && count > 0) {
        return kvf_fail(KVF_ERROR_INVALID, "values is NULL");
    }
    uint64_t now[KVF_TALLIES];
    pthread_mutex_lock(&store->lock);
    memcpy(now, store->tallies, sizeof now);
    if (store->host_keeps) {
        now[KVF_TALLY_HOST_EVICTIONS] += store->host.evictions;
        now[KVF_TALLY_HOST_BLOCKS] = store->host.listed;
        now[KVF_TALLY_HOST_CAPACITY] = store->host.capacity;
    }
    if (store->disk != NULL) {
        now[KVF_TALLY_DISK_EVICTIONS] += store->disk->table.evictions;
        now[KVF_TALLY_DISK_BLOCKS] = store->disk->table.listed;
        now[KVF_TALLY_DISK_CAPACITY] = store->disk->table.capacity;
    }
    now[KVF_TALLY_QUEUED_BLOCKS] = store->queue_tail - store->queue_head;
    pthread_mutex_unlock(&store->lock);
    for (uint32_t i = 0; i < count; i++) {
        values[i] = i < KVF_TALLIES ? now[i] : 0;
    }
    return KVF_OK;
}

kvf_status kvf_store_metrics(kvf_store *store, char **text)
{
    uint64_t values[KVF_TALLIES];
    KVF_TRY(kvf_store_counters(store, values, KVF_TALLIES));
    if (text == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "text is NULL");
    }
    char label[3 * KVF_STORE_MAX_NAMESPACE_BYTES + 1];
    kvf_schema_print_name(&store->schema, label, sizeof label);
    char *made = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&made, &bytes);
    bool written = out != NULL;
    for (uint32_t i = 0; written && i < KVF_TALLIES; i++) {
        bool gauge = i >= KVF_TALLY_HOST_BLOCKS;
        char name[64];
        snprintf(name, sizeof name, "kvferry_store_%s%s", counters[i].name, gauge ? "" : "_total");
        written = fprintf(out, "# HELP %s %s\n# TYPE %s %s\n%s{namespace=\"%s\"} %" PRIu64 "\n",
                          name, counters[i].meaning, name, gauge ? "gauge" : "counter", name, label,
                          values[i]) > 0;
    }
    if (out == NULL || fclose(out) != 0 || !written || made == NULL) {
        free(made);
        return kvf_out_of_memory("the metrics");
    }
    *text = made;
    return KVF_OK;
}
