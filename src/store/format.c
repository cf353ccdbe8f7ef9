#include "store/format.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "core/text.h"
#include "store/table.h"

#define MAGIC "KVFSTORE"

/* Offsets in the header, a record and an envelope. */
enum { VERSION_AT = 8, ENCODING_AT = 12, PLANE_COUNT_AT = 16, NAME_BYTES_AT = 20 };
enum { BLOCK_BYTES_AT = 24, PLANES_AT = 32 };
enum { RECORD_ENVELOPE_AT = 32, RECORD_STAMP_AT = 48, RECORD_SUM_AT = 56 };
enum { ENVELOPE_LENGTH_AT = 8, ENVELOPE_ENCODING_AT = 12 };

/* Of a namespace in a message, which has room for two and a path. */
enum { QUOTED_BYTES = 80, LEAD_BYTES = 24, QUOTE_BYTES = 108 };

static size_t header_bytes_for(uint64_t plane_count, uint64_t name_bytes)
{
    return PLANES_AT + 8 * plane_count + name_bytes + 8;
}

uint64_t kvf_schema_plane_bytes(const kvf_schema *schema, uint32_t plane)
{
    return kvf_decode(schema->plane_sizes + 8 * (size_t)plane, 8);
}

kvf_status kvf_block_check(uint64_t bytes)
{
    return bytes > 0 && bytes <= KVF_STORE_MAX_BLOCK_BYTES
               ? KVF_OK
               : kvf_fail(KVF_ERROR_INVALID,
                          "a block has %" PRIu64 " bytes; it must have from 1 to %llu", bytes,
                          KVF_STORE_MAX_BLOCK_BYTES);
}

static kvf_status check_header(const uint8_t *header, size_t bytes)
{
    if (bytes < header_bytes_for(0, 0) || memcmp(header, MAGIC, VERSION_AT) != 0) {
        return kvf_fail(KVF_ERROR_IO, "its header is damaged, or not that of a kvferry store");
    }
    uint64_t version = kvf_decode(header + VERSION_AT, 4);
    if (version > KVF_FORMAT_VERSION) {
        return kvf_fail(KVF_ERROR_INVALID,
                        "it has format version %" PRIu64
                        ", which is newer than the %d of kvferry %s",
                        version, KVF_FORMAT_VERSION, KVF_VERSION);
    }
    uint64_t name_bytes = kvf_decode(header + NAME_BYTES_AT, 4);
    if (version == 0 || name_bytes > KVF_STORE_MAX_NAMESPACE_BYTES ||
        bytes != header_bytes_for(kvf_decode(header + PLANE_COUNT_AT, 4), name_bytes) ||
        kvf_decode(header + bytes - 8, 8) != kvf_xxh3(header, bytes - 8, 0)) {
        return kvf_fail(KVF_ERROR_IO, "its header is damaged");
    }
    if (kvf_decode(header + ENCODING_AT, 4) > KVF_PACKING_FP8) {
        return kvf_fail(KVF_ERROR_INVALID,
                        "its blocks have encoding %" PRIu64 ", which kvferry %s lacks",
                        kvf_decode(header + ENCODING_AT, 4), KVF_VERSION);
    }
    return KVF_OK;
}

kvf_status kvf_schema_parse(kvf_schema *schema, uint8_t *header, size_t bytes)
{
    *schema = (kvf_schema){.header = header, .header_bytes = bytes};
    KVF_TRY(check_header(header, bytes));
    schema->identity = kvf_sha256(&(kvf_bytes){header, bytes}, 1);
    schema->plane_count = (uint32_t)kvf_decode(header + PLANE_COUNT_AT, 4);
    schema->plane_sizes = header + PLANES_AT;
    schema->name_space = (kvf_bytes){schema->plane_sizes + 8 * (size_t)schema->plane_count,
                                     kvf_decode(header + NAME_BYTES_AT, 4)};
    schema->packed = (kvf_packing)kvf_decode(header + ENCODING_AT, 4);
    schema->block_bytes = kvf_decode(header + BLOCK_BYTES_AT, 8);
    return kvf_block_check(schema->block_bytes);
}

kvf_status kvf_schema_make(kvf_schema *schema, const kvf_store_desc *desc, uint64_t block_bytes)
{
    size_t bytes = header_bytes_for(desc->plane_count, desc->name_space_bytes);
    uint8_t *header = malloc(bytes);
    if (header == NULL) {
        return kvf_out_of_memory("the header of a store");
    }
    memcpy(header, MAGIC, VERSION_AT);
    kvf_encode(header + VERSION_AT, KVF_FORMAT_VERSION, 4);
    kvf_encode(header + ENCODING_AT, desc->packed, 4);
    kvf_encode(header + PLANE_COUNT_AT, desc->plane_count, 4);
    kvf_encode(header + NAME_BYTES_AT, desc->name_space_bytes, 4);
    kvf_encode(header + BLOCK_BYTES_AT, block_bytes, 8);
    uint8_t *at = header + PLANES_AT;
    for (uint32_t i = 0; i < desc->plane_count; i++, at += 8) {
        kvf_encode(at, kvf_plane_item_bytes(&desc->planes[i]), 8);
    }
    if (desc->name_space_bytes > 0) {
        memcpy(at, desc->name_space, desc->name_space_bytes);
    }
    kvf_encode(header + bytes - 8, kvf_xxh3(header, bytes - 8, 0), 8);
    return kvf_schema_parse(schema, header, bytes);
}

void kvf_schema_free(kvf_schema *schema)
{
    free(schema->header);
}

