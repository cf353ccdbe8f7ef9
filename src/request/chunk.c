#include "request/chunk.h"

kvf_chunk kvf_chunk_whole(const kvf_request *request)
{
    return (kvf_chunk){
        .end_position = request->count, .end_pair = request->pair_count, .end_byte = UINT64_MAX};
}

uint64_t kvf_chunk_width(const kvf_request *request, const kvf_chunk *chunk, uint32_t first,
                         uint32_t end)
{
    const kvf_pair *last = &request->pairs[end - 1];
    uint64_t bytes = last->before + last->bytes - request->pairs[first].before;
    return kvf_min(bytes, chunk->end_byte) - chunk->first_byte;
}

void kvf_chunker_init(kvf_chunker *chunker, const kvf_request *request, kvf_chunk whole,
                      uint64_t capacity)
{
    /* Heads are cut between blocks; eight whole ones end on a sector too. */
    uint64_t head = request->head_bytes;
    if (head != 0) {
        capacity = kvf_round_down(capacity, capacity >= 8 * head ? 8 * head : head);
    }
    *chunker = (kvf_chunker){.request = request,
                             .whole = whole,
                             .capacity = capacity,
                             .bundle = whole.first_pair,
                             .position = whole.first_position,
                             .pair = whole.first_pair,
                             .byte = whole.first_byte};
}

/* One position's bundle is too large: takes some of its planes, or some bytes of one. Returns
 * whether that was the last of the position. */
static bool cut_within_position(kvf_chunker *chunker, kvf_chunk *chunk)
{
    const kvf_request *request = chunker->request;
    const kvf_chunk *whole = &chunker->whole;
    uint32_t bundle_end = chunk->end_pair;
    chunk->end_position = chunk->first_position + 1;
    chunk->first_pair = chunker->pair;
    chunk->end_pair = chunker->pair + 1;
    uint64_t end_byte = kvf_min(request->pairs[chunker->pair].bytes, whole->end_byte);
    if (end_byte - whole->first_byte > chunker->capacity) {
        chunk->first_byte = chunker->byte;
        chunk->end_byte = chunker->byte = kvf_min(chunker->byte + chunker->capacity, end_byte);
        if (chunker->byte < end_byte) {
            return false;
        }
        chunker->byte = whole->first_byte;
    }
    while (chunk->end_pair < bundle_end &&
           kvf_chunk_width(request, whole, chunk->first_pair, chunk->end_pair + 1) <=
               chunker->capacity) {
        chunk->end_pair++;
    }
    chunker->pair = chunk->end_pair;
    return chunk->end_pair == bundle_end;
}

static void add_whole_bundles(const kvf_chunker *chunker, kvf_chunk *chunk)
{
    uint64_t widest = chunker->capacity / kvf_chunk_positions(chunk);
    while (chunk->end_pair < chunker->whole.end_pair) {
        uint32_t end = kvf_chunk_bundle_end(chunker->request, &chunker->whole, chunk->end_pair);
        if (kvf_chunk_width(chunker->request, chunk, chunk->first_pair, end) > widest) {
            return;
        }
        chunk->end_pair = end;
    }
}

bool kvf_chunker_next(kvf_chunker *chunker, kvf_chunk *chunk)
{
    if (kvf_chunker_done(chunker)) {
        return false;
    }
    const kvf_chunk *whole = &chunker->whole;
    *chunk = *whole;
    chunk->first_position = chunker->position;
    chunk->first_pair = chunker->bundle;
    chunk->end_pair = kvf_chunk_bundle_end(chunker->request, whole, chunker->bundle);
    uint64_t fitting = chunker->capacity /
                       kvf_chunk_width(chunker->request, whole, chunk->first_pair, chunk->end_pair);
    if (fitting >= kvf_chunk_positions(whole)) {
        add_whole_bundles(chunker, chunk);
    } else if (fitting > 0) {
        chunk->end_position = (uint32_t)kvf_min(chunker->position + fitting, whole->end_position);
    } else if (!cut_within_position(chunker, chunk)) {
        return true;
    }
    chunker->position = chunk->end_position;
    if (chunker->position == whole->end_position) {
        chunker->position = whole->first_position;
        chunker->bundle = chunk->end_pair;
    }
    chunker->pair = chunker->bundle;
    return true;
}
