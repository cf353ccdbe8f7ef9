#include "core/sort.h"

#include <stdlib.h>
#include <string.h>

#define MAX_DIGIT_BITS 11
#define FEW 48

static void insertion_sort(kvf_range *ranges, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        kvf_range range = ranges[i];
        size_t at = i;
        for (; at > 0 && ranges[at - 1].start > range.start; at--) {
            ranges[at] = ranges[at - 1];
        }
        ranges[at] = range;
    }
}

static void sort_by_digit(kvf_range *to, const kvf_range *from, size_t count, int shift, int bits)
{
    size_t starts[1 << MAX_DIGIT_BITS];
    size_t digits = (size_t)1 << bits;
    memset(starts, 0, digits * sizeof starts[0]);
    for (size_t i = 0; i < count; i++) {
        starts[from[i].start >> shift & (digits - 1)]++;
    }
    for (size_t digit = 0, start = 0; digit < digits; digit++) {
        size_t size = starts[digit];
        starts[digit] = start;
        start += size;
    }
    for (size_t i = 0; i < count; i++) {
        to[starts[from[i].start >> shift & (digits - 1)]++] = from[i];
    }
}

void kvf_sort_ranges_in(kvf_range *ranges, size_t count, kvf_range *spare)
{
    uint64_t varying = 0;
    bool sorted = true;
    for (size_t i = 1; i < count; i++) {
        varying |= ranges[i].start ^ ranges[0].start;
        sorted &= ranges[i - 1].start <= ranges[i].start;
    }
    if (sorted || count <= FEW) {
        insertion_sort(ranges, count);
        return;
    }
    int low = __builtin_ctzll(varying);
    int width = 64 - __builtin_clzll(varying) - low;
    int passes = (int)kvf_divide_up(width, MAX_DIGIT_BITS);
    int bits = (int)kvf_divide_up(width, passes);
    kvf_range *buffers[2] = {ranges, spare};
    for (int pass = 0; pass < passes; pass++) {
        sort_by_digit(buffers[(pass + 1) % 2], buffers[pass % 2], count, low + pass * bits, bits);
    }
    if (passes % 2 != 0) {
        memcpy(ranges, spare, count * sizeof *spare);
    }
}

bool kvf_sort_ranges(kvf_range *ranges, size_t count)
{
    kvf_range *spare = count > FEW ? malloc(count * sizeof *spare) : NULL;
    if (spare != NULL) {
        kvf_sort_ranges_in(ranges, count, spare);
    } else if (count <= FEW) {
        insertion_sort(ranges, count);
    }
    free(spare);
    return spare != NULL || count <= FEW;
}

size_t kvf_merge_ranges(kvf_range *ranges, size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (kept > 0 && ranges[i].start <= ranges[kept - 1].end) {
            ranges[kept - 1].end = kvf_max(ranges[kept - 1].end, ranges[i].end);
        } else {
            ranges[kept++] = ranges[i];
        }
    }
    return kept;
}

size_t kvf_find_range(const kvf_range *ranges, size_t count, uint64_t address)
{
    size_t low = 0;
    while (low < count) {
        size_t middle = low + (count - low) / 2;
        if (ranges[middle].end <= address) {
            low = middle + 1;
        } else {
            count = middle;
        }
    }
    return low;
}
