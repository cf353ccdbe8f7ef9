/* A radix sort: sorting ids is part of a copy's time, and qsort would cost a tenth of it. */
#ifndef KVF_CORE_SORT_H
#define KVF_CORE_SORT_H

#include "core/util.h"

/* Orders by `start`, stably; `end` may carry any value. False when memory runs out. */
bool kvf_sort_ranges(kvf_range *ranges, size_t count);

/* The same, with room for `count` more ranges at `spare`. */
void kvf_sort_ranges_in(kvf_range *ranges, size_t count, kvf_range *spare);

/* Joins sorted ranges that touch or overlap, and returns how many are left. */
size_t kvf_merge_ranges(kvf_range *ranges, size_t count);

/* The index of the first of these sorted, disjoint ranges that ends after `address`, or `count`. */
size_t kvf_find_range(const kvf_range *ranges, size_t count, uint64_t address);

static inline bool kvf_ranges_meet(const kvf_range *ranges, size_t count, kvf_range other)
{
    size_t index = kvf_find_range(ranges, count, other.start);
    return index < count && ranges[index].start < other.end;
}

#endif
