/* Locks between the processes that share a file. Each is one byte far past any data, and belongs to
 * an open file description, so it neither covers the caller's bytes nor merges with its locks. */
#include <errno.h>
#include <fcntl.h>

#include "io/io.h"

static struct flock byte_of(uint64_t number, short type)
{
    return (struct flock){
        .l_type = type, .l_start = KVF_FIRST_OWN_LOCK + (off_t)number, .l_len = 1};
}

bool kvf_lock_try(int fd, uint64_t number, bool shared)
{
    struct flock lock = byte_of(number, shared ? F_RDLCK : F_WRLCK);
    if (fcntl(fd, F_OFD_SETLK, &lock) == 0 || (errno != EAGAIN && errno != EACCES)) {
        return true;
    }
    /* A lock on the whole file may be the caller's own, and then a wait would never end. */
    return fcntl(fd, F_OFD_GETLK, &lock) != 0 ||
           (lock.l_type != F_UNLCK && lock.l_start < KVF_FIRST_OWN_LOCK);
}

void kvf_lock_release(int fd, uint64_t number)
{
    struct flock lock = byte_of(number, F_UNLCK);
    fcntl(fd, F_OFD_SETLK, &lock);
}
