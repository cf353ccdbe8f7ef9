/* kvferry status: a daemon's state, for a person or as JSON. */
#include "command.h"
#include "daemon.h"
#include "host/thread.h"
#include "json.h"
#include "operate/snapshot.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SECOND_NS (1000 * KVF_MILLISECOND)
#define ROW "%-8s%11s%11s%7s%11s%11s%11s%11s%11s\n"

static const struct tier {
    const char *name;
    kvf_stat bytes, capacity, blocks, hits, read, written, victims, ages;
} local_tiers[] = {
    {"host", KVF_STAT_HOST_BYTES, KVF_STAT_HOST_CAPACITY_BYTES, KVF_STAT_HOST_BLOCKS,
     KVF_STAT_HOST_HITS, KVF_STAT_HOST_READ_BYTES, KVF_STAT_PUT_STORED_BYTES, KVF_STAT_HOST_VICTIMS,
     KVF_STAT_HOST_VICTIM_MILLISECONDS},
    {"disk", KVF_STAT_DISK_BYTES, KVF_STAT_DISK_CAPACITY_BYTES, KVF_STAT_DISK_BLOCKS,
     KVF_STAT_DISK_HITS, KVF_STAT_DISK_READ_BYTES, KVF_STAT_DISK_WRITE_BYTES, KVF_STAT_DISK_VICTIMS,
     KVF_STAT_DISK_VICTIM_MILLISECONDS},
};

static const struct {
    const char *name;
    kvf_stat calls, microseconds;
} latencies[] = {
    {"put", KVF_STAT_PUT_CALLS, KVF_STAT_PUT_MICROSECONDS},
    {"get", KVF_STAT_GET_CALLS, KVF_STAT_GET_MICROSECONDS},
    {"disk read", KVF_STAT_DISK_READ_CALLS, KVF_STAT_DISK_READ_MICROSECONDS},
    {"disk write", KVF_STAT_DISK_WRITE_CALLS, KVF_STAT_DISK_WRITE_MICROSECONDS},
    {"remote read", KVF_STAT_REMOTE_READ_CALLS, KVF_STAT_REMOTE_READ_MICROSECONDS},
    {"remote write", KVF_STAT_REMOTE_WRITE_CALLS, KVF_STAT_REMOTE_WRITE_MICROSECONDS},
};

static double ratio(const uint64_t *values, kvf_stat part, kvf_stat whole)
{
    return values[whole] > 0 ? (double)values[part] / (double)values[whole] : NAN;
}

typedef struct hit_rate {
    const char *unit;
    uint64_t asked;
    double now, doubled; /* the second with twice the host memory */
} hit_rate;

/* An engine that records its requests may never look up what is absent. It puts that instead, so
 * the share of its puts that more memory would have spared is the share of its misses. */
static hit_rate hit_rate_of(const uint64_t *v, bool in_tokens)
{
    if (!in_tokens) {
        return (hit_rate){"keys", v[KVF_STAT_LOOKUP_KEYS],
                          ratio(v, KVF_STAT_LOOKUP_HITS, KVF_STAT_LOOKUP_KEYS),
                          ratio(v, KVF_STAT_LOOKUP_DOUBLED_HITS, KVF_STAT_LOOKUP_KEYS)};
    }
    const double now = ratio(v, KVF_STAT_REQUEST_HIT_TOKENS, KVF_STAT_REQUEST_TOKENS);
    const double spared = (double)smaller(v[KVF_STAT_PUT_REFILLS], v[KVF_STAT_PUT_BLOCKS]) /
                          (double)larger(v[KVF_STAT_PUT_BLOCKS], 1);
    return (hit_rate){"tokens", v[KVF_STAT_REQUEST_TOKENS], now, now + (1 - now) * spared};
}

static bool has_tokens(const uint64_t *v)
{
    return v[KVF_STAT_REQUEST_TOKENS] > 0;
}

static size_text format(double number, int decimals, const char *unit)
{
    size_text shown = {"-"};
    if (!isnan(number)) {
        snprintf(shown.text, sizeof shown.text, "%.*f%s", decimals, number, unit);
    }
    return shown;
}

static size_text format_count(uint64_t count)
{
    return format((double)count, 0, "");
}

static size_text format_percent(double share)
{
    return format(100 * share, 1, "%");
}

static size_text format_packing(const uint64_t *values)
{
    return format(ratio(values, KVF_STAT_PUT_BYTES, KVF_STAT_PUT_STORED_BYTES), 2, "x");
}

static size_text format_time(double seconds)
{
    return seconds < 1          ? format(1000 * seconds, 2, " ms")
           : seconds < 120      ? format(seconds, 1, " s")
           : seconds < 2 * 3600 ? format(seconds / 60, 0, " min")
                                : format(seconds / 3600, 1, " h");
}

