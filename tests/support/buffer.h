/* Bytes in any place, each with a model in plain memory of what it should hold. Buffers are freed
 * when the test ends. */
#ifndef KVF_SUPPORT_BUFFER_H
#define KVF_SUPPORT_BUFFER_H

#include "support/rig.h"

typedef enum memory_kind {
    PAGEABLE,
    PINNED,
    PINNED_IN_PIECES,
    PINNED_IN_PART,
    ON_DEVICE,
    IN_FILE,
    MEMORY_KINDS
} memory_kind;

typedef struct buffer {
    memory_kind kind;
    uint64_t address; /* in a file, an offset */
    uint64_t capacity;
    uint64_t bytes; /* the part that is in use */
    uint8_t *model;
    int fd;
    char *path;
} buffer;

const char *kind_name(memory_kind kind);
kvf_place place_of(memory_kind kind);

/* Each 8 bytes hold a hash of their position, and of a number that is new with every fill. */
buffer *buffer_new(memory_kind kind, uint64_t bytes);
buffer *buffer_over(memory_kind kind, uint64_t address, uint64_t bytes); /* fills, does not own */
buffer *buffer_reserve(memory_kind kind, uint64_t bytes);                /* does not fill */
void buffer_refill(buffer *target, uint64_t bytes);
void buffer_store(const buffer *target, uint64_t offset, uint64_t bytes); /* from the model */
void buffer_fill(buffer *target, int byte);
void buffer_fetch(const buffer *source, uint8_t *into);
uint64_t buffer_device_address(const buffer *source);
void assert_buffer(const buffer *source);

void *map_pages(uint64_t bytes); /* untouched */
void pin(uint64_t address, uint64_t bytes);
uint64_t device_memory(uint64_t bytes);
char *new_path(void); /* of a file that does not exist yet, and is removed */
int open_for_test(const char *path, int flags);

#endif
