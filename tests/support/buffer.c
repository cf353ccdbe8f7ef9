#include "support/buffer.h"

#include "support/ascend.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { PATH_BYTES = 512 };

typedef struct mapping {
    void *start;
    uint64_t bytes;
} mapping;

const char *kind_name(memory_kind kind)
{
    static const char *const names[] = {"pageable",       "pinned", "pinned in pieces",
                                        "pinned in part", "device", "file"};
    return names[kind];
}

kvf_place place_of(memory_kind kind)
{
    return kind == ON_DEVICE ? KVF_DEVICE : kind == IN_FILE ? KVF_FILE : KVF_HOST;
}

static void unmap(void *argument)
{
    const mapping *pages = argument;
    munmap(pages->start, pages->bytes);
}

void *map_pages(uint64_t bytes)
{
    mapping *pages = scratch(sizeof *pages);
    pages->bytes = bytes;
    pages->start = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(pages->start != MAP_FAILED, "mmap: %s", strerror(errno));
    defer(unmap, pages);
    return pages->start;
}

static void unpin(void *address)
{
    cuda.cuMemHostUnregister(address);
}

void pin(uint64_t address, uint64_t bytes)
{
    assert_cuda(cuda.cuMemHostRegister((void *)address, bytes,
                                       KVF_CU_REGISTER_PORTABLE | KVF_CU_REGISTER_DEVICE_MAP));
    defer(unpin, (void *)address);
}

static void free_device_memory(void *address)
{
    cuda.cuMemFree((uintptr_t)address);
}

uint64_t device_memory(uint64_t bytes)
{
    uint64_t address = 0;
    assert_cuda(cuda.cuMemAlloc(&address, bytes));
    defer(free_device_memory, (void *)address);
    return address;
}

static void free_pinned_memory(void *address)
{
    extra.cuMemFreeHost(address);
}

static uint64_t runtime_pinned_memory(uint64_t bytes)
{
    void *address = NULL;
    assert_cuda(extra.cuMemHostAlloc(&address, bytes, 0));
    defer(free_pinned_memory, address);
    return (uintptr_t)address;
}

static void remove_path(void *path)
{
    remove(path);
}

char *new_path(void)
{
    static unsigned made;
    char *path = scratch(PATH_BYTES);
    /* A run that was killed leaves its files, and its process id comes round again. */
    snprintf(path, PATH_BYTES, "%s/kvferry-test-%d-%lld-%u", rig.directory, (int)getpid(),
             (long long)time(NULL), made++);
    defer(remove_path, path);
    return path;
}

static void close_descriptor(void *fd)
{
    close((int)(intptr_t)fd);
}

int open_for_test(const char *path, int flags)
{
    int fd = openat(AT_FDCWD, path, flags | O_CLOEXEC, 0600);
    require(fd >= 0, "cannot open %s: %s", path, strerror(errno));
    defer(close_descriptor, (void *)(intptr_t)fd);
    return fd;
}

/* The pieces grow, so that a small case crosses seams and a large buffer needs few of them. */
static void pin_pieces(uint64_t address, uint64_t bytes, bool with_gaps)
{
    for (uint64_t i = 0, done = 0; done < bytes; i++) {
        uint64_t piece = (1 + i * i) * (uint64_t)getpagesize();
        piece = piece < bytes - done ? piece : bytes - done;
        if (!with_gaps || i % 2 == 0) {
            pin(address + done, piece);
        }
        done += piece;
    }
}

static buffer *describe(memory_kind kind, uint64_t address, uint64_t bytes)
{
    buffer *made = scratch(sizeof *made);
    *made = (buffer){kind, address, bytes, bytes, scratch(bytes + sizeof(uint64_t)), -1, NULL};
    return made;
}

buffer *buffer_over(memory_kind kind, uint64_t address, uint64_t bytes)
{
    buffer *made = describe(kind, address, bytes);
    buffer_refill(made, bytes);
    return made;
}

