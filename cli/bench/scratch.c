#include "bench/scratch.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_FILES = 4 };

static char directory[PATH_MAX];
static char paths[MAX_FILES][PATH_MAX + 16];
static volatile sig_atomic_t file_count;
static volatile sig_atomic_t exists;

void scratch_remove(void)
{
    for (int i = 0; i < file_count; i++) {
        unlink(paths[i]);
    }
    if (exists) {
        rmdir(directory);
    }
    file_count = 0;
    exists = 0;
}

static void remove_and_die(int number)
{
    scratch_remove();
    signal(number, SIG_DFL);
    raise(number);
}

static void remove_at_any_end(void)
{
    static const int fatal[] = {SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGPIPE, SIGTERM};
    for (size_t i = 0; i < LENGTH(fatal); i++) {
        if (signal(fatal[i], remove_and_die) == SIG_IGN) {
            signal(fatal[i], SIG_IGN);
        }
    }
    signal(SIGXFSZ, SIG_IGN); /* so that a file size limit is an error to report */
    atexit(scratch_remove);
}

bool scratch_is_usable(const char *parent)
{
    struct stat status;
    if (stat(parent, &status) != 0) {
        return false;
    }
    errno = ENOTDIR;
    return S_ISDIR(status.st_mode) && access(parent, W_OK | X_OK) == 0;
}

bool scratch_create(const char *parent)
{
    const int length = snprintf(directory, sizeof directory, "%s/kvferry-bench-XXXXXX", parent);
    if (length >= (int)sizeof directory) {
        errno = ENAMETOOLONG;
        return false;
    }
    remove_at_any_end();
    exists = mkdtemp(directory) != NULL;
    return exists;
}

bool scratch_open(region *file)
{
    *file = (region){.place = KVF_FILE, .fd = -1, .direct_fd = -1};
    if (file_count == MAX_FILES) {
        errno = EMFILE;
        return false;
    }
    char *path = paths[file_count];
    snprintf(path, sizeof paths[0], "%s/%d", directory, (int)file_count);
    file_count++;
    file->path = path;
    file->fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file->fd < 0) {
        return false;
    }
    file->direct_fd = open(path, O_RDWR | O_DIRECT | O_CLOEXEC);
    return true;
}

void scratch_close(region *file)
{
    if (file->path == NULL) {
        return;
    }
    if (file->fd >= 0) {
        close(file->fd);
    }
    if (file->direct_fd >= 0) {
        close(file->direct_fd);
    }
    unlink(file->path);
    file->path = NULL;
}