void kvf_schema_print_name(const kvf_schema *schema, char *text, size_t text_bytes)
{
    const uint8_t *name = schema->name_space.data;
    size_t length = 0;
    for (size_t i = 0; i < schema->name_space.count && length + 4 <= text_bytes; i++) {
        bool plain = name[i] >= ' ' && name[i] <= '~' && strchr("%\"\\", name[i]) == NULL;
        length += (size_t)snprintf(text + length, 4, plain ? "%c" : "%%%02X", name[i]);
    }
    text[length] = '\0';
}

/* A name that is too long to show is shown round the first byte that differs. */
static void quote_near(char text[QUOTE_BYTES], kvf_bytes name, size_t difference)
{
    const char *bytes = name.data;
    size_t start = name.count > QUOTED_BYTES ? difference - kvf_min(difference, LEAD_BYTES) : 0;
    size_t end = kvf_min(start + QUOTED_BYTES, name.count);
    for (size_t i = 0; i < 3; i++) { /* not within a character */
        start -= start > 0 && (bytes[start] & 0xc0) == 0x80;
        end -= end < name.count && (bytes[end] & 0xc0) == 0x80;
    }
    char part[QUOTE_BYTES - 6];
    kvf_escape(part, sizeof part, (kvf_text){bytes + start, bytes + end});
    snprintf(text, QUOTE_BYTES, "%s%s%s", start > 0 ? "..." : "", part,
             end < name.count ? "..." : "");
}

static kvf_status refuse_name_space(kvf_bytes found, kvf_bytes wanted)
{
    size_t same = 0;
    while (same < kvf_min(found.count, wanted.count) &&
           ((const char *)found.data)[same] == ((const char *)wanted.data)[same]) {
        same++;
    }
    char names[2][QUOTE_BYTES];
    quote_near(names[0], found, same);
    quote_near(names[1], wanted, same);
    return kvf_fail(KVF_ERROR_INVALID, "it holds the namespace \"%s\", not \"%s\"", names[0],
                    names[1]);
}

kvf_status kvf_schema_match(const kvf_schema *found, const kvf_schema *wanted)
{
    if (found->plane_count != wanted->plane_count) {
        return kvf_fail(KVF_ERROR_INVALID, "it holds another layout, with %u planes and not %u",
                        found->plane_count, wanted->plane_count);
    }
    for (uint32_t i = 0; i < found->plane_count; i++) {
        if (kvf_schema_plane_bytes(found, i) != kvf_schema_plane_bytes(wanted, i)) {
            return kvf_fail(KVF_ERROR_INVALID,
                            "it holds another layout, whose plane %u has %" PRIu64
                            " bytes and not %" PRIu64,
                            i, kvf_schema_plane_bytes(found, i), kvf_schema_plane_bytes(wanted, i));
        }
    }
    if (found->packed != wanted->packed) {
        return kvf_fail(KVF_ERROR_INVALID, "its packing is %s, not %s",
                        kvf_packing_name(found->packed), kvf_packing_name(wanted->packed));
    }
    if (memcmp(&found->identity, &wanted->identity, sizeof found->identity) != 0) {
        return refuse_name_space(found->name_space, wanted->name_space);
    }
    return KVF_OK;
}

uint64_t kvf_block_checksum(const kvf_schema *schema, const kvf_key *key, const void *block)
{
    const kvf_key names[] = {schema->identity, *key};
    return kvf_xxh3(block, schema->block_bytes, kvf_xxh3(names, sizeof names, 0));
}

void kvf_envelope_encode(uint8_t *to, const kvf_schema *schema, uint64_t checksum)
{
    kvf_encode(to, checksum, 8);
    kvf_encode(to + ENVELOPE_LENGTH_AT, schema->block_bytes, 4);
    kvf_encode(to + ENVELOPE_ENCODING_AT, schema->packed, 4);
}

static uint64_t record_sum(const uint8_t *record, const kvf_schema *schema, uint64_t slot)
{
    return kvf_xxh3(record, RECORD_SUM_AT, kvf_decode(schema->identity.bytes, 8) + slot);
}

void kvf_record_encode(uint8_t *to, const kvf_record *record, const kvf_schema *schema,
                       uint64_t slot)
{
    memcpy(to, &record->key, sizeof record->key);
    kvf_envelope_encode(to + RECORD_ENVELOPE_AT, schema, record->checksum);
    kvf_encode(to + RECORD_STAMP_AT, record->stamp, 8);
    kvf_encode(to + RECORD_SUM_AT, record_sum(to, schema, slot), 8);
}

kvf_record_state kvf_record_decode(kvf_record *record, const uint8_t *from,
                                   const kvf_schema *schema, uint64_t slot)
{
    static const uint8_t empty[KVF_RECORD_BYTES];
    if (memcmp(from, empty, sizeof empty) == 0) {
        return KVF_RECORD_EMPTY;
    }
    memcpy(&record->key, from, sizeof record->key);
    record->checksum = kvf_decode(from + RECORD_ENVELOPE_AT, 8);
    record->stamp = kvf_decode(from + RECORD_STAMP_AT, 8);
    uint8_t expected[KVF_RECORD_BYTES];
    kvf_record_encode(expected, record, schema, slot);
    bool sound = memcmp(from, expected, sizeof expected) == 0 && record->stamp <= KVF_MAX_STAMP;
    return sound ? KVF_RECORD_USED : KVF_RECORD_DAMAGED;
}

static char *append_hex(char *text, const uint8_t *bytes, size_t count)
{
    for (size_t i = 0; i < 2 * count; i++) {
        *text++ = "0123456789abcdef"[bytes[i / 2] >> (i % 2 == 0 ? 4 : 0) & 15];
    }
    return text;
}

void kvf_remote_key(char *text, const kvf_schema *schema, const kvf_key *key)
{
    text = append_hex(stpcpy(text, "kvferry:"), schema->identity.bytes, 16);
    *text++ = ':';
    append_hex(text, key->bytes, sizeof key->bytes);
}