buffer *buffer_reserve(memory_kind kind, uint64_t bytes)
{
    if (kind == ON_DEVICE) {
        return describe(kind, device_memory(bytes), bytes);
    }
    if (kind == IN_FILE) {
        buffer *made = describe(kind, 0, bytes);
        made->path = new_path();
        made->fd = open_for_test(made->path, O_RDWR | O_CREAT | O_EXCL);
        return made;
    }
    if (kind == PINNED && rig.is_ascend) {
        return describe(kind, runtime_pinned_memory(bytes), bytes);
    }
    buffer *made = describe(kind, (uintptr_t)map_pages(bytes), bytes);
    if (kind == PINNED) {
        pin(made->address, bytes);
    } else if (kind != PAGEABLE && rig.is_ascend && acl.aclrtMemGetAddressRange == NULL) {
        pin(made->address, kvf_min(bytes, 5 * KIB)); /* there, a pool may have one registration */
    } else if (kind != PAGEABLE) {
        pin_pieces(made->address, bytes, kind == PINNED_IN_PART);
    }
    return made;
}

buffer *buffer_new(memory_kind kind, uint64_t bytes)
{
    buffer *made = buffer_reserve(kind, bytes);
    buffer_refill(made, bytes);
    return made;
}

static void copy_with_driver(uint64_t dst, uint64_t src, uint64_t bytes)
{
    assert_cuda(cuda.cuMemcpyAsync(dst, src, bytes, rig.side_stream));
    assert_cuda(cuda.cuStreamSynchronize(rig.side_stream));
}

void buffer_store(const buffer *target, uint64_t offset, uint64_t bytes)
{
    const uint8_t *from = target->model + offset;
    uint64_t to = target->address + offset;
    if (target->kind == ON_DEVICE) {
        copy_with_driver(to, (uintptr_t)from, bytes);
    } else if (target->kind == IN_FILE) {
        assert_int_equal(pwrite(target->fd, from, bytes, (off_t)to), bytes);
    } else {
        memcpy((void *)to, from, bytes);
    }
}

void buffer_fetch(const buffer *source, uint8_t *into)
{
    if (source->kind == ON_DEVICE) {
        copy_with_driver((uintptr_t)into, source->address, source->bytes);
    } else if (source->kind == IN_FILE) {
        assert_int_equal(pread(source->fd, into, source->bytes, (off_t)source->address),
                         source->bytes);
    } else {
        memcpy(into, (const void *)source->address, source->bytes);
    }
}

__attribute__((no_sanitize("address", "thread", "undefined"))) static void
write_pattern(uint64_t *words, uint64_t count, uint64_t salt)
{
    for (uint64_t i = 0; i < count; i++) {
        uint64_t word = (salt + i) * 0x9e3779b97f4a7c15u;
        words[i] = word ^ word >> 29;
    }
}

void buffer_refill(buffer *target, uint64_t bytes)
{
    static uint64_t fills;
    require(bytes <= target->capacity, "the case needs %llu bytes", (unsigned long long)bytes);
    target->bytes = bytes;
    write_pattern((uint64_t *)target->model, (bytes + 7) / 8, mix(++fills));
    buffer_store(target, 0, bytes);
}

void buffer_fill(buffer *target, int byte)
{
    memset(target->model, byte, target->bytes);
    buffer_store(target, 0, target->bytes);
}

uint64_t buffer_device_address(const buffer *source)
{
    uint64_t address = source->address;
    if (source->kind != ON_DEVICE) {
        assert_cuda(extra.cuMemHostGetDevicePointer(&address, (void *)source->address, 0));
    }
    return address;
}

/* One area serves every check, which spares the sanitizers a large allocation each time. */
static uint8_t *landing_area(uint64_t bytes)
{
    static uint8_t *area;
    static uint64_t capacity;
    if (bytes >= capacity) {
        free(area);
        capacity = bytes + MIB;
        area = malloc(capacity);
    }
    require(area != NULL, "out of memory");
    return area;
}

void assert_buffer(const buffer *source)
{
    const uint8_t *actual = (const uint8_t *)source->address;
    if (place_of(source->kind) != KVF_HOST) {
        uint8_t *area = landing_area(source->bytes);
        buffer_fetch(source, area);
        actual = area;
    }
    if (memcmp(actual, source->model, source->bytes) == 0) {
        return;
    }
    unsigned long long wrong = 0;
    unsigned long long first = 0;
    unsigned long long last = 0;
    for (uint64_t i = 0; i < source->bytes; i++) {
        if (actual[i] != source->model[i]) {
            first = wrong++ == 0 ? i : first;
            last = i;
        }
    }
    fail_at(__FILE__, __LINE__,
            "%s buffer of %llu bytes: %llu differ, from %llu (%#x, should be %#x) to %llu",
            kind_name(source->kind), (unsigned long long)source->bytes, wrong, first, actual[first],
            source->model[first], last);
}