static void print_tiers(const snapshot *now)
{
    const uint64_t *v = now->values;
    printf(ROW, "tier", "used", "size", "full", "blocks", "hits", "read", "written", "evict age");
    for (const struct tier *t = local_tiers; t < local_tiers + LENGTH(local_tiers); t++) {
        if (v[t->capacity] > 0) {
            printf(ROW, t->name, format_size(v[t->bytes]).text, format_size(v[t->capacity]).text,
                   format_percent(ratio(v, t->bytes, t->capacity)).text,
                   format_count(v[t->blocks]).text, format_count(v[t->hits]).text,
                   format_size(v[t->read]).text, format_size(v[t->written]).text,
                   format_time(ratio(v, t->ages, t->victims) / 1000).text);
        }
    }
    if (now->settings.remote != 0) {
        printf(ROW, "remote", "-", "-", "-", "-", format_count(v[KVF_STAT_REMOTE_HITS]).text,
               format_size(v[KVF_STAT_REMOTE_READ_BYTES]).text,
               format_size(v[KVF_STAT_REMOTE_WRITE_BYTES]).text, "-");
    }
}

static void print_latencies(const uint64_t *v)
{
    bool has_any = false;
    printf("mean time  ");
    for (size_t i = 0; i < LENGTH(latencies); i++) {
        const double mean = ratio(v, latencies[i].microseconds, latencies[i].calls);
        if (!isnan(mean)) {
            printf("%s%s %s", has_any ? ", " : "", latencies[i].name, format_time(mean / 1e6).text);
            has_any = true;
        }
    }
    puts(has_any ? "" : "-");
}

static void print_totals(const snapshot *now)
{
    const uint64_t *v = now->values;
    const hit_rate rate = hit_rate_of(v, has_tokens(v));
    if (rate.asked == 0) {
        puts("hit rate   nothing has been looked up yet");
    } else {
        printf("hit rate   %s of %" PRIu64 " %s; about %s with twice the host memory\n",
               format_percent(rate.now).text, rate.asked, rate.unit,
               format_percent(rate.doubled).text);
    }
    print_latencies(v);
    printf("packing    %s\n", format_packing(v).text);
    printf("blocks     %" PRIu64 " leased, %" PRIu64 " waiting to be written\n",
           v[KVF_STAT_LEASED_BLOCKS], v[KVF_STAT_QUEUED_BLOCKS]);
    printf("errors     %" PRIu64 " disk, %" PRIu64 " remote, %" PRIu64 " damaged blocks\n",
           v[KVF_STAT_DISK_ERRORS], v[KVF_STAT_REMOTE_ERRORS], v[KVF_STAT_DAMAGED]);
    if (now->settings.remote != 0) {
        printf("server     %s\n", v[KVF_STAT_REMOTE_UP] != 0 ? "up" : "DOWN");
    }
}

static void print_change(const snapshot *now, const snapshot *before)
{
    uint64_t v[KVF_STATS];
    for (int stat = 0; stat < KVF_STATS; stat++) {
        v[stat] = now->values[stat] - before->values[stat];
    }
    const double ns = (double)(now->taken_at - before->taken_at);
    const hit_rate rate = hit_rate_of(v, has_tokens(now->values));
    printf("just now   ");
    if (rate.asked == 0) {
        printf("no lookups");
    } else {
        printf("hit rate %s of %" PRIu64 " %s", format_percent(rate.now).text, rate.asked,
               rate.unit);
    }
    printf(", gets %.2f GB/s, puts %.2f GB/s\n", (double)v[KVF_STAT_HOST_READ_BYTES] / ns,
           (double)v[KVF_STAT_PUT_STORED_BYTES] / ns);
}

/* Names come last in a row, since they may be long. */
static void print_users(const snapshot *now)
{
    static const char space_row[] = "%8s%11s%11s%10s%9s  %s\n";
    static const char client_row[] = "%8s%11s  %s\n";
    if (now->space_count > 0) {
        putchar('\n');
        printf(space_row, "clients", "host", "disk", "hit rate", "packing", "namespace");
    }
    for (const name_space *s = now->spaces; s < now->spaces + now->space_count; s++) {
        printf(space_row, format_count(s->clients).text,
               format_size(s->values[KVF_STAT_HOST_BYTES]).text,
               format_size(s->values[KVF_STAT_DISK_BYTES]).text,
               format_percent(hit_rate_of(s->values, has_tokens(s->values)).now).text,
               format_packing(s->values).text, shown_name(s));
    }
    putchar('\n');
    if (now->client_count == 0) {
        puts("No client is connected.");
        return;
    }
    printf(client_row, "process", "connected", "namespace");
    for (const client *c = now->clients; c < now->clients + now->client_count; c++) {
        printf(client_row, format(c->process > 0 ? (double)c->process : NAN, 0, "").text,
               format_time((double)c->connected_ns / 1e9).text, shown_name(c->space));
    }
}

