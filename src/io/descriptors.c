/* Our own descriptors of the caller's files. Closing any descriptor of a file drops all of the
 * process's record locks on it. So while there may be such a lock, ours stays open and is reused.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <unistd.h>

#include "io/io.h"

#define FLAGS_THAT_MATTER (O_ACCMODE | O_APPEND | O_DIRECT | O_SYNC | O_DSYNC)

typedef struct idle {
    int fd;
    dev_t device;
    ino_t inode;
    TAILQ_ENTRY(idle) link;
} idle;

/* Record locks are the process's and outlive any context, so this list does too. */
static TAILQ_HEAD(, idle) idles = TAILQ_HEAD_INITIALIZER(idles);
static _Atomic size_t idle_count;
static pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_idles(void)
{
    pthread_mutex_lock(&idle_lock);
}

static void unlock_idles(void)
{
    pthread_mutex_unlock(&idle_lock);
}

static void watch_forks(void)
{
    pthread_atfork(lock_idles, unlock_idles, unlock_idles);
}

/* The kernel names one lock at a time. Another holder's read lock can hide ours, but its write lock
 * cannot, and staying open for that would prolong the locks of the caller's own descriptor. */
static bool may_be_locked(int fd)
{
    for (off_t start = 0, end = KVF_FIRST_OWN_LOCK; start < KVF_FIRST_OWN_LOCK;) {
        struct flock found = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
        if (fcntl(fd, F_OFD_GETLK, &found) != 0) {
            return false;
        }
        if (found.l_type == F_UNLCK) {
            start = end;
            end = KVF_FIRST_OWN_LOCK;
        } else if (found.l_type != F_WRLCK || found.l_pid == getpid()) {
            return true;
        } else if (found.l_start > start) {
            end = found.l_start;
        } else {
            start = found.l_len != 0 ? found.l_start + found.l_len : KVF_FIRST_OWN_LOCK;
            end = KVF_FIRST_OWN_LOCK;
        }
    }
    return false;
}

static void forget(idle *entry)
{
    TAILQ_REMOVE(&idles, entry, link);
    idle_count--;
    free(entry);
}

/* Closes those whose locks have gone, until `most_kept` have had to stay. */
static void close_unlocked(size_t most_kept)
{
    if (idle_count == 0) {
        return;
    }
    lock_idles();
    idle *entry = TAILQ_FIRST(&idles);
    for (size_t left = idle_count; left > 0 && most_kept > 0 && entry != NULL; left--) {
        idle *next = TAILQ_NEXT(entry, link);
        if (may_be_locked(entry->fd)) {
            TAILQ_REMOVE(&idles, entry, link);
            TAILQ_INSERT_TAIL(&idles, entry, link);
            most_kept--;
        } else {
            close(entry->fd);
            forget(entry);
        }
        entry = next;
    }
    unlock_idles();
}

void kvf_descriptors_close_idle(void)
{
    close_unlocked(SIZE_MAX);
}

int kvf_descriptor_close(int fd)
{
    close_unlocked(1);
    struct stat status;
    if (!may_be_locked(fd) || fstat(fd, &status) != 0) {
        return close(fd);
    }
    /* With no memory to note it, losing a descriptor is better than losing the lock. */
    idle *entry = malloc(sizeof *entry);
    if (entry != NULL) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, watch_forks);
        *entry = (idle){.fd = fd, .device = status.st_dev, .inode = status.st_ino};
        lock_idles();
        TAILQ_INSERT_TAIL(&idles, entry, link);
        idle_count++;
        unlock_idles();
    }
    return 0;
}

/* An idle descriptor of the same file that has these flags, or -1. */
static int reuse(int fd, int flags)
{
    struct stat status;
    if (fstat(fd, &status) != 0) {
        return -1;
    }
    lock_idles();
    idle *entry = TAILQ_FIRST(&idles);
    while (entry != NULL && (entry->device != status.st_dev || entry->inode != status.st_ino ||
                             ((fcntl(entry->fd, F_GETFL) ^ flags) & FLAGS_THAT_MATTER) != 0)) {
        entry = TAILQ_NEXT(entry, link);
    }
    int found = entry != NULL ? entry->fd : -1;
    if (entry != NULL) {
        forget(entry);
    }
    unlock_idles();
    return found;
}

int kvf_descriptor_duplicate(int fd)
{
    int found = idle_count > 0 ? reuse(fd, fcntl(fd, F_GETFL)) : -1;
    return found >= 0 ? found : fcntl(fd, F_DUPFD_CLOEXEC, 0);
}

int kvf_descriptor_reopen(int fd, int flags)
{
    flags |= fcntl(fd, F_GETFL) & (O_SYNC | O_DSYNC);
    int found = idle_count > 0 ? reuse(fd, flags) : -1;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return found >= 0 ? found : open(path, flags | O_CLOEXEC);
}
