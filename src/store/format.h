/* The bytes of a store on disk and on a server, as docs/store.md specifies them. No I/O. */
#ifndef KVF_STORE_FORMAT_H
#define KVF_STORE_FORMAT_H

#include "store/digest.h"

#define KVF_FORMAT_VERSION 1
#define KVF_RECORD_BYTES 64
#define KVF_ENVELOPE_BYTES 16
#define KVF_REMOTE_KEY_BYTES (sizeof "kvferry:" - 1 + 32 + 1 + 64)
#define KVF_MAX_HEADER_BYTES (40 + 8 * (size_t)KVF_MAX_PLANES + KVF_STORE_MAX_NAMESPACE_BYTES)

/* What a store's blocks are. The pointers lead into `header`. */
typedef struct kvf_schema {
    uint8_t *header;
    size_t header_bytes;
    kvf_key identity; /* SHA-256 of the header */
    uint32_t plane_count;
    kvf_packing packed;
    uint64_t block_bytes; /* as stored: a slot, if packed */
    const uint8_t *plane_sizes;
    kvf_bytes name_space;
} kvf_schema;

static inline uint64_t kvf_plane_item_bytes(const kvf_plane *plane)
{
    return kvf_max(plane->segments, 1) * plane->segment_bytes;
}

kvf_status kvf_block_check(uint64_t bytes);

kvf_status kvf_schema_make(kvf_schema *schema, const kvf_store_desc *desc, uint64_t block_bytes);
/* Takes `header`, which came from malloc, whatever it returns. */
kvf_status kvf_schema_parse(kvf_schema *schema, uint8_t *header, size_t bytes);
void kvf_schema_free(kvf_schema *schema);
/* Says how the schema that was found differs from the one that is wanted. */
kvf_status kvf_schema_match(const kvf_schema *found, const kvf_schema *wanted);
uint64_t kvf_schema_plane_bytes(const kvf_schema *schema, uint32_t plane);
/* Cut short to fit; see kvf_store_report.name_space. */
void kvf_schema_print_name(const kvf_schema *schema, char *text, size_t text_bytes);

uint64_t kvf_block_checksum(const kvf_schema *schema, const kvf_key *key, const void *block);

typedef struct kvf_record {
    kvf_key key;
    uint64_t checksum;
    uint64_t stamp;
} kvf_record;

typedef enum kvf_record_state {
    KVF_RECORD_EMPTY,
    KVF_RECORD_USED,
    KVF_RECORD_DAMAGED
} kvf_record_state;

void kvf_record_encode(uint8_t *to, const kvf_record *record, const kvf_schema *schema,
                       uint64_t slot);
kvf_record_state kvf_record_decode(kvf_record *record, const uint8_t *from,
                                   const kvf_schema *schema, uint64_t slot);

/* A server holds, under the remote key, an envelope and then the block. */
void kvf_remote_key(char *text, const kvf_schema *schema, const kvf_key *key);
void kvf_envelope_encode(uint8_t *to, const kvf_schema *schema, uint64_t checksum);

#endif