static void print_text(const snapshot *now, const snapshot *before, const char *socket)
{
    char path[4 * sizeof(struct sockaddr_un)];
    kvf_escape(path, sizeof path, kvf_text_of(socket));
    printf("The daemon at %s ", path);
    if (now->process > 0) { /* one in another container may have no id here */
        printf("is process %" PRId64 ", and ", now->process);
    }
    printf("evicts by %s.\n\n", eviction_name(now->settings.eviction == KVF_EVICTION_LRU));
    print_tiers(now);
    putchar('\n');
    print_totals(now);
    if (before != NULL && before->process == now->process &&
        before->values[KVF_STAT_LOOKUP_KEYS] <= now->values[KVF_STAT_LOOKUP_KEYS]) {
        print_change(now, before);
    }
    print_users(now);
}

static void json_counters(json *out, const uint64_t *v, bool is_whole)
{
    const hit_rate rate = hit_rate_of(v, has_tokens(v));
    json_number(out, "hit_rate", rate.now);
    json_number(out, "doubled_hit_rate", rate.doubled);
    json_text(out, "hit_rate_unit", rate.unit);
    json_number(out, "packing", ratio(v, KVF_STAT_PUT_BYTES, KVF_STAT_PUT_STORED_BYTES));
    json_open(out, "counters", '{');
    for (int stat = 0; stat < KVF_STATS; stat++) {
        if (is_whole || is_by_name_space(stat)) {
            json_number(out, kvf_stats[stat].name, (double)v[stat]);
        }
    }
    json_close(out, '}');
}

static void print_json(const snapshot *now, const char *socket)
{
    json out = {0};
    json_open(&out, NULL, '{');
    json_text(&out, "socket", socket);
    json_number(&out, "process", now->process > 0 ? (double)now->process : NAN);
    json_text(&out, "eviction", eviction_name(now->settings.eviction == KVF_EVICTION_LRU));
    json_text(&out, "server",
              now->settings.remote == 0              ? NULL
              : now->values[KVF_STAT_REMOTE_UP] != 0 ? "up"
                                                     : "down");
    json_counters(&out, now->values, true);
    json_open(&out, "namespaces", '[');
    for (const name_space *s = now->spaces; s < now->spaces + now->space_count; s++) {
        json_open(&out, NULL, '{');
        json_text(&out, "namespace", s->name);
        json_counters(&out, s->values, false);
        json_close(&out, '}');
    }
    json_close(&out, ']');
    json_open(&out, "clients", '[');
    for (const client *c = now->clients; c < now->clients + now->client_count; c++) {
        json_open(&out, NULL, '{');
        json_number(&out, "process", c->process > 0 ? (double)c->process : NAN);
        json_number(&out, "connected_seconds", (double)c->connected_ns / 1e9);
        json_text(&out, "namespace", c->space->name);
        json_close(&out, '}');
    }
    puts("]}");
}

/* With a period, it outlasts the daemon's restarts, and ends only when its output is lost. */
static bool show(const char *socket, bool as_json, uint64_t period_ns)
{
    snapshot before = {0};
    for (bool has_before = false;;) {
        snapshot now;
        const bool answers = snapshot_take(&now, socket) == KVF_OK;
        if (period_ns > 0 && !as_json) {
            fputs(isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n", stdout);
            fflush(stdout);
        }
        if (!answers) {
            complain("%s", kvf_last_error());
        } else if (as_json) {
            print_json(&now, socket);
        } else {
            print_text(&now, has_before ? &before : NULL, socket);
        }
        snapshot_free(&now);
        if (period_ns == 0 || fflush(stdout) != 0 || ferror(stdout)) {
            return answers;
        }
        before = now; /* for its totals */
        has_before = answers;
        nanosleep(&(struct timespec){period_ns / SECOND_NS, period_ns % SECOND_NS}, NULL);
    }
}

int status_command(int argc, char **argv)
{
    path_value socket = {0};
    bool as_json = false;
    bool watches = false;
    uint64_t period_ns = 0;
    const flag flags[] = {
        {"--socket", SOCKET_HELP, .path = &socket},
        {"--watch", "keep refreshing, until Ctrl-C", .on = &watches},
        {"--interval", "between refreshes; it implies --watch (default: 2s)",
         .duration = &period_ns},
        {"--json", "print JSON, one line for each refresh", .on = &as_json},
    };
    const flags_outcome outcome = flags_read(flags, LENGTH(flags), argc, argv);
    if (outcome != FLAGS_READ) {
        return outcome == FLAGS_BAD ? EXIT_USAGE : EXIT_SUCCESS;
    }
    period_ns = watches && period_ns == 0 ? 2 * SECOND_NS : period_ns;
    return show(socket_of(&socket), as_json, period_ns) ? EXIT_SUCCESS : EXIT_FAILURE;
}
