/* Sends four blocks of a small KV cache to the device, if there is one, from there to a file, and
 * back into other blocks.
 *
 *     cc round_trip.c $(pkg-config --cflags --libs kvferry) -o round_trip && ./round_trip kv.bin */
#include <kvferry.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PLANES = 4, BLOCKS = 16, BLOCK_BYTES = 4096, MOVED = 4 };

/* K and V of two layers. */
static unsigned char cache[PLANES][BLOCKS][BLOCK_BYTES];

static void check(kvf_status status)
{
    if (status != KVF_OK) {
        fprintf(stderr, "%s: %s\n", kvf_status_name(status), kvf_last_error());
        exit(EXIT_FAILURE);
    }
}

static void copy(kvf_context *context, const char *label, kvf_pool dst, const int64_t *dst_ids,
                 kvf_pool src, const int64_t *src_ids)
{
    kvf_items to = {.size = sizeof to, .pool = dst, .ids = dst_ids, .count = MOVED};
    kvf_items from = {.size = sizeof from, .pool = src, .ids = src_ids, .count = MOVED};
    kvf_ticket *ticket;
    check(kvf_copy(context, &to, &from, NULL, &ticket));
    check(kvf_ticket_wait(ticket, KVF_FOREVER));

    kvf_ticket_info info = {.size = sizeof info};
    check(kvf_ticket_query(ticket, &info));
    printf("%s: %llu bytes by the %s route (%s)\n", label, (unsigned long long)info.bytes,
           kvf_route_name(info.route), info.reason);
    kvf_ticket_release(ticket);
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s FILE\n", argv[0]);
        return EXIT_FAILURE;
    }
    kvf_context *context;
    kvf_context_info machine = {.size = sizeof machine};
    check(kvf_context_create(NULL, &context));
    check(kvf_context_query(context, &machine));

    kvf_plane planes[PLANES];
    for (int p = 0; p < PLANES; p++) {
        planes[p] = (kvf_plane){
            .base = (uintptr_t)cache[p], .item_stride = BLOCK_BYTES, .segment_bytes = BLOCK_BYTES};
        for (int block = 0; block < BLOCKS; block++) {
            memset(cache[p][block], p * BLOCKS + block, BLOCK_BYTES);
        }
    }

    /* The first pool borrows the array. The others take only the sizes of its planes. */
    kvf_pool engine, tier, disk;
    kvf_pool_desc desc = {.size = sizeof desc,
                          .place = KVF_HOST,
                          .device = KVF_CURRENT_DEVICE,
                          .items = BLOCKS,
                          .planes = planes,
                          .plane_count = PLANES};
    check(kvf_pool_wrap(context, &desc, &engine));
    desc.place = machine.device_count > 0 ? KVF_DEVICE : KVF_HOST;
    check(kvf_pool_create(context, &desc, &tier));
    const char *path = argv[1];
    desc.place = KVF_FILE;
    desc.paths = &path;
    desc.path_count = 1;
    check(kvf_pool_create(context, &desc, &disk));

    const int64_t before[MOVED] = {7, 2, 3, 5}, slots[MOVED] = {0, 1, 2, 3};
    const int64_t after[MOVED] = {12, 8, 15, 9};
    copy(context, machine.device_count > 0 ? "to the device" : "to host memory", tier, slots,
         engine, before);
    copy(context, "to the file", disk, slots, tier, slots);
    copy(context, "back", engine, after, disk, slots);
    check(kvf_context_close(context));

    for (int p = 0; p < PLANES; p++) {
        for (int i = 0; i < MOVED; i++) {
            if (memcmp(cache[p][after[i]], cache[p][before[i]], BLOCK_BYTES) != 0) {
                fprintf(stderr, "block %d of plane %d is wrong\n", (int)after[i], p);
                return EXIT_FAILURE;
            }
        }
    }
    puts("every byte came back");
    return EXIT_SUCCESS;
}
