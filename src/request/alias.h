/* Whether sides that name memory in different ways, by two pools or by a pool and spans, may mean
 * the same bytes. Here a file's bytes have addresses that hold for every descriptor of it. Two
 * files may get the same ones, so a meeting is never certain. */
#ifndef KVF_REQUEST_ALIAS_H
#define KVF_REQUEST_ALIAS_H

#include "request/request.h"

/* True ends the visit, which then returns true. */
typedef bool (*kvf_range_visitor)(void *state, kvf_range range);

/* Visits a pool's runs of ids, or the bytes of spans. Ids that the host lacks may be any. */
bool kvf_side_visit_ranges(const kvf_request *request, int which, kvf_range_visitor visit,
                           void *state);

/* Visits all the bytes of a pool, whatever the ids, or the bytes of spans. */
bool kvf_side_visit_extents(const kvf_request *request, int which, kvf_range_visitor visit,
                            void *state);

/* Whether two sides in one place share bytes just where their ranges meet. NULL stands for spans.
 */
static inline bool kvf_names_alike(const kvf_pool_state *a, const kvf_pool_state *b)
{
    return a == b && (a == NULL || !a->layout.may_overlap);
}

/* Whether a side, whose bases the host knows, may have bytes of a pool in the same place. */
bool kvf_side_may_alias(const kvf_request *request, int which, const kvf_pool_state *pool);

#endif
