#include "support/shortage.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

_Atomic int64_t mapped_pages;

static bool refuses(void)
{
    bool fails = runs_out();
    errno = fails ? ENOMEM : errno;
    return fails;
}

static int64_t pages_of(size_t bytes)
{
    return (int64_t)((bytes + (size_t)getpagesize() - 1) / (size_t)getpagesize());
}

/* NOLINTBEGIN(bugprone-macro-parentheses): these are declarators */
#define FALLIBLE(type, name, parameters, arguments, failure)                                       \
    WRAPPED(type, name, parameters)                                                                \
    {                                                                                              \
        return refuses() ? failure : __real_##name arguments;                                      \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

FALLIBLE(void *, malloc, (size_t bytes), (bytes), NULL)
FALLIBLE(void *, calloc, (size_t count, size_t bytes), (count, bytes), NULL)
FALLIBLE(void *, realloc, (void *old, size_t bytes), (old, bytes), NULL)
FALLIBLE(void *, aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes), NULL)
FALLIBLE(int, posix_memalign, (void **to, size_t alignment, size_t bytes), (to, alignment, bytes),
         ENOMEM)
FALLIBLE(int, pthread_create,
         (pthread_t * thread, const pthread_attr_t *with, void *(*run)(void *), void *argument),
         (thread, with, run, argument), EAGAIN)

WRAPPED(void *, mmap64, (void *at, size_t bytes, int protection, int flags, int fd, off_t offset))
{
    void *start = refuses() ? MAP_FAILED : __real_mmap64(at, bytes, protection, flags, fd, offset);
    mapped_pages += start != MAP_FAILED ? pages_of(bytes) : 0;
    return start;
}

WRAPPED(int, munmap, (void *start, size_t bytes))
{
    mapped_pages -= pages_of(bytes);
    return __real_munmap(start, bytes);
}
