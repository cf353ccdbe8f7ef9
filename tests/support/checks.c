/* Assertions that say why, and small helpers. */
#include "support/rig.h"

#include <dirent.h>
#include <glob.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static char description[512];
static _Thread_local uint64_t random_state;

void describe_case(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description, sizeof description, format, arguments);
    va_end(arguments);
}

void fail_at(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vprint_error(format, arguments);
    va_end(arguments);
    print_error("\n  in: %s\n", description);
    _fail(file, line);
    abort();
}

void check_status(const char *file, int line, kvf_status got, kvf_status wanted, const char *words)
{
    char message[512];
    snprintf(message, sizeof message, "%s", kvf_last_error());
    if (got != wanted) {
        fail_at(file, line, "got %s, not %s (last error: %s)", kvf_status_name(got),
                kvf_status_name(wanted), message);
    }
    if (words != NULL && (message[0] == '\0' || strstr(message, words) == NULL)) {
        fail_at(file, line, "the message \"%s\" does not say \"%s\"", message, words);
    }
}

void check_driver(const char *file, int line, int error)
{
    if (error != 0) {
        fail_at(file, line, "the driver answered %s (%d)", kvf_cuda_error_name(&cuda, error),
                error);
    }
}

kvf_ticket_info ticket_info(kvf_ticket *ticket)
{
    kvf_ticket_info info = {.size = sizeof info};
    assert_ok(kvf_ticket_query(ticket, &info));
    return info;
}

void assert_finishes(kvf_ticket *ticket)
{
    assert_ok(kvf_ticket_wait(ticket, PATIENCE));
    kvf_ticket_release(ticket);
}

static void release_ticket(void *ticket)
{
    kvf_ticket_release(ticket);
}

kvf_ticket *keep(kvf_ticket *ticket)
{
    defer(release_ticket, ticket);
    return ticket;
}

void assert_failed_positions(kvf_ticket *ticket, const uint64_t *positions, uint64_t count)
{
    kvf_ticket_info info = ticket_info(ticket);
    require(info.failed_count == count, "%llu positions failed, not %llu (%s)",
            (unsigned long long)info.failed_count, (unsigned long long)count, info.message);
    require((info.message[0] != '\0') == (count != 0), "the message is \"%s\"", info.message);
    for (uint64_t i = 0; i < count; i++) {
        require(info.failed[i] == positions[i], "position %llu is listed where %llu should be",
                (unsigned long long)info.failed[i], (unsigned long long)positions[i]);
    }
}

uint64_t mix(uint64_t value)
{
    for (int round = 0; round < 2; round++) {
        value = (value ^ value >> 32) * 0xd6e8feb86659fd93u;
    }
    return value ^ value >> 32;
}

void seed_random(uint64_t seed)
{
    random_state = mix(seed);
}

uint64_t random_below(uint64_t limit)
{
    return limit == 0 ? 0 : mix(++random_state) % limit;
}

uint64_t random_between(uint64_t low, uint64_t high)
{
    return low + random_below(high - low + 1);
}

bool one_in(uint64_t odds)
{
    return random_below(odds) == 0;
}

void shuffle(int64_t *values, uint64_t count)
{
    for (uint64_t left = count; left > 1; left--) {
        uint64_t other = random_below(left);
        int64_t value = values[other];
        values[other] = values[left - 1];
        values[left - 1] = value;
    }
}

void sleep_ms(int64_t milliseconds)
{
    struct timespec pause = {milliseconds / 1000, milliseconds % 1000 * MILLISECOND};
    nanosleep(&pause, NULL);
}

uint64_t resident_bytes(void)
{
    char line[128] = "";
    FILE *file = fopen("/proc/self/statm", "re");
    require(file != NULL && fgets(line, sizeof line, file) != NULL, "cannot read statm");
    fclose(file);
    return strtoull(line + strcspn(line, " "), NULL, 10) * (uint64_t)getpagesize();
}

size_t __sanitizer_get_current_allocated_bytes(void) __attribute__((weak));

int64_t heap_bytes(void)
{
    if (__sanitizer_get_current_allocated_bytes != NULL) {
        return (int64_t)__sanitizer_get_current_allocated_bytes();
    }
    struct mallinfo2 heap = mallinfo2();
    return (int64_t)(heap.uordblks + heap.hblkhd);
}

int open_descriptors(void)
{
    DIR *directory = opendir("/proc/self/fd");
    require(directory != NULL, "cannot list descriptors");
    int count = 0;
    while (readdir(directory) != NULL) {
        count++;
    }
    closedir(directory);
    return count;
}

int library_threads(void)
{
    glob_t names;
    require(glob("/proc/self/task/*/comm", 0, NULL, &names) == 0, "cannot list threads");
    int count = 0;
    for (size_t i = 0; i < names.gl_pathc; i++) {
        char name[32];
        FILE *file = fopen(names.gl_pathv[i], "re");
        if (file != NULL) {
            count += fgets(name, sizeof name, file) != NULL && strncmp(name, "kvf-", 4) == 0;
            fclose(file);
        }
    }
    globfree(&names);
    return count;
}

pthread_t spawn(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, run, argument), 0);
    return thread;
}
